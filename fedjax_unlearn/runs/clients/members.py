"""Turns a run into a `Federation`: its options into optimizers, and its rows into clients."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax

from fedjax_unlearn import federated, kinds
from fedjax_unlearn._internal import hub, imports
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.tasks import task_of
from fedjax_unlearn.data.population import Forgotten, Population, Sample
from fedjax_unlearn.evaluation import groups
from fedjax_unlearn.evaluation.scoreboard import Scoreboard
from fedjax_unlearn.federated import Clients, Federation, Model, Selector, ServerState, Timeline
from fedjax_unlearn.federated.backend import Refit
from fedjax_unlearn.federated.compiled import Compiled
from fedjax_unlearn.federated.optimizers import over_rounds
from fedjax_unlearn.kinds.encoder import Encoder, Fitting, ModelOptions
from fedjax_unlearn.models import ModelSpec, refitting
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.runs.config import TrainConfig
from fedjax_unlearn.runs.storage.manifest import Membership
from fedjax_unlearn.selection.registry import build_selector
from fedjax_unlearn.unlearning.forget_set import ForgetSet

# On so many retained rows, a model under a new encoder is compared with the old one.
_ROWS_COMPARED = 1024
# Options that `Federation` takes as they are.
_PASSED_ON = (
    "batch_size",
    "local_epochs",
    "clients_per_round",
    "weighting",
    "client_lr_decay",
    "table_lr",
    "scaffold",
    "chunk_size",
    "clip_norm",
    "noise_multiplier",
)


class OwnModel(NamedTuple):
    """A user's model factory. Models are cached by this record, and so by its `opening` too.

    Attributes:
        name: What messages call it.
        factory: The function.
        opening: Stands for one `Run`. What a function calls may have been edited before the next.
    """

    name: str
    factory: Callable[[ModelSpec], Any]
    opening: object

    def __call__(self, spec: ModelSpec) -> Any:
        return self.factory(spec)

    def __str__(self) -> str:
        return self.name


class Setup(NamedTuple):
    """What all of a run's federations share.

    Attributes:
        config: The options.
        model: A built-in model's name, or the user's factory.
        population_fn: Reads the data.
        task: A table's task, unless its labels are to decide.
        start: The starting weights, and what is frozen.
        public_encoder: The encoder, if it is not to be fitted to the clients.
        stored_encoder: A stored run's encoder, whose way of reading a pretrained model is kept.
        excluded: The clients of `--exclude_clients`.
    """

    config: TrainConfig
    model: str | OwnModel
    population_fn: Callable[[], Population]
    task: str | None = None
    start: Start = Start()
    public_encoder: Encoder | None = None
    stored_encoder: Encoder | None = None
    excluded: Collection[str] = ()

    @property
    def options(self) -> ModelOptions:
        """The options that shape the model."""
        return model_options(self.config, self.model)

    def fit(self, everyone: Membership, is_strict: bool = False) -> "Members":
        """The members, with encoders fitted as `train` and `update` would have fitted them.

        Args:
            everyone: Who is in the run.
            is_strict: Whether a cell that fits no type is an error, as it is for a new run.
        """
        population = self.population_fn().after(everyone.erasures)
        kind = kinds.named(population.dataset.kind)
        encoders: dict[int, Encoder] = {}
        for enrolment, start in enumerate(everyone.enrolments):
            rows = population.added_by(enrolment, everyone.members, "train")
            if len(rows) and encoders:
                encoders[start] = encoders[max(encoders)].extended(population.dataset, rows)
            elif len(rows) and self.public_encoder:
                encoders[start] = self.public_encoder
            elif len(rows):
                first_clients = [name for name, at in everyone.members.items() if at <= enrolment]
                then = population.as_of(enrolment)
                fitting = Fitting(
                    self.options,
                    self.task,
                    is_strict,
                    self.stored_encoder,
                    later_rows=population.rows_of(everyone.members, "train"),
                    typing_rows=then.rows_of(first_clients, "all"),
                )
                encoders[start] = kind.fit(
                    then.dataset, then.rows_of(first_clients, "train"), fitting
                )
        if not encoders:
            raise InputError(
                "Every row of the clients in training is held out. Lower --test_fraction or "
                "--validation_fraction, or keep more clients."
            )
        return Members(self, encoders[max(encoders)], everyone, encoders)


def model_options(config: TrainConfig, model: Any) -> ModelOptions:
    """Picks the options that shape a model.

    Args:
        config: The options of training.
        model: A built-in model's name, or the user's factory.
    """
    return ModelOptions(model, *(getattr(config, name) for name in ModelOptions._fields[1:]))


def own_model(model: Any, opening: object) -> str | OwnModel:
    """Passes a built-in model's name on, and wraps any other model's factory.

    Args:
        model: A value of `--model`, or a factory.
        opening: See `OwnModel`.
    """
    if not isinstance(model, str):
        return OwnModel(getattr(model, "__name__", repr(model)), model, opening)
    if ":" not in model or model.startswith(hub.PREFIX):
        return model
    return OwnModel(model, imports.load_factory(model), opening)


class Members(Compiled):
    """The backend of a run: its clients under an encoder. Rows are read when first needed.

    Args:
        setup: The run.
        encoder: What was fitted to the data.
        membership: Who is in the run now.
        encoders: The encoder from each round on, if it was ever another.
    """

    model: Model

    def __init__(
        self,
        setup: Setup,
        encoder: Encoder,
        membership: Membership,
        encoders: Mapping[int, Encoder] | None = None,
    ) -> None:
        self.setup = setup
        self.encoder = encoder
        self.membership = membership
        config = setup.config
        super().__init__(
            sorted(membership.members), None, None, config.stream, config.rounds_per_dispatch
        )
        self._encoders = encoders or {0: encoder}
        self._carried: dict[str, Refit | None] = {}
        self._keywords = {name: getattr(config, name) for name in _PASSED_ON}
        self._keywords |= optimizer_keywords(config) | {"aggregator": _aggregator(config)}
        self._keywords |= encoder.placement(config.batch_size, config.chunk_size)
        self.model = encoder.model(setup.options, setup.start)

    @functools.cached_property
    def federation(self) -> Federation:
        """The federation of these members, without any guard."""
        membership = self.membership
        joined = membership.joined
        growth = _Lazy(
            membership.growth.keys() & joined.keys(),
            lambda name: self._growth(name, self.population.rows(name, "train")),
        )
        return Federation(self.model, self, joined=Timeline(joined, growth), **self._keywords)

    def under(self, membership: Membership) -> "Members":
        """Gives other clients under the same encoders.

        Args:
            membership: Who those clients are.
        """
        return Members(self.setup, self.encoder, membership, self._encoders)

    @functools.cached_property
    def population(self) -> Population:
        """The data, less what requests have erased, and less the rows of later enrolments."""
        membership = self.membership
        population = self.setup.population_fn()
        if population.has_own_ids:
            known = {*membership.members, *membership.unknown, *membership.passed_over}
            absent = (membership.left | (population.dataset.owners or {}).keys()) - known
            population = population.without_held_out_of(absent.union(self.setup.excluded))
        return population.after(membership.erasures).as_of(len(membership.enrolments) - 1)

    @functools.cached_property
    def scoreboard(self) -> Scoreboard:
        """Scores models on the members' groups."""
        return self.scoreboard_with(None)

    def scoreboard_with(
        self, forgotten: Forgotten | None, curve_groups: Sequence[str] = groups.CURVE_GROUPS
    ) -> Scoreboard:
        """Scores models on the clients' groups of examples, and on forgotten examples.

        Args:
            forgotten: The forgotten examples, if the data still has them.
            curve_groups: The groups that are scored along a curve over rounds.
        """
        found = groups.of_population(self.population, self.ids, self.membership.unknown, forgotten)
        return Scoreboard(found, curve_groups)

    def forget_set(
        self, forgotten: Forgotten, joined: int, has_rows: bool = True, guards: Any = None
    ) -> ForgetSet:
        """Describes a request that retains these clients, in the form that a removal takes.

        Args:
            forgotten: The examples that go.
            joined: The first round in which any of those examples trained.
            has_rows: Whether the data still has the examples, unchanged.
            guards: The guards under which the retained clients train.
        """
        retained = self.federation.replace(guards=guards)
        ids = tuple(sorted(forgotten.clients))
        staying = set(forgotten.clients) - set(forgotten.leavers)
        if not ids or not has_rows:
            return ForgetSet(
                ids, joined, retained, None, None, np.empty(0, int) if staying else None
            )
        before = forgotten.before.sample(ids, "train", self.encoder)
        sources = None
        if staying:
            place = np.full(len(self.population.dataset.train.labels), -1)
            place[before.rows] = np.arange(len(before.rows))
            sources = place[
                np.concatenate([self.population.rows(c, "train") for c in sorted(staying)])
            ]
        examples = self._holding(forgotten.sample("train", self.encoder))
        return ForgetSet(ids, joined, retained, self._holding(before), examples, sources)

    def during(self, timeline: Timeline, round: int) -> "Members | None":
        membership = self.membership
        members = {
            c: at for c, at in membership.members.items() if membership.enrolments[at] <= round
        }
        if not members or round < min(self._encoders):
            return None
        encoder = self._encoders[max(cut for cut in self._encoders if cut <= round)]
        enrolments = [
            start for start in membership.enrolments if start <= round or not membership.growth
        ]
        membership = dataclasses.replace(membership, members=members, enrolments=enrolments)
        if (encoder, membership) == (self.encoder, self.membership):
            return self
        return Members(self.setup, encoder, membership)

    def refitted(self) -> "Members":
        return self if set(self._fresh._encoders.values()) == {self.encoder} else self._fresh

    @functools.cached_property
    def _fresh(self) -> "Members":
        return self.setup.fit(self.membership)

    def refit(self, state: ServerState) -> Refit | None:
        encoder = self._fresh.encoder.padded_like(self.encoder)
        if encoder == self.encoder:
            return Refit(self)
        if "refit" not in self._carried:
            rows = self.population.rows_of(self.ids, "train")
            dataset = self.population.dataset
            count = _ROWS_COMPARED // encoder.length or 1
            raw = dataset.train.take(rows[:: -(-len(rows) // count)])
            old, new = (
                refitting.Fitted(one, one.encoder.encode(raw, dataset))
                for one in (self, Members(self.setup, encoder, self.membership))
            )
            self._carried["refit"] = refitting.carry_over(old, new, state, raw)
        return self._carried["refit"]

    def _holding(self, sample: Sample) -> Federation | None:
        """The federation of some examples, such as the leavers'."""
        if not len(sample.rows):
            return None
        growth = {
            name: self._growth(name, sample.rows[own])
            for name, own in sample.slices().items()
            if name in self.membership.growth
        }
        timeline = Timeline(dict.fromkeys(sample.clients, 0), growth)
        backend = Compiled(sample.clients, sample.pack())
        return Federation(self.model, backend, joined=timeline, **self._keywords)

    def _growth(self, client: str, rows: np.ndarray) -> list[tuple[int, int]]:
        """A client's entry in `Timeline.growth`, counted among these rows."""
        enrolments = self.population.enrolments_of(rows)
        steps = {
            *enrolments.tolist(),
            *(enrolment for enrolment, _ in self.membership.growth[client]),
        } - {0}
        return [
            (self.membership.enrolments[at], int(np.sum(enrolments < at))) for at in sorted(steps)
        ]

    def load(self) -> tuple[Clients, Selector | None]:
        population, name = self.population, self.setup.config.selection
        sample = population.sample(self.ids, "train", self.encoder)
        if name == "none":
            return sample.pack(), None
        validation = population.held_out("validation", self.ids, self.encoder)
        if task_of(validation.labels).has_classes:
            validation = validation.take(validation.labels >= 0)
        clean = {client: sample.clean[own] for client, own in sample.slices().items()}
        return sample.pack(), build_selector(
            name, validation=validation, clean=population.noise and clean
        )


class _Lazy(Mapping[str, Any]):
    """A mapping whose values are computed on demand, so that predicting reads no data."""

    def __init__(self, keys: Collection[str], value_fn: Callable[[str], Any]) -> None:
        self._keys = keys
        self._value_fn = functools.cache(value_fn)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._value_fn(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def optimizer_keywords(config: TrainConfig) -> dict[str, Any]:
    """Builds the optimizers and schedules, as keywords of `Federation`.

    Equal options give the same objects, so nothing is compiled again.

    Args:
        config: The options of training.
    """
    shapes = config.client_lr_schedule, config.server_lr_schedule
    if config.warmup_rounds and not any(shapes):
        shapes = "constant", None
    client_schedule, server_schedule = (
        over_rounds(shape, config.warmup_rounds, config.schedule_rounds or 1)
        if shape and (shape != "constant" or config.warmup_rounds)
        else None
        for shape in shapes
    )
    client = config.client_optimizer, config.client_lr, config.client_momentum
    server = config.server_optimizer, config.server_lr, config.server_momentum
    return {
        "client_optimizer": _for_clients(*client, config.client_prox, config.weight_decay),
        "client_lr_schedule": client_schedule,
        "server_optimizer": _for_server(*server, config.server_eps, server_schedule),
    }


def _aggregator(config: TrainConfig) -> federated.Aggregator | None:
    if config.aggregator in ("trimmed_mean", "krum"):
        return getattr(federated, config.aggregator)(config.assumed_attackers)
    return federated.median() if config.aggregator == "median" else None


@functools.cache
def _for_clients(
    name: str, rate: float, momentum: float, prox: float, decay: float | None
) -> optax.GradientTransformation:
    tx = _optimizer("adam" if name == "adamw" and decay is not None else name, rate, momentum)
    if decay:
        tx = optax.chain(tx, optax.add_decayed_weights(-rate * decay))
    return optax.chain(federated.proximal(prox), tx) if prox else tx


@functools.cache
def _for_server(
    name: str, rate: float, momentum: float, eps: float | None, schedule: optax.Schedule | None
) -> optax.GradientTransformation:
    tx = _optimizer(name, rate, momentum, **({"eps": eps} if eps else {}))
    return tx if schedule is None else optax.chain(tx, optax.scale_by_schedule(schedule))


def _optimizer(
    name: str, rate: float, momentum: float, **adaptive: float
) -> optax.GradientTransformation:
    if name in ("sgd", "momentum"):
        return optax.sgd(rate, momentum if name == "momentum" else None)
    return getattr(optax, name)(rate, **adaptive)
