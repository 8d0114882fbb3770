"""`Federation`: a model, its clients and how they train, with the only loop over rounds."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.accounting import UNBOUNDED, Spending
from fedjax_unlearn._internal.errors import InputError, name_some, require_among
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import aggregation, compiled, records, schedule
from fedjax_unlearn.federated.backend import Backend, GuardSchedule
from fedjax_unlearn.federated.clients import Clients, pack_clients
from fedjax_unlearn.federated.history import Draft, History
from fedjax_unlearn.federated.model import Model, check_labels
from fedjax_unlearn.federated.pending import Pending
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import FED_AVG, Recipe, RoundInfo, default_weighting
from fedjax_unlearn.federated.selector import Selector
from fedjax_unlearn.federated.shares import shares_in
from fedjax_unlearn.federated.state import Lineage, ServerState, checksum
from fedjax_unlearn.federated.timeline import Timeline

# How often a history keeps the server optimizer's state, if that is at most so many models large.
_ROUNDS_PER_CHECKPOINT, _MOST_STATE = 32, 4
UNGUARDED = optax.identity()


class Step(NamedTuple):
    """One trained round, on the host.

    Attributes:
        federation: The clients that had joined by that round.
        before: The state that the round started from.
        after: The state that the round ended in.
        info: What the round reported.
    """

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
        """`[clients]`, the number of examples of each client that trained."""
        return self.federation.clients.sizes[self.info.cohort[self.info.cohort != schedule.NOBODY]]


class Federation:
    """A model, its clients by id, and how they train. It is immutable, and writes no file.

    Randomness is keyed by the seed, the round and a client's id, so taking a client away changes
    nobody else's batches, and only its own slot in a cohort.

    Args:
        model: What to train.
        examples: `{id: (inputs, labels)}`, with `[n, ...]` arrays. Ids count as text. For clients
            that train elsewhere, a `Backend` such as `Remote`.
        joined: `{id: round}`, for clients that train only from that round on. For one that gains
            examples, give `[n]` rounds, one for each, and put its later examples last.
        selector: As for `fed_avg`.
        stream: Whether to send the devices one cohort at a time. By default, if the data is large.
        rounds_per_dispatch: Rounds in one compiled call. Chosen for you by default.
        **keywords: The other keywords of `fed_avg`, such as `server_optimizer` and `aggregator`.
            Unless the clients train elsewhere, `client_optimizer` and `batch_size` are needed.

    Attributes:
        model: What is trained.
        timeline: Who is in training in each round.
        backend: What trains a cohort.
        recipe: The keywords, with the aggregator and the server optimizer.
        guards: What acts on the server's update after a removal, or `None`.
        lineage: For the federation of a removal, the model's past up to that removal.

    Examples:
        >>> line = Model(lambda key: np.zeros(1), lambda w, x: x @ w, lambda x, y: (x - y) ** 2)
        >>> examples = {"a": (np.ones((4, 1)), np.full(4, 2.0))}
        >>> federation = Federation(line, examples, client_optimizer=optax.sgd(0.25), batch_size=4)
        >>> state, history = federation.train(federation.init(seed=0), rounds=2)
        >>> state.params.tolist(), history.stop
        ([1.5], 2)
    """

    def __init__(
        self,
        model: Model,
        examples: Mapping[Any, tuple[PyTree, Any]] | Backend,
        *,
        joined: Mapping[Any, Any] | Timeline | None = None,
        selector: Selector | None = None,
        stream: bool | None = None,
        rounds_per_dispatch: int | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(
                f"The model is a {type(model).__name__}, not a federated.Model. "
                "models.as_model makes one of a Flax module."
            )
        if isinstance(examples, Backend) and selector is not None:
            raise InputError("A selector goes with {id: (inputs, labels)}, not with a Backend.")
        if isinstance(examples, Backend) and not examples.holds_examples:
            # Such clients bring their own local training, so these two are never used.
            keywords = {"client_optimizer": UNGUARDED, "batch_size": 1} | keywords
        if keywords.get("aggregator") is aggregation.MEAN:
            del keywords["aggregator"]
        keywords["server_optimizer"] = keywords.get("server_optimizer") or FED_AVG
        if keywords.get("weighting") is None:
            keywords["weighting"] = default_weighting(keywords.get("noise_multiplier", 0))
        self.model = model
        self.recipe = Recipe(**keywords)
        algorithm = self.recipe._replace(selector=selector).algorithm(model)  # Checks the keywords.
        if not isinstance(examples, Backend):
            clients = pack_clients({name: _as_arrays(*own) for name, own in examples.items()})
            like = jax.eval_shape(algorithm.init, np.uint32(0))
            check_labels(model, like.params, like.stats, clients)
            ids = sorted(map(str, examples))
            examples = compiled.Compiled(ids, clients, selector, stream, rounds_per_dispatch)
        self.backend: Any = examples
        if not isinstance(joined, Timeline):
            sizes = dict(zip(self.ids, self.clients.sizes, strict=False))
            joined = Timeline.of(sizes, joined or {})
        if tuple(joined.joined) != self.ids:
            raise InputError(
                f"A Timeline must list every client, in the order {name_some(self.ids)}."
            )
        self.timeline = joined
        self.guards: GuardSchedule | None = None
        self.lineage = Lineage()

    @property
    def ids(self) -> tuple[str, ...]:
        """The clients' ids in text order, which is the order of `clients`."""
        return self.backend.ids

    @property
    def clients(self) -> Clients:
        """The packed clients. Use `Clients.read`, since the examples may still be on disk."""
        return self.backend.clients

    def init(self, seed: int) -> ServerState:
        """The state before round 0.

        Args:
            seed: Keys the initial parameters, the cohorts and the batches.
        """
        # Nothing else bears on the initial state, so nothing else compiles this again.
        recipe = Recipe(*self.recipe[:2], batch_size=1, table_lr=self.recipe.table_lr)
        return compiled.init(recipe, self.model, np.uint32(seed))

    def train(
        self, state: ServerState, rounds: int, history: History | None = None
    ) -> tuple[ServerState, History]:
        """Trains more rounds. A run that diverges raises `InputError`.

        Args:
            state: The state to go on from.
            rounds: How many rounds to add.
            history: The history that came with the state. By default, a new history starts at the
                state's round.

        Returns:
            The state after those rounds, and the history with them.
        """
        if rounds < 0:
            raise InputError(f"rounds is {rounds}; it must be 0 or more.")
        first = int(state.round)
        until = first + rounds
        if history is None:
            history = History("full" if self.recipe.keep_updates else "replay", first, first)
        history.require_state(state)
        unknown = Lineage(trained=None if first else {})
        lineage = history.lineage or state.lineage or unknown
        lineage.require_retained(self.timeline, self.clients.sizes)
        if first == 0:
            history = dataclasses.replace(history, initial=state)
            require_enough_clients(self)
        draft = history.draft()
        left_out: set[str] = set()
        for step in self.rounds(state, until, into=draft):
            state = step.after
            left_out.update(step.left_out)
        if left_out:
            text = f"Client {name_some(sorted(left_out))} sent updates that were not finite."
            warnings.warn(f"{text} Those were left out.", stacklevel=2)
        trained = lineage.trained
        if trained is not None:
            trained = {c: at for c, at in self.timeline.joined.items() if at < until} | {**trained}
        lineage = lineage.replace(
            checksum=checksum(state.params),
            round=until,
            trained=trained,
            spending=lineage.spending.plus(spending(self, lineage.round, until)),
        )
        history = dataclasses.replace(draft.done(until), lineage=lineage)
        return jax.device_put(state).descending_from(lineage), history

    def rounds(
        self, state: ServerState, until: int, keep_updates: bool = False, into: Draft | None = None
    ) -> Iterator[Step]:
        """Yields each round as it is trained, for logging of your own.

        Args:
            state: The state to go on from.
            until: The number of rounds that the last state has had.
            keep_updates: Whether each step's `info.slots` holds every client's update.
            into: A draft of a history, which gets the record of each round.
        """
        kind = into.kind if into else "none"
        lineage = state.lineage
        failing: set[str] = set()
        if lineage:
            lineage.require_retained(self.timeline, self.clients.sizes)
        changes = self.timeline.changes()
        segments = segments_of_shares(self, state, into) if into else 0
        for stage, stop in _stages(self, int(state.round), until):
            if stage is None:
                state = state._replace(round=np.int32(stop))
                continue
            state = jax.device_get(with_all_rows(stage, state))
            guard = self.guards and self.guards.during(int(state.round))
            server = _chain(self.recipe.server_optimizer, guard.tx if guard else UNGUARDED)
            recipe = self.recipe._replace(
                server_optimizer=server, keep_updates=keep_updates or kind == "full" or segments > 0
            )
            guard_state = guard.state if guard else optax.EmptyState()
            reports = stage.backend.rounds(stage.model, recipe, state, guard_state, stop)
            for after, info, finite in reports:
                step = Step(stage, state, after.descending_from(lineage), info)
                state = step.after
                # One bad client alone in its cohort is no divergence; several in a row are.
                failing = set() if info.slots.weights.any() else failing | set(step.left_out)
                if not finite or len(failing) >= min(2, len(stage.ids)):
                    raise _diverged(int(state.round), sorted(failing) if finite else [])
                if into and kind != "none":
                    record = _record(step, changes)
                    if into.shares is not None:
                        into.shares = into.shares.extended(
                            record.round, shares_in(record), segments
                        )
                    into.put(record if kind == "full" else record._replace(updates=None))
                yield step

    def train_cohort(
        self,
        state: ServerState,
        cohort: np.ndarray,
        *,
        starts: Sequence[PyTree] | None = None,
        **options: Any,
    ) -> RoundRecord:
        """Runs the clients' half of a round, and reads only those clients' examples.

        A client whose update is not finite is missing from the record.

        Args:
            state: The model to start from. Its `seed` and `round` key the batches.
            cohort: The indices of the clients that train, in the order of the record.
            starts: Each client's own parameters to start from. A client may then appear twice.
            **options: `keep`, `work`, `loss_fn` and `updates`, as for `start_cohort`.
        """
        stacked = starts and jax.tree.map(lambda *own: np.stack(own), *starts)
        pending = self.start_cohort(jax.device_get(state), cohort, starts=stacked, **options)
        return pending.record_fn(pending.parts)

    def start_cohort(
        self,
        state: ServerState,
        cohort: np.ndarray,
        *,
        keep: np.ndarray | None = None,
        work: float | None = None,
        loss_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
        updates: bool = True,
        starts: PyTree = None,
        aggregated: bool = False,
    ) -> Pending:
        """`train_cohort`, without waiting for the devices.

        Args:
            state: The model to start from. Its `seed` and `round` key the batches.
            cohort: The indices of the clients that train, in the order of the record.
            keep: `[rows]`, the examples that the clients may train on.
            work: The share of their usual steps that the clients take.
            loss_fn: Replaces the model's loss. Each new function object compiles the round again.
            updates: Whether the record holds each client's update beside the totals.
            starts: `[len(cohort), ...]`, each client's own parameters to start from.
            aggregated: Whether the totals are those of the federation's aggregator, and not sums.
        """
        is_ordinary = all(option is None for option in (keep, work, loss_fn, starts))
        if not (is_ordinary or self.backend.holds_examples):
            raise InputError("A client that trains elsewhere runs only ordinary rounds.")
        rule = self.recipe.aggregator if aggregated else None
        sizes = self.timeline.sizes_at(int(state.round), self.clients.sizes)
        parts = self.backend.train_cohort(
            self.model if loss_fn is None else self.model._replace(loss_fn=loss_fn),
            self.recipe,
            state,
            cohort,
            sizes=sizes,
            keep=keep,
            work=work,
            updates=updates or rule is not None,
            starts=starts,
        )
        return Pending.of(parts, state, self.clients._replace(sizes=sizes), keep, rule)

    def cohorts(self, seed: Any, rounds: Iterable[int]) -> Iterator[np.ndarray]:
        """Yields the indices of the clients that each round samples.

        Args:
            seed: The run's seed.
            rounds: The rounds' numbers.
        """
        for round in rounds:
            present = self.clients._replace(sizes=self.timeline.present(round, self.clients.sizes))
            yield schedule.cohort_of(present, seed, round, self.recipe.clients_per_round)

    def epsilon(self, rounds: int, delta: float) -> float:
        """Each client's ε, which is infinite without noise.

        A removal's federation includes the privacy spent before the removal, and by the removal.

        Args:
            rounds: The number of rounds that the model has had.
            delta: The δ at which ε is given.
        """
        past = self.lineage
        return past.spending.plus(spending(self, past.round, rounds)).epsilon(delta)

    def without(self, ids: Iterable[Any]) -> "Federation":
        """The federation that never had some clients.

        Args:
            ids: The clients to leave out.
        """
        gone = {str(name) for name in ([ids] if isinstance(ids, str | int) else ids)}
        require_among(sorted(gone), self.ids, "this federation")
        return self.where(~self.backend.rows_of(gone)) if gone else self

    def where(self, chosen: np.ndarray) -> "Federation":
        """The federation that has only some of the examples.

        Args:
            chosen: `[examples]`, true for the examples to keep.
        """
        if not chosen.any():
            raise InputError("That would leave no client and no model. Keep at least one.")
        timeline = self.timeline.where(chosen, self.clients.sizes)
        return self.replace(backend=self.backend.where(chosen), timeline=timeline)

    def replace(self, **attributes: Any) -> "Federation":
        """A copy with some attributes changed. A backend that was fitted to data brings its model.

        Args:
            **attributes: The new values, by name.
        """
        other = copy.copy(self)
        vars(other).update(attributes)
        other.model = other.backend.model or other.model
        return other


def require_enough_clients(federation: Federation) -> None:
    """Refuses to start with cohorts that are too small for the aggregator's assumed attackers.

    Cohorts that shrink through removals go on, since no request may be refused for that.

    Args:
        federation: The clients, and how they train.
    """
    recipe, count = federation.recipe, len(federation.ids)
    size = min(count, recipe.clients_per_round or count)
    fewest = aggregation.as_aggregator(recipe.aggregator).fewest
    if size < fewest and not federation.lineage.removed:
        raise InputError(
            f"This `aggregator` needs {fewest} clients in a round, and there would be {size}. "
            "Lower `assumed_attackers`, or use more clients.",
            ["aggregator", "assumed_attackers"],
        )


def first_state(federation: Federation, seed: int) -> ServerState:
    """The state before round 0, with embedding rows only for the first clients to train.

    Args:
        federation: The clients, and how they train.
        seed: The run's seed.
    """
    stages = _stages(federation, 0, max(federation.timeline.changes()) + 1)
    return next((stage for stage, _ in stages if stage), federation).init(seed)


def train_until(
    federation: Federation,
    state: ServerState,
    until: int,
    on_step: Callable[[Step], object],
    into: Draft | None = None,
    keep_updates: bool = False,
) -> ServerState:
    """Trains up to a round, and adds embedding rows for the clients that join from then on.

    Args:
        federation: The clients, and how they train.
        state: The state to start from.
        until: The number of rounds that the result has had.
        on_step: Told of each round.
        into: A draft of a history, which gets the record of each round.
        keep_updates: Whether each step holds every client's update.
    """
    for step in federation.rounds(state, until, keep_updates, into):
        on_step(step)
        state = step.after
    return with_all_rows(federation, state)._replace(round=np.int32(until))


def with_all_rows(federation: Federation, state: ServerState) -> ServerState:
    """Adds initial embedding rows for the clients and items that joined after `state` was made.

    Args:
        federation: The clients, and how they train.
        state: A state of that federation, from an earlier round.
    """
    if not (federation.backend.model and federation.model.tables):
        return state
    grown = trees.fill(federation.init(state.seed), trees.flatten(jax.device_get(state)))
    return grown._replace(selectors=state.selectors)


def spending(federation: Federation, start: int, until: int) -> Spending:
    """The privacy that some rounds of training spend.

    Args:
        federation: The clients, and how they train.
        start: The first round.
        until: The round after the last.
    """
    recipe = federation.recipe
    if not recipe.noise_multiplier:
        return UNBOUNDED
    counts = tuple(federation.timeline.counts(start, until))
    return Spending(counts, recipe.clients_per_round, recipe.noise_multiplier)


def segments_of_shares(federation: Federation, state: ServerState, draft: Draft) -> int:
    """How many segments of shares a draft keeps while a federation trains.

    Args:
        federation: The clients, and how they train.
        state: A state of that federation.
        draft: The history that is being written.
    """
    obstacles = {
        "private training": federation.recipe.noise_multiplier,
        "SCAFFOLD": federation.recipe.scaffold,
        "embedding tables": federation.model.tables,
    }
    obstacle = next((text for text, applies in obstacles.items() if applies), None)
    return draft.num_segments(len(federation.ids), optax.tree.size(state.params), obstacle)


def _stages(
    federation: Federation, start: int, until: int
) -> Iterator[tuple[Federation | None, int]]:
    """Cuts the rounds where clients join or guards expire. Yields each part's clients and end."""
    timeline = federation.timeline
    guards = federation.guards
    cuts = {*timeline.changes(), *(guards.expiries() if guards else ()), until}
    for stop in sorted(cut for cut in cuts if start < cut <= until):
        backend = federation.backend.during(timeline, start)
        if backend is None:
            yield None, stop
        else:
            joined = Timeline(dict.fromkeys(backend.ids, start))
            yield federation.replace(backend=backend, timeline=joined), stop
        start = stop


def _record(step: Step, changes: Collection[int]) -> RoundRecord:
    """A step's record. Some hold the server optimizer's state, so a retraining can start there."""
    before = step.before
    record = records.record_round(before, step.info, step.federation.clients)
    if record.round % _ROUNDS_PER_CHECKPOINT and record.round not in changes:
        return record
    is_small = 0 < optax.tree.size(before.opt_state) <= _MOST_STATE * optax.tree.size(before.params)
    return record._replace(opt_state=trees.flatten(before.opt_state)) if is_small else record


def _as_arrays(inputs: PyTree, labels: Any) -> tuple[PyTree, np.ndarray]:
    """Converts lists and data frames to arrays."""
    return jax.tree.map(np.asarray, (inputs, labels), is_leaf=lambda x: isinstance(x, list))


def _diverged(round: int, failing: Sequence[str]) -> InputError:
    cause = f"no update was finite, from {name_some(failing)}"
    return InputError(
        f"Training diverged in round {round}: "
        f"{cause if failing else 'the model is no longer finite'}. That model was not kept. "
        "Start again with a lower learning rate, or scale the data.",
        about=("client_lr", "server_lr"),
    )


# Cached, so that an equal chain is the same object and the round is not compiled again.
_chain = functools.lru_cache(maxsize=64)(optax.chain)
