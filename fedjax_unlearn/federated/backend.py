"""What trains a cohort: the interface of a backend, and the backend that calls your function."""

import abc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import aggregation, records, schedule
from fedjax_unlearn.federated.clients import Clients, lay_out
from fedjax_unlearn.federated.cohort import Slots
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import Recipe, RoundInfo, server_step
from fedjax_unlearn.federated.selector import Selector
from fedjax_unlearn.federated.state import ServerState
from fedjax_unlearn.federated.timeline import Timeline

Report = tuple[ServerState, RoundInfo, Any]
"""The state after a round, what the round reported, and whether the model is still finite."""

TrainCohortFn = Callable[[PyTree, Sequence[str], int], tuple[PyTree, Any]]
"""`(params, ids, round) -> (updates, weights)`, with one row for each id in every leaf."""


class Refit(NamedTuple):
    """Carries a model over to an encoder that was fitted again, without the leavers.

    Attributes:
        backend: The same clients under the new encoder.
        state_fn: Converts a state.
        record_fn: Converts a round of the history; `None` if the rounds stay as they are.
        error: How far the conversion moves the outputs on retained examples, over their spread.
    """

    backend: "Backend"
    state_fn: Callable[[ServerState], ServerState] = lambda state: state
    record_fn: Callable[[RoundRecord], RoundRecord] | None = None
    error: float = 0.0


class Backend(abc.ABC):
    """A federation's clients, and the way to have them train.

    Attributes:
        ids: The clients' ids, in text order.
        model: The model, if its shape was fitted to the clients' data. It replaces a federation's.
        holds_examples: Whether `clients` has the examples, which most removal methods read.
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
        """The backend of the examples that an `[examples]` mask chooses."""

    @abc.abstractmethod
    def train_cohort(
        self, model: Model, recipe: Recipe, state: ServerState, cohort: np.ndarray, **options: Any
    ) -> RoundRecord:
        """The clients' half of a round. `Federation.train_cohort` lists the options."""

    @abc.abstractmethod
    def rounds(
        self, model: Model, recipe: Recipe, state: ServerState, guard_state: Any, until: int
    ) -> Iterator[Report]:
        """Whole rounds, on the host. The recipe's server optimizer is chained with the guard."""

    def during(self, timeline: Timeline, round: int) -> "Backend | None":
        """The clients and examples that train in a round, or `None` if nobody has joined."""
        sizes = self.clients.sizes
        present = timeline.present(round, sizes)
        if np.array_equal(present, sizes):
            return self
        places = np.arange(sizes.sum()) - np.repeat(self.clients.offsets, sizes)
        return self.where(places < np.repeat(present, sizes)) if present.any() else None

    def refitted(self) -> "Backend":
        """The backend with all that was fitted to data fitted again, to these clients alone."""
        return self

    def refit(self, state: ServerState) -> Refit | None:
        """How to carry a model over to `refitted()`, or `None` if its layers do not allow that."""
        return Refit(self)

    def rows_of(self, ids: Collection[str]) -> np.ndarray:
        """`[examples]`, true for the examples that these clients own."""
        return np.repeat([name in ids for name in self.ids], self.clients.sizes[: len(self.ids)])


class Remote(Backend):
    """Clients that train elsewhere, behind a function of yours.

    Pass it to `Federation` in place of the examples. The federation samples the cohorts, aggregates
    and keeps the history. A removal that needs only ordinary rounds works, such as a retraining.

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
        return Remote(self._train_fn, {c: self._sizes[c] for c in self.ids if masks[c].any()})

    def train_cohort(
        self, model: Model, recipe: Recipe, state: ServerState, cohort: np.ndarray, **options: Any
    ) -> RoundRecord:
        info = self._ask(recipe, state, cohort, keep_updates=options["updates"])
        return records.record_round(state, info, self._clients)

    def rounds(
        self, model: Model, recipe: Recipe, state: ServerState, guard_state: Any, until: int
    ) -> Iterator[Report]:
        if recipe.clip_norm or recipe.update_transform or model.tables or model.init_stats_fn:
            raise InputError(
                "Clients that train elsewhere take no clipping, noise, update transform, embedding "
                "tables or running statistics."
            )
        aggregator = aggregation.as_aggregator(recipe.aggregator)
        for round in range(int(state.round), until):
            cohort = schedule.cohort_of(self._clients, state.seed, round, recipe.clients_per_round)
            info = self._ask(recipe, state, cohort, recipe.keep_updates or not aggregator.is_linear)
            if info.totals.weight > 0:
                chained = state.opt_state, guard_state
                updates = aggregation.Updates(
                    info.totals, info.slots.weights, info.slots.updates, num_drawn=len(cohort)
                )
                aggregate = aggregator.aggregate_fn(updates)
                params, (opt_state, _) = server_step(
                    recipe.server_optimizer, state.params, chained, aggregate
                )
                state = state._replace(params=params, opt_state=opt_state)
            state = jax.device_get(state._replace(round=np.int32(round + 1)))
            if not recipe.keep_updates:
                info = info._replace(slots=info.slots._replace(updates=None, touched=None))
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
