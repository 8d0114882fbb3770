"""What trains a cohort: the interface of a backend, and the backend that calls your function."""

import abc
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import aggregation, schedule
from fedjax_unlearn.federated.clients import Clients, lay_out
from fedjax_unlearn.federated.cohort import Slots
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import Recipe, RoundInfo, aggregated, server_step
from fedjax_unlearn.federated.selector import Selector
from fedjax_unlearn.federated.state import ServerState
from fedjax_unlearn.federated.timeline import Timeline

Report = tuple[ServerState, RoundInfo, Any]
"""The state after a round, what the round reported, and whether the model is still finite."""

TrainCohortFn = Callable[[PyTree, Sequence[str], int], tuple[PyTree, Any]]
"""`(params, ids, round) -> (updates, weights)`, with one row for each id in every leaf."""


class GuardSchedule(Protocol):
    """What acts on the server's update after a removal. `unlearning.forget` provides it."""

    def expiries(self) -> Collection[int]:
        """The rounds at which the guard changes."""

    def num_directions(self, round: int) -> int:
        """About how many directions are protected in a round.

        Args:
            round: The round's number, from 0.
        """

    def during(self, round: int) -> Any:
        """The guard of a round, which has an optax transform `tx` and its `state`.

        Args:
            round: The round's number, from 0.
        """


class Refit(NamedTuple):
    """Converts a model to an encoder that was fitted again without the leavers.

    Attributes:
        backend: The same clients under the new encoder.
        state_fn: Converts a state.
        record_fn: Converts a round of the history; `None` if the rounds stay as they are.
        update_fn: Converts a `[parameters]` update, such as a share.
        error: How far the conversion moves the outputs on retained examples, over their spread.
    """

    backend: "Backend"
    state_fn: Callable[[ServerState], ServerState] = lambda state: state
    record_fn: Callable[[RoundRecord], RoundRecord] | None = None
    update_fn: Callable[[np.ndarray], np.ndarray] = np.asarray
    error: float = 0.0


class Backend(abc.ABC):
    """Holds a federation's clients, and has them train.

    To connect clients of your own, `Remote` is usually enough. A subclass sets `ids`, and
    implements `clients`, `where`, `train_cohort` and `rounds`.

    Attributes:
        ids: The clients' ids, in text order.
        model: The model, if its shape was fitted to the clients' data. It replaces the federation's
            model.
        holds_examples: Whether `clients` has the examples, which most removal methods read.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> backend = samples.trained()[0].backend
        >>> backend.where(backend.rows_of(["C2", "C5"])).ids
        ('C2', 'C5')
    """

    ids: tuple[str, ...]
    model: Model | None = None
    holds_examples = False

    @property
    @abc.abstractmethod
    def clients(self) -> Clients:
        """Each client's size and the hash of its id, with any examples, on the host."""

    @property
    def selector(self) -> Selector | None:
        """What picks the examples that a client trains on, if anything does."""
        return None

    @abc.abstractmethod
    def where(self, chosen: np.ndarray) -> "Backend":
        """The backend that has only some of the examples.

        Args:
            chosen: `[examples]`, true for the examples to keep.
        """

    @abc.abstractmethod
    def train_cohort(
        self, model: Model, recipe: Recipe, state: ServerState, cohort: np.ndarray, **options: Any
    ) -> list[RoundInfo]:
        """Runs the clients' half of a round, in one or more parts that may still be on a device.

        Args:
            model: The model.
            recipe: How the federation trains.
            state: The state to start from.
            cohort: The indices of the clients that train.
            **options: `keep`, `work`, `updates` and `starts`, as for `Federation.start_cohort`; and
                `sizes`, each client's number of examples in that round.
        """

    @abc.abstractmethod
    def rounds(
        self, model: Model, recipe: Recipe, state: ServerState, guard_state: Any, until: int
    ) -> Iterator[Report]:
        """Runs whole rounds, and yields a `Report` of each on the host.

        Args:
            model: The model.
            recipe: How to train. Its server optimizer is a chain of the federation's and the guard.
            state: The state to start from.
            guard_state: The state of the guard, which no round changes.
            until: The number of rounds that the last state has had.
        """

    def during(self, timeline: Timeline, round: int) -> "Backend | None":
        """The clients and examples that train in a round, or `None` if nobody has joined.

        Args:
            timeline: Who is in training in each round.
            round: The round's number, from 0.
        """
        sizes = self.clients.sizes
        present = timeline.present(round, sizes)
        if np.array_equal(present, sizes):
            return self
        places = np.arange(sizes.sum()) - np.repeat(self.clients.offsets, sizes)
        return self.where(places < np.repeat(present, sizes)) if present.any() else None

    def place(self, recipe: Recipe, tree: PyTree) -> PyTree:
        """Puts arrays where the results of `train_cohort` are, for a removal to compute there.

        Args:
            recipe: How the federation trains.
            tree: A pytree of arrays.
        """
        return jax.device_put(tree)

    def refitted(self) -> "Backend":
        """The backend whose encoder is fitted again, to these clients' data alone."""
        return self

    def refit(self, state: ServerState) -> Refit | None:
        """How to convert a model to `refitted()`, or `None` if its layers do not allow that.

        Args:
            state: The state to convert.
        """
        return Refit(self)

    def rows_of(self, ids: Collection[str]) -> np.ndarray:
        """`[examples]`, true for the examples that some clients own.

        Args:
            ids: Those clients.
        """
        return np.repeat([name in ids for name in self.ids], self.clients.sizes[: len(self.ids)])


class Remote(Backend):
    """Clients that train elsewhere, behind a function of yours.

    Pass it to `Federation` in place of the examples. The federation samples the cohorts, aggregates
    and keeps the history. A leaver is never asked to compute. So `retrain` always works, and
    `secant`, `fedrecovery`, `drop` and `finetune` work if the history has shares or is `full`.

    Args:
        train_fn: `(params, ids, round) -> (updates, weights)`, one ordinary round on these clients.
            An update is a client's trained parameters less `params`, and every leaf of `updates` is
            `[len(ids), ...]`. A weight of 0 stands for a client that did not answer.
        sizes: Each client's number of examples, by id.

    Examples:
        >>> from fedjax_unlearn.federated import Federation
        >>> goals = {"a": 1.0, "b": 3.0}
        >>> def train(params, ids, round):
        ...     return np.array([(goals[name] - params) / 2 for name in ids]), np.ones(len(ids))
        >>> model = Model(lambda key: np.zeros(1), apply_fn=None, loss_fn=None)
        >>> federation = Federation(model, Remote(train, sizes={"a": 10, "b": 10}))
        >>> federation.train(federation.init(seed=0), rounds=2)[0].params.tolist()
        [1.5]
    """

    def __init__(self, train_fn: TrainCohortFn, sizes: Mapping[Any, int]) -> None:
        self._train_fn = train_fn
        self._sizes = {str(name): size for name, size in sizes.items()}
        if len(self._sizes) < len(sizes):
            raise InputError("Two clients' ids are the same as text, such as 7 and '7'.")
        if min(sizes.values(), default=0) < 1:
            raise InputError("sizes must name at least one client, and give each 1 or more.")
        self.ids = tuple(sorted(self._sizes))
        counts = np.array([self._sizes[name] for name in self.ids])
        self._clients = lay_out(self.ids, counts, None, np.zeros(0, np.float32))

    @property
    def clients(self) -> Clients:
        return self._clients

    def where(self, chosen: np.ndarray) -> "Remote":
        masks = dict(zip(self.ids, np.split(chosen, np.cumsum(self._clients.sizes)), strict=False))
        if any(own.any() != own.all() for own in masks.values()):
            raise InputError("A client that trains elsewhere joins and leaves whole.")
        other = copy.copy(self)
        Remote.__init__(
            other, self._train_fn, {c: self._sizes[c] for c in self.ids if masks[c].any()}
        )
        return other

    def cohort(self, recipe: Recipe, state: ServerState) -> np.ndarray:
        """The indices of the clients that a round asks. A subclass may sample in its own way.

        Args:
            recipe: How the federation trains.
            state: The state that the round starts from.
        """
        return schedule.cohort_of(self._clients, state.seed, state.round, recipe.clients_per_round)

    def train_cohort(
        self, model: Model, recipe: Recipe, state: ServerState, cohort: np.ndarray, **options: Any
    ) -> list[RoundInfo]:
        return [self._ask(recipe, state, cohort, keep_updates=options["updates"])]

    def rounds(
        self, model: Model, recipe: Recipe, state: ServerState, guard_state: Any, until: int
    ) -> Iterator[Report]:
        on_clients = recipe.clip_norm, recipe.update_transform, recipe.scaffold
        if any(on_clients) or model.tables or model.init_stats_fn:
            raise InputError(
                "Clients that train elsewhere take no clipping, noise, update transform, SCAFFOLD, "
                "embedding tables or running statistics."
            )
        aggregator = aggregation.as_aggregator(recipe.aggregator)
        for round in range(int(state.round), until):
            cohort = self.cohort(recipe, state)
            info = self._ask(recipe, state, cohort, recipe.keep_updates or not aggregator.is_linear)
            if info.totals.weight > 0:
                if recipe.aggregator is not None:
                    parts = [(info.totals, info.slots)]
                    totals, slots = jax.device_get(
                        aggregated(recipe.aggregator, parts, len(cohort))
                    )
                    info = info._replace(totals=totals, slots=slots)
                chained, aggregate = (
                    (state.opt_state, guard_state),
                    aggregation.mean_of(info.totals, ()),
                )
                params, (opt_state, _) = server_step(
                    recipe.server_optimizer, state.params, chained, aggregate
                )
                state = state._replace(params=params, opt_state=opt_state)
            state = jax.device_get(state._replace(round=np.int32(round + 1)))
            if not recipe.keep_updates:
                info = info._replace(slots=info.slots.without_updates())
            yield state, info, trees.is_finite(state)

    def _ask(
        self, recipe: Recipe, state: ServerState, cohort: np.ndarray, keep_updates: bool
    ) -> RoundInfo:
        """Calls `train_fn` for one cohort, and checks the reply."""
        ids = [self.ids[at] for at in cohort]
        params = jax.device_get(state.params)
        updates, weights = self._train_fn(params, ids, int(state.round))
        updates = jax.tree.map(np.asarray, updates)
        weights = np.asarray(weights, np.float32)
        shapes = jax.tree.map(lambda leaf: (len(ids), *leaf.shape), params)
        if jax.tree.map(np.shape, updates) != shapes or weights.shape != (len(ids),):
            raise InputError(
                f"For {len(ids)} clients, train_fn must give as many weights, and updates of the "
                f"shapes {shapes}."
            )
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise InputError(f"train_fn gave the weights {weights}. Give finite ones of 0 or more.")
        if recipe.weighting == "uniform":
            weights = np.sign(weights)
        # A client that did not answer trained on no example, so it is not reported as diverged.
        num_kept = np.where(weights > 0, self._clients.sizes[cohort], 0)
        norms = np.asarray(jax.vmap(optax.tree.norm)(updates), np.float32)
        weights = np.where(np.isfinite(norms), weights, 0)
        losses = np.full(len(ids), np.nan, np.float32)
        slots = Slots(weights, norms, losses, num_kept=num_kept)  # type: ignore[arg-type]
        if keep_updates:
            slots = slots._replace(updates=updates, touched={})
        totals = aggregation.sum_updates(trees.widen(updates), {}, weights)  # type: ignore[arg-type]
        return RoundInfo(cohort, slots, jax.device_get(totals))  # type: ignore[arg-type]
