"""A run's members as a `Federation`: its options as a model and optimizers, its rows as clients."""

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
from fedjax_unlearn.models import ModelSpec
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.runs.clients import refitting
from fedjax_unlearn.runs.config import TrainConfig
from fedjax_unlearn.runs.storage.manifest import Roster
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
    "chunk_size",
    "clip_norm",
    "noise_multiplier",
)


class OwnModel(NamedTuple):
    """A user's factory, as it is now. Models are cached by this, and so by the `opening` too.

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

    def fit(self, everyone: Roster, is_strict: bool = False) -> "Members":
        """The members, with encoders fitted as `train` and `update` would have fitted them.

        Args:
            everyone: Who is in the run.
            is_strict: Whether a cell that fits no type is an error, as it is for a new run.
        """
        population = self.population_fn().after(everyone.erasures)
        kind = kinds.named(population.dataset.kind)
        encoders: dict[int, Encoder] = {}
        for intake, start in enumerate(everyone.intakes):
            rows = population.added_by(intake, everyone.members, "train")
            if len(rows) and encoders:
                encoders[start] = encoders[max(encoders)].extended(population.dataset, rows)
            elif len(rows) and self.public_encoder:
                encoders[start] = self.public_encoder
            elif len(rows):
                founders = [name for name, at in everyone.members.items() if at <= intake]
                then = population.as_of(intake)
                fitting = Fitting(
                    self.options,
                    self.task,
                    is_strict,
                    self.stored_encoder,
                    later_rows=population.rows_of(everyone.members, "train"),
                    typing_rows=then.rows_of(founders, "all"),
                )
                encoders[start] = kind.fit(then.dataset, then.rows_of(founders, "train"), fitting)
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
    """A built-in model's name as it is, and any other model as its factory."""
    if not isinstance(model, str):
        return OwnModel(getattr(model, "__name__", repr(model)), model, opening)
    if ":" not in model or model.startswith(hub.PREFIX):
        return model
    return OwnModel(model, imports.load_factory(model), opening)


class Members(Compiled):
    """The backend of a run: a roster's members under an encoder. Rows are read when first needed.

    Args:
        setup: The run.
        encoder: What was fitted to the data.
        roster: Who is in the run now.
        encoders: The encoder from each round on, if it was ever another.
    """

    model: Model

    def __init__(
        self,
        setup: Setup,
        encoder: Encoder,
        roster: Roster,
        encoders: Mapping[int, Encoder] | None = None,
    ) -> None:
        self.setup, self.encoder, self.roster, config = setup, encoder, roster, setup.config
        super().__init__(
            sorted(roster.members), None, None, config.stream, config.rounds_per_dispatch
        )
        self._encoders = encoders or {0: encoder}
        self._carried: dict[str, Refit | None] = {}
        self._keywords = {name: getattr(config, name) for name in _PASSED_ON}
        self._keywords |= optimizer_keywords(config)
        self._keywords |= encoder.placement(config.batch_size, config.chunk_size)
        self.model = encoder.model(setup.options, setup.start)

    @functools.cached_property
    def federation(self) -> Federation:
        """The federation of these members, without any guard."""
        roster = self.roster
        joined = roster.joined
        growth = _Lazy(
            roster.growth.keys() & joined.keys(),
            lambda name: self._growth(name, self.population.rows(name, "train")),
        )
        return Federation(self.model, self, joined=Timeline(joined, growth), **self._keywords)

    def under(self, roster: Roster) -> "Members":
        """Another roster's members, under the same encoders."""
        return Members(self.setup, self.encoder, roster, self._encoders)

    @functools.cached_property
    def population(self) -> Population:
        """The data, less what the roster has erased, and less the rows of later intakes."""
        roster, population = self.roster, self.setup.population_fn()
        if population.has_own_ids:
            known = {*roster.members, *roster.unknown, *roster.passed_over}
            absent = (roster.left | (population.dataset.owners or {}).keys()) - known
            population = population.without_held_out_of(absent.union(self.setup.excluded))
        return population.after(roster.erasures).as_of(len(roster.intakes) - 1)

    @functools.cached_property
    def scoreboard(self) -> Scoreboard:
        """Scores models on the members' groups."""
        return self.scoreboard_with(None)

    def scoreboard_with(
        self, forgotten: Forgotten | None, curve_groups: Sequence[str] = groups.CURVE_GROUPS
    ) -> Scoreboard:
        """Scores models on the members' groups, and on examples that are forgotten."""
        found = groups.of_population(self.population, self.ids, self.roster.unknown, forgotten)
        return Scoreboard(found, curve_groups)

    def forget_set(
        self, forgotten: Forgotten, joined: int, has_rows: bool = True, guards: Any = None
    ) -> ForgetSet:
        """The request that leaves these members, who train under these guards."""
        retained = self.federation.replace(guards=guards)
        ids, staying = (
            tuple(sorted(forgotten.clients)),
            set(forgotten.clients) - set(forgotten.leavers),
        )
        if not ids or not has_rows:
            return ForgetSet(
                ids, joined, retained, None, None, np.empty(0, int) if staying else None
            )
        before, sources = forgotten.before.sample(ids, "train", self.encoder), None
        if staying:
            place = np.full(len(self.population.dataset.train.labels), -1)
            place[before.rows] = np.arange(len(before.rows))
            sources = place[
                np.concatenate([self.population.rows(c, "train") for c in sorted(staying)])
            ]
        examples = self._holding(forgotten.sample("train", self.encoder))
        return ForgetSet(ids, joined, retained, self._holding(before), examples, sources)

    def during(self, timeline: Timeline, round: int) -> "Members | None":
        roster = self.roster
        members = {c: at for c, at in roster.members.items() if roster.intakes[at] <= round}
        if not members or round < min(self._encoders):
            return None
        encoder = self._encoders[max(cut for cut in self._encoders if cut <= round)]
        intakes = [start for start in roster.intakes if start <= round or not roster.growth]
        roster = dataclasses.replace(roster, members=members, intakes=intakes)
        if (encoder, roster) == (self.encoder, self.roster):
            return self
        return Members(self.setup, encoder, roster)

    def refitted(self) -> "Members":
        return self if set(self._fresh._encoders.values()) == {self.encoder} else self._fresh

    @functools.cached_property
    def _fresh(self) -> "Members":
        return self.setup.fit(self.roster)

    def refit(self, state: ServerState) -> Refit | None:
        encoder = self._fresh.encoder
        if encoder == self.encoder:
            return Refit(self)
        if "refit" not in self._carried:
            rows, dataset = self.population.rows_of(self.ids, "train"), self.population.dataset
            count = _ROWS_COMPARED // encoder.length or 1
            raw = dataset.train.take(rows[:: -(-len(rows) // count)])
            old, new = (
                refitting.Fitted(one, one.encoder.encode(raw, dataset))
                for one in (self, Members(self.setup, encoder, self.roster))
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
            if name in self.roster.growth
        }
        timeline = Timeline(dict.fromkeys(sample.clients, 0), growth)
        backend = Compiled(sample.clients, sample.pack())
        return Federation(self.model, backend, joined=timeline, **self._keywords)

    def _growth(self, client: str, rows: np.ndarray) -> list[tuple[int, int]]:
        """The roster's growth of a client as a timeline has it: by round, among these rows."""
        intakes = self.population.intakes_of(rows)
        steps = {*intakes.tolist(), *(intake for intake, _ in self.roster.growth[client])} - {0}
        return [(self.roster.intakes[at], int(np.sum(intakes < at))) for at in sorted(steps)]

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
        self._keys, self._value_fn = keys, functools.cache(value_fn)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._value_fn(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def optimizer_keywords(config: TrainConfig) -> dict[str, Any]:
    """Those of `Federation`. Equal options give the same objects, so nothing compiles again."""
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
