"""A model, its clients by id, and how they train: the one loop over rounds."""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import tasks, trees
from fedjax_unlearn._internal.errors import InputError, name_some, require_among
from fedjax_unlearn._internal.spending import UNBOUNDED, Spending
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import (
    between_rounds,
    checks,
    memory,
    placement,
    privacy,
    records,
    selector_states,
    stepping,
)
from fedjax_unlearn.federated.clients import Clients, lay_out, pack_clients
from fedjax_unlearn.federated.feed import Feed
from fedjax_unlearn.federated.history import History
from fedjax_unlearn.federated.lineage import Lineage, checksum
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import (
    FED_AVG,
    RoundInfo,
    ServerState,
    default_weighting,
    server_step,
)
from fedjax_unlearn.federated.schedule import NOBODY
from fedjax_unlearn.federated.selector import Selector
from fedjax_unlearn.federated.stepping import Fixed, Recipe

# How often a history keeps the server optimizer's state, if that is at most so many models large.
_ROUNDS_PER_CHECKPOINT, _MOST_STATE = 32, 4
UNGUARDED = optax.identity()


class GuardSchedule(Protocol):
    """What acts on the server's update after a removal. `unlearning.forget` provides it."""

    def expiries(self) -> Collection[int]:
        """The rounds at which the guard changes."""

    def num_directions(self, round: int) -> int:
        """About how many directions are protected in this round."""

    def during(self, round: int) -> Any:
        """The guard of that round: an optax transform `tx`, and its `state`."""


class LazyClients(NamedTuple):
    """Clients that are read when they are first needed.

    Attributes:
        ids: In text order.
        load_fn: `() -> (clients, selector)`.
        arrivals_fn: `() -> [examples]`, the round from which each trains; or `None` if every
            client joined with all that it has.
    """

    ids: Sequence[str]
    load_fn: Callable[[], tuple[Clients, Selector | None]]
    arrivals_fn: Callable[[], np.ndarray | None] = lambda: None


class Refit(NamedTuple):
    """Carries a model over to an encoder that was fitted again, without the leavers.

    Attributes:
        federation: The federation under that encoder.
        state_fn: Converts a state.
        record_fn: Converts a round of the history; `None` if those stay as they are.
        error: How far that moves the outputs on retained examples, over their spread.
    """

    federation: "Federation"
    state_fn: Callable[[ServerState], ServerState] = lambda state: state
    record_fn: Callable[[RoundRecord], RoundRecord] | None = None
    error: float = 0.0


class Step(NamedTuple):
    """One round, on the host: who trained it, the states around it, and what it reported."""

    federation: "Federation"
    before: ServerState
    after: ServerState
    info: RoundInfo

    @property
    def left_out(self) -> list[str]:
        """The clients whose updates were not finite."""
        return [self.federation.ids[at] for at in self.info.cohort[self.info.left_out]]

    @property
    def sizes(self) -> np.ndarray:
        """`[clients]`, the examples of each that trained."""
        return self.federation.clients.sizes[self.info.cohort[self.info.cohort != NOBODY]]

    def record(self) -> RoundRecord:
        """The round as a history keeps it."""
        before, record = (
            self.before,
            records.record_round(self.before, self.info, self.federation.clients),
        )
        is_due = (
            record.round % _ROUNDS_PER_CHECKPOINT == 0 or record.round in self.federation.changes()
        )
        if is_due and 0 < optax.tree.size(before.opt_state) <= _MOST_STATE * optax.tree.size(
            before.params
        ):
            return record._replace(opt_state=trees.flatten(before.opt_state))
        return record


class Federation:
    """A model, its clients by id, and how they train. No method changes it, or writes a file.

    Randomness is keyed by the seed, the round and a client's id, so taking a client away changes
    nobody else's batches, and only its own slot in a cohort.

    Args:
        model: What to train.
        examples: `{id: (inputs, labels)}`, with `[n, ...]` arrays. Ids count as text.
        server_optimizer: As for `fed_avg`.
        selector: As for `fed_avg`.
        joined: `{id: round}`, for clients that train only from that round on. For one that gains
            examples, give `[n]` rounds, one for each, and put its later examples last.
        stream: Whether to send the devices one cohort at a time. By default, if the data is large.
        rounds_per_dispatch: Rounds in one compiled call. Chosen for you by default.
        **keywords: The other keywords of `fed_avg`. `client_optimizer` and `batch_size` are needed.

    Attributes:
        model: What is trained.
        ids: The clients' ids in text order, which is the order of `clients`.

    Examples:
        >>> line = Model(lambda key: np.zeros(1), lambda w, x: x @ w, tasks.squared_error)
        >>> examples = {"a": (np.ones((4, 1)), np.full(4, 2.0))}
        >>> federation = Federation(line, examples, client_optimizer=optax.sgd(0.25), batch_size=4)
        >>> state, history = federation.train(federation.init(seed=0), rounds=2)
        >>> state.params.tolist(), history.stop
        ([1.5], 2)
    """

    def __init__(
        self,
        model: Model,
        examples: Mapping[Any, tuple[PyTree, Any]] | LazyClients,
        *,
        server_optimizer: optax.GradientTransformation | None = None,
        selector: Selector | None = None,
        joined: Mapping[Any, Any] | None = None,
        stream: bool | None = None,
        rounds_per_dispatch: int | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(
                f"The model is a {type(model).__name__}, not a federated.Model. "
                "models.as_model makes one of a Flax module."
            )
        rounds = {str(name): np.asarray(own, int) for name, own in (joined or {}).items()}
        if is_given := not isinstance(examples, LazyClients):
            clients = pack_clients({name: _as_arrays(*own) for name, own in examples.items()})
            arrivals = _arrivals(ids := sorted(map(str, examples)), clients.sizes, rounds)
            examples = LazyClients(ids, lambda: (clients, selector), lambda: arrivals)
        self.model, self.ids = model, tuple(examples.ids)
        if keywords.get("weighting") is None:
            keywords["weighting"] = default_weighting(keywords.get("noise_multiplier", 0))
        self.recipe = Recipe(server_optimizer=server_optimizer or FED_AVG, **keywords)
        algorithm = self.recipe._replace(selector=selector).algorithm(model)  # Checks the keywords.
        if is_given:
            like = jax.eval_shape(algorithm.init, np.uint32(0))
            checks.check_labels(model, like.params, like.stats, clients)
        require_among(rounds, self.ids, "the examples")
        self.joined = {name: int(own.min()) for name, own in rounds.items()}
        self._joins = {int(one) for own in rounds.values() for one in np.unique(own)}
        self._arrivals = functools.cache(examples.arrivals_fn)
        self.guards: GuardSchedule | None = None
        self._lineage = Lineage()
        self._stream, self._rounds_per_dispatch = stream, rounds_per_dispatch
        self._mesh = mesh = self.recipe.mesh or placement.client_mesh()
        # Copies of this federation share what is loaded.
        self._load = load = functools.cache(examples.load_fn)
        self._feed = functools.cache(lambda: Feed(load()[0], mesh, stream))

    @property
    def clients(self) -> Clients:
        """The packed examples, on the host. Get at them with `read`: they may still be on disk."""
        return self._load()[0]

    @property
    def selector(self) -> Selector | None:
        """What picks the examples that a client trains on, if anything."""
        return self._load()[1]

    @property
    def task(self) -> tasks.Task:
        """What the labels are."""
        return tasks.task_of(self.clients.labels)

    def sizes_at(self, round: int) -> np.ndarray:
        """`[clients]`, how many examples each had by this round. They are its first ones."""
        sizes, arrivals = self.clients.sizes, self._arrivals()
        if arrivals is None:
            return sizes
        owners = np.repeat(np.arange(len(sizes)), sizes)
        return np.bincount(owners[arrivals <= round], minlength=len(sizes)).astype(sizes.dtype)

    def epsilon(self, rounds: int, delta: float) -> float:
        """The ε of each client once the model has had so many rounds; infinite without noise.

        A removal's federation includes what was spent up to that removal, and by it.
        """
        past = self._lineage
        return past.spending.plus(self.spending(past.round, rounds)).epsilon(delta)

    def spending(self, start: int, until: int) -> Spending:
        """The privacy that training from one round up to another spends."""
        if not self.recipe.noise_multiplier:
            return UNBOUNDED
        joined = np.sort([self.joined.get(name, 0) for name in self.ids])
        counts = tuple(np.searchsorted(joined, np.arange(start, until), "right").tolist())
        return Spending(counts, self.recipe.clients_per_round, self.recipe.noise_multiplier)

    def init(self, seed: int) -> ServerState:
        """The state before round 0."""
        # Nothing else bears on the initial state, so nothing else compiles this again.
        recipe = Recipe(*self.recipe[:2], batch_size=1, table_lr=self.recipe.table_lr)
        return _init(recipe, self.model, np.uint32(seed))

    def train(
        self, state: ServerState, rounds: int, history: History | None = None
    ) -> tuple[ServerState, History]:
        """Trains so many more rounds, and returns the state and the history with those rounds.

        Without a `history`, one starts at the state's round. A run that diverges raises.
        """
        if rounds < 0:
            raise InputError(f"rounds is {rounds}; it must be 0 or more.")
        first = int(state.round)
        if history is None:
            history = History("full" if self.recipe.keep_updates else "replay", first, first)
        history.require_state(state)
        lineage = (
            history.lineage or state.lineage or Lineage(trained=None if first else frozenset())
        )
        self.require_retained(lineage)
        if first == 0:
            history = dataclasses.replace(history, initial=state)
        draft, left_out = history.draft(), set[str]()
        for step in self.rounds(state, first + rounds, keep_updates=history.kind == "full"):
            state, left_out = step.after, left_out | set(step.left_out)
            if history.kind != "none":
                draft.put(step.record())
        if left_out:
            text = f"Client {name_some(sorted(left_out))} sent updates that were not finite."
            warnings.warn(f"{text} Those were left out.", stacklevel=2)
        until, trained = first + rounds, lineage.trained
        if trained is not None:
            trained = trained.union(c for c in self.ids if self.joined.get(c, 0) < until)
        lineage = lineage.replace(
            checksum=checksum(state.params),
            round=until,
            trained=trained,
            spending=lineage.spending.plus(self.spending(lineage.round, until)),
        )
        history = dataclasses.replace(draft.done(until), lineage=lineage)
        return jax.device_put(state).descending_from(lineage), history

    def rounds(self, state: ServerState, until: int, keep_updates: bool = False) -> Iterator[Step]:
        """Yields each round until the state has had `until`, with every update if asked for."""
        lineage, failing = state.lineage, set[str]()
        self.require_retained(lineage)
        for stage, stop in self.stages(int(state.round), until) if until > state.round else ():
            if stage is None:
                state = state._replace(round=np.int32(stop))
                continue
            state = jax.device_get(stage.fitted(state))
            guard = self.guards and self.guards.during(int(state.round))
            recipe = stage._selecting()._replace(
                server_optimizer=_chain(
                    self.recipe.server_optimizer, guard.tx if guard else UNGUARDED
                ),
                keep_updates=keep_updates,
            )
            data = stage.selector and stage.selector.data
            guard_state = guard.state if guard else optax.EmptyState()
            state, guard_state = placement.agreed((state, guard_state), self._mesh)
            fixed = Fixed(stage.model, guard_state, data)
            sizes = stage.clients.sizes[: len(stage.ids)]
            checks.check_batches(state.stats, sizes, recipe.batch_size)
            if recipe.noise_multiplier:
                if not sizes.all():
                    raise InputError(
                        f"Client '{stage.ids[sizes.argmin()]}' has no example to train on. Private "
                        "training counts on drawing from every client, so leave it out."
                    )
                fixed = fixed._replace(secret=privacy.new_secret())
            for after, info, finite in stepping.dispatch(
                recipe, stage._stacked(state), stage._feed(), fixed, stop, self._rounds_per_dispatch
            ):
                selectors = selector_states.keep(after.selectors, stage.clients)
                after = after._replace(selectors=selectors).descending_from(lineage)
                step, state = Step(stage, state, after, info), after
                # One bad client alone in its cohort is no divergence; several in a row are.
                failing = set() if info.slots.weights.any() else failing | set(step.left_out)
                if not finite or len(failing) >= min(2, len(stage.ids)):
                    raise _diverged(int(state.round), sorted(failing) if finite else [])
                yield step

    def from_scratch(
        self,
        seed: int,
        until: int,
        on_step: Callable[[Step], object],
        keep_updates: bool = False,
        initial: ServerState | None = None,
    ) -> ServerState:
        """The state after so many rounds from `initial`, by default that of `init`."""
        first = next((stage for stage, _ in self.stages(0, until) if stage), self)
        state = first.init(seed) if initial is None else initial
        for step in self.rounds(state, until, keep_updates):
            on_step(step)
            state = step.after
        return self.fitted(state)._replace(round=np.int32(until))

    def stages(self, start: int, until: int) -> Iterator[tuple["Federation | None", int]]:
        """Who trains up to which round, as clients join and guards expire."""
        cuts = {*self.changes(), *(self.guards.expiries() if self.guards else ())}
        for stop in sorted({until, *(cut for cut in cuts if start < cut < until)}):
            yield self.at(start), stop
            start = stop

    def changes(self) -> Collection[int]:
        """The rounds from which other clients or examples train."""
        return self._joins

    def at(self, round: int) -> "Federation | None":
        """The federation as it was in this round, or `None` if nobody had joined."""
        if (arrivals := self._arrivals()) is not None and arrivals.max() > round:
            return self.where(arrivals <= round) if arrivals.min() <= round else None
        late = [name for name, joined in self.joined.items() if joined > round]
        return None if len(late) == len(self.ids) else self.without(late)

    def refitted(self) -> "Federation":
        """The federation with all that was fitted to data fitted again, to these clients alone."""
        return self

    def refit(self, state: ServerState) -> Refit | None:
        """How to carry a model over to `refitted()`, or `None` if its layers do not allow that."""
        return Refit(self)

    def fitted(self, state: ServerState) -> ServerState:
        """The state of an earlier stage, as this one takes it."""
        return state

    def without(self, ids: Iterable[Any]) -> "Federation":
        """The federation that never had these clients."""
        gone = {str(name) for name in ([ids] if isinstance(ids, str | int) else ids)}
        require_among(sorted(gone), self.ids, "this federation")
        return self.where(~self.rows_of(gone)) if gone else self

    def rows_of(self, ids: Collection[str]) -> np.ndarray:
        """`[examples]`, true for those that these clients own."""
        return np.repeat([name in ids for name in self.ids], self.clients.sizes[: len(self.ids)])

    def where(self, chosen: np.ndarray) -> "Federation":
        """The federation of the examples that an `[examples]` mask chooses."""
        if not chosen.any():
            raise InputError("That would leave no client and no model. Keep at least one.")
        owners = np.repeat(np.arange(len(self.clients.sizes)), self.clients.sizes)[chosen]
        members, sizes = np.unique(owners, return_counts=True)
        ids, selector = [self.ids[at] for at in members], self.selector
        clients = lay_out(ids, sizes, *self.clients.read(np.flatnonzero(chosen)))
        joined: dict[str, Any] = {name: self.joined[name] for name in ids if name in self.joined}
        if (arrivals := self._arrivals()) is not None:
            arrivals = arrivals[chosen]
            joined = dict(zip(ids, np.split(arrivals, np.cumsum(sizes)[:-1]), strict=True))
        part = Federation(
            self.model,
            LazyClients(ids, lambda: (clients, selector), lambda: arrivals),
            joined=joined,
            stream=self._stream,
            rounds_per_dispatch=self._rounds_per_dispatch,
            **self.recipe._asdict(),
        )
        return part.guarded(self.guards).continuing(self._lineage)

    def continuing(self, lineage: Lineage) -> Self:
        """The federation that trains on after a removal, and counts the privacy spent before."""
        other = copy.copy(self)
        other._lineage = lineage
        return other

    def require_retained(self, lineage: Lineage | None) -> None:
        """Refuses to train a model on examples that were removed from it."""
        removed = lineage.removed if lineage else {}
        back = []
        for at, name in enumerate(self.ids if removed else ()):
            if name in removed:
                round, kept = removed[name]
                if kept is None or self.sizes_at(max(round - 1, 0))[at] > kept:
                    back.append(name)
        if back:
            raise InputError(
                f"This federation has examples of client {name_some(back)} that were removed from "
                "the model, and would bring them back. Use the last removal's `federation`."
            )

    def guarded(self, guards: GuardSchedule | None) -> Self:
        """The federation under these guards, in place of its own."""
        other = copy.copy(self)
        other.guards = guards
        return other

    def cohorts(self, seed: Any, rounds: Iterable[int]) -> Iterator[np.ndarray]:
        """For each of these rounds, the indices of the clients that it samples."""
        joined = [self.joined.get(name, 0) for name in self.ids]
        joined_at = trees.grow(np.array(joined), self.clients.sizes.shape)
        for round in rounds:
            layout = Clients(None, None, None, self.sizes_at(round) * (joined_at <= round), None)
            cohort = stepping.choose_cohort(
                layout._replace(hashes=self.clients.hashes),
                np.uint32(seed),
                np.int32(round),
                self.recipe.clients_per_round,
            )
            yield np.asarray(cohort)[np.asarray(cohort) != NOBODY]

    def train_cohort(
        self,
        state: ServerState,
        cohort: np.ndarray,
        *,
        keep: np.ndarray | None = None,
        work: float | None = None,
        loss_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
        updates: bool = True,
        starts: Sequence[PyTree] | None = None,
    ) -> RoundRecord:
        """The clients' half of a round. One whose update is not finite is missing from the record.

        Only these clients' examples are read.

        Args:
            state: The model to start from. Its `seed` and `round` key the batches.
            cohort: The indices of the clients that train, in the order of the record.
            keep: `[rows]`, the examples that they may train on.
            work: The share of their usual steps.
            loss_fn: In place of the model's. Pass the same object each time, or it recompiles.
            updates: Whether the record holds each client's update beside the totals.
            starts: Each client's own parameters to start from. A client may then appear twice.
        """
        return between_rounds.train_cohort(
            self._sized(),
            self.model if loss_fn is None else self.model._replace(loss_fn=loss_fn),
            self._feed(),
            state,
            cohort,
            sizes=self.sizes_at(int(state.round)),
            keep=keep,
            work=work,
            updates=updates,
            starts=starts,
        )

    def server_step(
        self, params: PyTree, opt_state: optax.OptState, aggregate: PyTree
    ) -> tuple[PyTree, optax.OptState]:
        """What the server's optimizer makes of an aggregate, without any guard."""
        return _server_step(self.recipe.server_optimizer, params, opt_state, aggregate)

    def scores(self, state: ServerState) -> np.ndarray:
        """`[examples]`, the probability that each is trained on in its client's next round."""
        data = self.selector and self.selector.data
        return between_rounds.scores(
            self._selecting(), self.model, self._feed(), self._stacked(state), data, len(self.ids)
        )

    def _sized(self) -> Recipe:
        """On an accelerator, the recipe with as many clients side by side as fit in half of it."""
        recipe, mesh = self.recipe, self._mesh
        if recipe.chunk_size or placement.is_cpu(mesh):
            return recipe
        each = memory.bytes_per_client(self.model, self.clients, recipe.batch_size)
        share = -(-min(recipe.clients_per_round or math.inf, len(self.clients.sizes)) // mesh.size)
        fitting = placement.memory_of(mesh.local_devices[0]) // 2 // each
        return recipe._replace(chunk_size=int(max(1, min(share, fitting))))

    def _selecting(self) -> Recipe:
        """The recipe with the selector, whose data is an argument of the compiled program."""
        return self._sized()._replace(selector=self.selector and self.selector._replace(data=None))

    def _stacked(self, state: ServerState) -> ServerState:
        """The state with its selectors stacked like these clients."""
        if self.selector is None:
            return state
        layout = self.clients._replace(inputs=self.clients.read(np.zeros(1, int))[0])
        fresh = _init(self._selecting(), self.model, np.uint32(state.seed), layout).selectors
        return state._replace(selectors=selector_states.stack(state.selectors, fresh, layout))


def _as_arrays(inputs: PyTree, labels: Any) -> tuple[PyTree, np.ndarray]:
    """Lists and data frames too."""
    return jax.tree.map(np.asarray, (inputs, labels), is_leaf=lambda x: isinstance(x, list))


def _arrivals(
    ids: Sequence[str], sizes: np.ndarray, joined: Mapping[str, np.ndarray]
) -> np.ndarray | None:
    """`[examples]`, the round from which each trains, if any client gains some."""
    if not any(own.ndim for own in joined.values()):
        return None
    parts = []
    for name, size in zip(ids, sizes, strict=False):
        own = joined.get(name, np.zeros((), int))
        if own.ndim and (own.shape != (size,) or (np.diff(own) < 0).any()):
            raise InputError(
                f"joined['{name}'] must be one round, or a round for each of its {size} examples, "
                "with the later ones last."
            )
        parts.append(np.broadcast_to(own, size))
    return np.concatenate(parts)


def _diverged(round: int, failing: Sequence[str]) -> InputError:
    cause = f"no update was finite, from {name_some(failing)}"
    return InputError(
        f"Training diverged in round {round}: "
        f"{cause if failing else 'the model is no longer finite'}. That model was not kept. "
        "Start again with a lower learning rate, or scale the data."
    )


# Cached, so that an equal chain is the same object and the round is not compiled again.
_chain = functools.lru_cache(maxsize=64)(optax.chain)
_server_step = jax.jit(server_step, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _init(recipe: Recipe, model: Model, *args: Any) -> ServerState:
    return recipe.algorithm(model).init(*args)
