"""`Request`: all that a removal method is given, with the old history and the new history."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn._internal.progress import Progress, silent
from fedjax_unlearn.federated import Clients, History, ServerState, records
from fedjax_unlearn.federated.federation import Step
from fedjax_unlearn.federated.history import Draft
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.shares import Shares
from fedjax_unlearn.federated.state import Lineage
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.forget_set import ForgetSet, Participants
from fedjax_unlearn.unlearning.replay import Replay, Residual
from fedjax_unlearn.unlearning.training import Training

REBUILDING = ("rebuilt", "retrained")
"""The values of `Method.leaves` under which a method writes every round of the new history."""
CLEANED_FOR_METHOD = ("corrected", "unchanged")
"""The values under which `forget`, not the method, takes the leavers out of the stored rounds."""


class Request:
    """What a method may use to remove some clients, or some of their examples.

    `forget` makes a new request for each method that it tries, so a try that is rejected leaves no
    trace. A state, a history and a federation that are not of one training raise `InputError`.

    Args:
        forget_set: What goes and what stays.
        state: The trained state.
        history: The history before the request, which never changes.
        options: The noise and the guard. By default there is no noise, and the method's guard.
        leaves: The `Method.leaves` of the method that serves the request, if one has been chosen.
        rewrite: Whether to write the new history. A comparison of methods has no use for it.
        progress: Told how far the replay or the retraining has come.
        on_step: Told of each round of a retraining.

    Attributes:
        model: The model that was trained.
        retained: The clients that stay. What they train counts towards the cost.
        leavers: The examples that go, by client, or `None` if they are already erased.
        number: Counts the model's requests, from 1.
        key: A random key, derived from the run's seed and `number`.
        training: The learning rates of the federation's optimizers.
        replay: Takes the leavers out of a stored round.
        lineage: The model's past before the request.
        first_changed: The first round in which the new history differs from the old history.
        first_unread: The first round that `residuals` has not yet yielded.
        rounds_read: The stored rounds that the method has read.

    Examples:
        >>> from fedjax_unlearn.unlearning import Method, samples
        >>> def count(state, request):
        ...     rounds = sum(residual.effect is not None for residual in request.residuals)
        ...     return state, {"rounds": rounds, "retained": len(request.retained.indices)}
        >>> samples.forget_c1(Method(count, history="joined")).info
        {'rounds': 10, 'retained': 7, 'correction_norm': 0.0}
    """

    def __init__(
        self,
        forget_set: ForgetSet,
        state: ServerState,
        history: History,
        options: RemovalConfig | None = None,
        *,
        leaves: str | None = None,
        rewrite: bool = True,
        progress: Progress = silent,
        on_step: Callable[[Step], None] = lambda step: None,
    ) -> None:
        self.lineage = history.lineage or state.lineage or Lineage(trained=None)
        history.require_state(state)
        _require_trained_by(forget_set, self.lineage)
        self.forget_set = forget_set
        self.state = jax.device_put(state)
        self._seed = int(state.seed)
        self.history = history
        self.options = options or RemovalConfig()
        self.rewrite = rewrite
        self._leaves = leaves
        self._progress = progress
        self._on_step = on_step

        retained = forget_set.retained
        if leaves == "retrained":
            retained = retained.replace(backend=retained.backend.refitted(), guards=None)
        self.model = retained.model
        self.retained = Participants(retained)
        examples = forget_set.examples
        self.leavers = Participants(examples, examples.backend.holds_examples) if examples else None
        self.number = len(history.requests) + 1
        self.key = sampling.request_key("method", state.seed, self.number)
        self.training = Training(forget_set.retained, self.state, history.initial)
        self.replay = Replay(forget_set, self.state, history)
        self.first_changed = 0 if leaves in REBUILDING else history.stop
        self.first_unread = 0
        self.rounds_read: set[int] = set()

    @functools.cached_property
    def fills_slots(self) -> bool:
        """Whether another client takes a leaver's slot in every cohort that had one."""
        size, first = self.training.clients_per_round, self.forget_set.joined
        if size is None or self.forget_set.sources is not None:
            return False
        retained = self.forget_set.retained
        return (
            int(np.count_nonzero(retained.timeline.present(first, retained.clients.sizes))) >= size
        )

    def cohorts(self, stored: RoundRecord) -> tuple[np.ndarray, np.ndarray]:
        """The indices of a round's retained clients, and of those that take the leavers' slots.

        Args:
            stored: The stored round.
        """
        federation = self.retained.federation
        cohort = records.find(stored, federation.clients)
        cohort = cohort[cohort >= 0]
        free = len(stored.cohort) - len(cohort)
        if not free or self.training.clients_per_round is None:
            return cohort, cohort[:0]
        (sampled,) = federation.cohorts(self._seed, [stored.round])
        return cohort, sampled[~np.isin(sampled, cohort)][-free:]

    def leaving_examples(self) -> Clients:
        """The leavers' examples, for a method that `needs_leavers`."""
        assert self.leavers is not None
        return self.leavers.clients

    def records_fn(self, start: int = 0) -> Iterator[RoundRecord]:
        """Streams the stored rounds as they are, with the leavers in them.

        Args:
            start: The first round to read.
        """
        for record in self.history.read(range(start, self.history.stop)):
            self._progress("Replaying", record.round + 1, self.history.stop)
            self.rounds_read.add(record.round)
            yield record

    def residuals_from(self, start: int) -> Iterator[Residual]:
        """Like `residuals`, but it can be read again, and puts nothing in the new history.

        Args:
            start: The first round to read.
        """
        gains = self.training.gains(self.history.stop, self.history.optimizer_resets)
        for record in self.records_fn(start):
            yield self.replay.residual(record, float(gains[record.round]))

    @functools.cached_property
    def residuals(self) -> Iterator[Residual]:
        """What the leavers did to each stored round, oldest first. It can be read once."""
        for residual in self.residuals_from(0):
            self.first_unread = residual.record.round + 1
            # The new history needs this round without the leavers, and need not replay it again.
            if residual.effect is not None and self._leaves in CLEANED_FOR_METHOD:
                self.log_fn(residual.record)
            yield residual

    @functools.cached_property
    def draft(self) -> Draft:
        """The new history. It has the old rounds, unless the method rebuilds them all."""
        return (self.history.cleared() if self._leaves in REBUILDING else self.history).draft()

    @functools.cached_property
    def shares(self) -> Shares | None:
        """The shares for the new history, which lack the leavers'. A method may correct them."""
        if self.history.shares is None or not self.rewrite:
            return None
        staying = {*self.forget_set.retained.ids} & {*self.forget_set.ids}
        trimmed = {hashing.hash_of(name) for name in staying}
        return self.history.shares.without({*self.replay.hashes} - trimmed, trimmed)

    def log_fn(self, record: RoundRecord) -> None:
        """Puts a round in the new history, for a method that rewrites or rebuilds the history.

        Args:
            record: The round without the leavers. Rounds must come in order.
        """
        self.first_changed = min(self.first_changed, record.round)
        if self.rewrite and self.history.kind != "none":
            # Only an exact round may serve a later retraining as a checkpoint.
            is_exact = self._leaves == "retrained"
            self.draft.put(record if is_exact else record._replace(opt_state=None))

    def on_step(self, step: Step) -> None:
        """Reports one round of a retraining, and adds it to the cost.

        Args:
            step: The round, from `Federation.rounds`.
        """
        self.retained.count(step.sizes)
        self._progress("Retraining", int(step.after.round), self.history.stop)
        self._on_step(step)


def _require_trained_by(forget_set: ForgetSet, lineage: Lineage) -> None:
    """Refuses clients that were removed from the model, and clients that never trained it."""
    for part in filter(None, (forget_set.retained, forget_set.trained)):
        lineage.require_retained(part.timeline, part.clients.sizes)
        if lineage.trained is not None:
            early = (name for name, at in part.timeline.joined.items() if at < lineage.round)
            strangers = [name for name in early if name not in lineage.trained]
            if strangers:
                raise InputError(
                    f"Client {name_some(strangers)} has not trained this model. Pass the "
                    "federation that did, or give newcomers their first round in `joined`."
                )
