"""`forget`: one request, from the choice of a method to the history and the guard after it."""

import dataclasses
import functools
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_unlearn._internal import hosts, trees
from fedjax_unlearn._internal.accounting import UNBOUNDED
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.options import RemovalConfig, take_options
from fedjax_unlearn._internal.progress import Progress, silent
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Federation, History, ServerState, selector, statistics
from fedjax_unlearn.federated.federation import Step, spending
from fedjax_unlearn.federated.history import PastRequest, size_of
from fedjax_unlearn.federated.lineage import Lineage, Removed, checksum
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning import methods, optimizers, sampling, transforms
from fedjax_unlearn.unlearning.forget_set import ForgetSet, Leavers, Participants, cost_of, split
from fedjax_unlearn.unlearning.guards import GUARDS, Guards
from fedjax_unlearn.unlearning.methods import controls
from fedjax_unlearn.unlearning.protocol import KEYWORDS, LEAVES, Method, Policy, Request, obstacle
from fedjax_unlearn.unlearning.residuals import Replay, Residual

_ROWS_FOR_STATS = 2**16
# After these kinds of method, it is for `forget` to take the leavers out of the stored rounds.
_LEFT_TO_US = ("corrected", "unchanged")


class Removal(NamedTuple):
    """What a request leaves.

    Attributes:
        state: The state without the leavers.
        federation: The federation without them, under the guards so far.
        history: The history without them, from which the next request starts.
        method: The method that ran.
        why: How `auto` chose it, or `None` if it was named.
        estimated_error: Its own guess at its distance from retraining, over that of doing nothing:
            0 if it is exact, and `None` if it has none.
        info: The method's figures, with the `correction_norm` of its move.
        cost: `seconds`, `example_gradients`, `bytes_sent` and `bytes_stored`, of all that was
            tried.
        guard: The `kind` of guard that it adds, with that guard's figures.
        noise: The noise that was added, or `None`.
    """

    state: ServerState
    federation: Federation
    history: History
    method: Method
    why: str | None
    estimated_error: float | None
    info: dict[str, Any]
    cost: dict[str, float]
    guard: dict[str, Any]
    noise: dict[str, Any] | None

    @property
    def reads_data(self) -> bool:
        """Whether it put something into the model that is from data, outside ordinary rounds."""
        return not (self.method.exact or self.method.is_control) or self.guard["kind"] != "none"


def forget(
    federation: Federation,
    state: ServerState,
    history: History,
    leavers: Leavers,
    method: Method | Policy | str = "auto",
    **options: Any,
) -> Removal:
    """Removes clients, or some of their examples, from a trained model. No argument is changed.

    Args:
        federation: The federation that trained it, or that of the last removal.
        state: The trained state.
        history: Its history.
        leavers: Ids; or `{id: examples}`, with the positions or the `[n]` mask of those that go.
        method: A `Method`, or a built-in one's name.
        **options: The guard: `guard`, `guard_rounds`, `ogd_variant`, `ogd_capacity` and
            `penalty_delta`. The noise: `noise_scale`, or `epsilon` with `beta` and
            `distance_bound`; and `noise_seed`. They are the flags of the `forget` command.

    Examples:
        >>> import numpy as np, optax
        >>> from fedjax_unlearn.federated import Federation, Model, squared_error
        >>> line = Model(lambda key: np.zeros(3), lambda w, x: x @ w, squared_error)
        >>> examples = {f"C{i}": (np.eye(3), np.full(3, i / 2)) for i in range(3)}
        >>> federation = Federation(line, examples, client_optimizer=optax.sgd(0.1), batch_size=3)
        >>> state, history = federation.train(federation.init(seed=0), rounds=3)
        >>> removal = forget(federation, state, history, ["C1"])
        >>> removal.method.name, removal.federation.ids
        ('retrain', ('C0', 'C2'))
        >>> state, history = removal.federation.train(removal.state, 2, removal.history)
    """
    config = take_options(RemovalConfig, options)
    if options:
        raise InputError(f"forget has no option {name_some(options)}.")
    removal = remove(split(federation, leavers), state, history, methods.build(method, {}), config)
    if federation.recipe.noise_multiplier and removal.reads_data:
        text = f"{removal.method.name} reads data without noise, so ε is now infinite."
        warnings.warn(text, stacklevel=2)
    return removal


def remove(
    forget_set: ForgetSet,
    state: ServerState,
    history: History,
    method: Method | Policy,
    options: RemovalConfig,
    *,
    rewrite: bool = True,
    progress: Progress = silent,
    on_step: Callable[[Step], None] = lambda step: None,
) -> Removal:
    """`forget`, for a federation that is already split.

    Args:
        forget_set: What goes and what stays.
        state: The trained state.
        history: Its history.
        method: What moves the parameters.
        options: The noise and the guard.
        rewrite: Whether to make the new history. Without it, the result's is of no use.
        progress: Told how the work is getting on.
        on_step: Told of each round of a retraining.
    """
    started = time.perf_counter()
    check(method, Replay(forget_set, state, history), options)
    lineage = history.lineage or state.lineage or Lineage(trained=None)
    state = jax.device_put(state)
    attempts: list[_Attempt] = []

    def attempt(method: Method) -> _Attempt:
        return _Attempt(method, forget_set, state, history, options, rewrite, progress, on_step)

    why = None
    if isinstance(method, Method):
        attempts.append(attempt(method).run())
    else:
        request = attempt(controls.drop()).request
        while choice := method.choose_fn(request, [(one.method, one.info) for one in attempts]):
            check(choice[0], request.replay, options)
            attempts.append(attempt(choice[0]).run())
            why = choice[1]

    removal = _with_lineage(attempts[-1].finish(), lineage, forget_set, state)
    spent = [sum(one.spent(unit) for one in attempts) for unit in ("example_gradients", "messages")]
    stored = int(removal.cost["bytes_stored"])
    return removal._replace(why=why, cost=cost_of(started, *spent, state.params, stored))  # type: ignore[call-arg]


def check(method: Method | Policy, replay: Replay, options: RemovalConfig) -> None:
    """Refuses a request that the method cannot serve, before any work is done."""
    is_exact = isinstance(method, Method) and method.exact
    if not replay.forget_set.ids and not (is_exact and replay.history.requests):
        raise InputError("Name what to forget, with `clients`, `rows` or `classes`.", KEYWORDS)
    if isinstance(method, Policy):
        return
    if method.leaves not in LEAVES:
        raise InputError(f"The method leaves {method.leaves!r}. Use one of {name_some(LEAVES)}.")
    if method.guard not in (kinds := [*GUARDS, "none"]):
        raise InputError(f"The method's guard is {method.guard!r}. Use one of {name_some(kinds)}.")
    if cause := obstacle(method, replay, options):
        way_out = "Leave them out" if method.exact else "`method=retrain` always works"
        if "leavers' rows" in cause:
            way_out = f"Point `dataset` at a copy that has them; or {way_out}"
        raise InputError(f"`method={method.name}` {cause}. {way_out}.", KEYWORDS)


def _with_lineage(
    removal: Removal, lineage: Lineage, forget_set: ForgetSet, before: ServerState
) -> Removal:
    """Has the state, the history and the federation record who left, and the privacy spent."""
    retained, now = removal.federation, int(before.round)
    kept = {}
    if forget_set.sources is not None:
        sizes = retained.timeline.sizes_at(max(now - 1, 0), retained.clients.sizes)
        kept = dict(zip(retained.ids, sizes.tolist(), strict=False))
    spent = lineage.spending.plus(spending(retained, lineage.round, now))
    if removal.method.exact:
        spent = spent.plus(spending(retained, 0, now))
    elif removal.reads_data:
        spent = UNBOUNDED
    lineage = lineage.replace(
        checksum=checksum(removal.state.params),
        round=now,
        removed={**lineage.removed, **{c: Removed(now, kept.get(c)) for c in forget_set.ids}},
        superseded=lineage.superseded | {checksum(before.params)},
        spending=spent,
    )
    return removal._replace(
        state=removal.state.descending_from(lineage),
        federation=retained.replace(lineage=lineage),
        history=dataclasses.replace(removal.history, lineage=lineage),
    )


class _Attempt:
    """One method's try at a request, which leaves no trace unless it is finished."""

    def __init__(
        self,
        method: Method,
        forget_set: ForgetSet,
        state: ServerState,
        history: History,
        options: RemovalConfig,
        rewrite: bool,
        progress: Progress,
        on_step: Callable[[Step], None],
    ) -> None:
        self.method, self._state, self._rewrite = method, state, rewrite
        self._draft = (history.cleared() if method.rebuilds else history).draft()
        self._number = len(history.requests) + 1
        # The first round that the request changes, and the first that it has yet to read.
        self._first, self._unread = 0 if method.rebuilds else history.stop, 0
        retained, examples = forget_set.retained, forget_set.examples
        if method.exact:
            retained = retained.replace(backend=retained.backend.refitted(), guards=None)
        replay = Replay(forget_set, state, history, progress)

        def report(step: Step) -> None:
            progress("Retraining", int(step.after.round), history.stop)
            on_step(step)

        self.request = Request(
            retained.model,
            Participants(retained),
            Participants(examples, in_memory=examples.backend.holds_examples) if examples else None,
            self._amending(replay.residuals()),
            sampling.request_key("method", state.seed, self._number),
            replay.training,
            replay.records,
            self._log,
            replay,
            options,
            report,
            self._draft if rewrite else None,
        )

    def run(self) -> "_Attempt":
        """Has the method move the parameters."""
        self._moved, info = self.method.remove_fn(
            self._state._replace(selectors=None), self.request
        )
        self.info = {key: np.asarray(value).item() for key, value in info.items()}
        return self

    def spent(self, unit: str) -> int:
        """The `example_gradients` or `messages` of this try."""
        request = self.request
        groups = [request.retained, *filter(None, [request.leavers]), *request.replay.participants]
        return int(self.info.get(unit, 0) + sum(getattr(group, unit) for group in groups))

    def finish(self) -> Removal:
        """The steps that every removal shares, after the method's own."""
        method, request, before = self.method, self.request, self._state
        federation, noise, now = request.retained.federation, self._noise(), int(before.round)
        state, change = (self._moved, None) if method.exact else self._clean_up(noise)
        if not trees.is_finite(state):
            raise InputError(
                f"`method={method.name}` gave a model that is not finite, which was not kept. "
                "Use a smaller scale or less noise, or `method=retrain`.",
                KEYWORDS,
            )
        kind = "none" if method.exact else request.options.guard or method.guard
        piece, figures = GUARDS[kind](request, before.params, state, change)
        guard: dict[str, Any] = {"kind": kind} | figures
        if piece is not None:
            if rounds := request.options.guard_rounds:
                guard["until"] = now + rounds
            pieces = federation.guards.live(now) if isinstance(federation.guards, Guards) else {}
            pieces[self._number] = piece, guard.get("until")
            federation = federation.replace(guards=Guards(federation.model, state.params, pieces))

        if self._rewrite and method.leaves in _LEFT_TO_US:
            # Later requests must not count these leavers as retained, and may lack their rows.
            for record in request.replay.records(self._unread):
                if (rest := request.replay.without_leavers(record)) is not record:
                    self._log(rest)
        # A guard holds inputs and directions of the old encoder, so that stays until a purge.
        is_guarded = isinstance(federation.guards, Guards) and federation.guards.live(now)
        is_final = method.leaves in ("retrained", "unchanged") or is_guarded
        refit = None if is_final else federation.backend.refit(state)
        if refit and refit.record_fn:
            self._first = 0
        resets = method.leaves in ("corrected", "rebuilt")
        past = PastRequest(now, self._first, method.exact, method.rebuilds, resets)

        info = {k: v for k, v in self.info.items() if k not in ("example_gradients", "messages")}
        info["correction_norm"] = (
            _distance(state.params, before.params)
            if change is None
            else float(np.linalg.norm(trees.ravel(change)))
        )
        if not request.history.repeats and request.replay.error is not None:
            info["replay_error"] = request.replay.error
        error = info.get("estimated_error", 0.0 if method.exact else None)
        request.retained.example_gradients += guard.get("examples", 0)
        stored = (method.history != "none") * request.history.nbytes + size_of(piece)
        history, cost = self._draft.done(now, past), {"bytes_stored": stored}
        if refit:
            federation, state = federation.replace(backend=refit.backend), refit.state_fn(state)
            if refit.record_fn and self._rewrite:
                history = history.mapped(refit.record_fn)
        return Removal(state, federation, history, method, None, error, info, cost, guard, noise)  # type: ignore[arg-type]

    def _clean_up(self, noise: dict[str, Any] | None) -> tuple[ServerState, PyTree]:
        """The state after an approximate removal, and its move before any noise."""
        method, request, before = self.method, self.request, self._state
        federation, params = request.retained.federation, self._moved.params
        if federation.guards and not method.rebuilds:
            # This correction must not undo an earlier one.
            guard = federation.guards.during(int(before.round))
            if guard.rank:
                params = trees.add_scaled(
                    before.params, 1.0, guard.project(trees.minus(params, before.params))
                )
        if method.resets_rows and request.model.tables:
            params = _reset_unused_rows(federation, params, request.training.initial.params)
        change = trees.minus(params, before.params)
        if noise:
            params = _add_noise(params, noise["scale"], self._noise_key(), "epsilon" in noise)

        selectors = selector.without(before.selectors, request.replay.forget_set.ids)
        state = before._replace(params=params, selectors=selectors)
        is_rewritten = method.leaves == "rewritten"
        if method.leaves == "unchanged" or (
            is_rewritten and not noise and self._first == before.round
        ):
            return state, change
        if is_rewritten:
            state = state._replace(opt_state=self._moved.opt_state)
        else:  # Momentum would put the leavers back.
            state = state._replace(
                opt_state=optimizers.reset(state.opt_state, request.training.initial.opt_state)
            )
        if request.model.init_stats_fn is not None:  # The statistics are partly the leavers'.
            sample = sampling.sample_clients(federation.clients, _ROWS_FOR_STATS)
            initial, batch_size = request.training.initial.stats, request.training.batch_size
            stats = statistics.estimate_stats(request.model, params, initial, sample, batch_size)
            state = state._replace(stats=stats)
        return state, change

    def _log(self, record: RoundRecord) -> None:
        self._first = min(self._first, record.round)
        if self._rewrite and self.request.history.kind != "none":
            self._draft.put(record if self.method.exact else record._replace(opt_state=None))

    def _amending(self, residuals: Iterator[Residual]) -> Iterator[Residual]:
        """Keeps the rounds without the leavers as they are read, so none is replayed twice."""
        for residual in residuals:
            self._unread = residual.record.round + 1
            if residual.effect is not None and self.method.leaves in _LEFT_TO_US:
                self._log(residual.record)
            yield residual

    def _noise(self) -> dict[str, Any] | None:
        """What the ledger may know of the noise."""
        options = self.request.options
        if options.epsilon is None:
            return (
                {"scale": options.noise_scale, "seed": options.noise_seed}
                if options.noise_scale
                else None
            )
        bounds = {key: getattr(options, key) for key in ("epsilon", "beta", "distance_bound")}
        return {"scale": transforms.gaussian_sigma(**bounds), "seed": options.noise_seed} | bounds

    def _noise_key(self) -> jax.Array:
        options = self.request.options
        if options.epsilon is not None and options.noise_seed is None:
            return sampling.as_key(hosts.by_writer(lambda: secrets.randbits(64)))
        seed = self._state.seed if options.noise_seed is None else options.noise_seed
        return sampling.request_key("noise", seed, self._number)


@functools.partial(jax.jit, static_argnums=3)
def _add_noise(params: PyTree, scale: float, key: jax.Array, full_tails: bool) -> PyTree:
    tx = transforms.noise(scale, key, full_tails=full_tails)
    return tx.update(params, tx.init(params))[0]


def _reset_unused_rows(retained: Federation, params: PyTree, initial: PyTree) -> PyTree:
    """Gives every table row that no retained example indexes its `initial` value."""
    now, start = trees.flatten(jax.device_get(params)), trees.flatten(initial)
    clients = retained.clients
    tables = {}
    for table in retained.model.tables:
        used = np.unique(clients.inputs[table.field][: clients.sizes.sum()])
        tables[table.path] = np.array(start[table.path])
        tables[table.path][used] = now[table.path][used]
    return jax.device_put(trees.replace(params, tables))


def _distance(one: PyTree, other: PyTree) -> float | None:
    """Between two models' parameters; `None` if a retraining has changed their shapes."""
    if jax.tree.map(np.shape, one) != jax.tree.map(np.shape, other):
        return None
    return float(np.linalg.norm(trees.ravel(one) - trees.ravel(other)))
