"""What follows every method's move: the noise, the guard, the new history and the lineage."""

import dataclasses
import functools
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_unlearn._internal import hosts, trees
from fedjax_unlearn._internal.accounting import UNBOUNDED
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Federation, History, ServerState, optimizers, selector
from fedjax_unlearn.federated.backend import Refit
from fedjax_unlearn.federated.federation import spending
from fedjax_unlearn.federated.history import PastRequest, size_of
from fedjax_unlearn.federated.model import estimate_stats
from fedjax_unlearn.federated.state import Removed, checksum
from fedjax_unlearn.unlearning import sampling, transforms
from fedjax_unlearn.unlearning.forget_set import cost_of
from fedjax_unlearn.unlearning.guards import GUARDS, Guards
from fedjax_unlearn.unlearning.protocol import KEYWORDS, Method
from fedjax_unlearn.unlearning.request import CLEANED_FOR_METHOD, Request

_ROWS_FOR_STATS = 2**16
# The keys of a method's `info` that count towards the cost.
_COSTS = ("example_gradients", "messages")


class Attempt(NamedTuple):
    """One method's try at a request: the state that it `moved` to, and the `info` that it gave."""

    method: Method
    request: Request
    moved: ServerState
    info: dict[str, Any]


class Removal(NamedTuple):
    """The result of `forget`. Train on with its state, its federation and its history.

    Attributes:
        state: The state without the leavers.
        federation: The federation without the leavers, under the guards so far.
        history: The history without the leavers, from which the next request starts.
        method: The method that ran.
        why: How `auto` chose the method, or `None` if the method was named.
        estimated_error: The method's estimate of its distance from retraining, over the unchanged
            model's distance. It is 0 for an exact method, and `None` if the method has no estimate.
        info: The method's figures, with the `correction_norm` of its move.
        cost: The `seconds`, `rounds`, `example_gradients` and `bytes_sent` of every method that was
            tried, and the `bytes_stored` that the last one needed. `rounds` are the training rounds
            that must follow one another.
        guard: The `kind` of guard that the request added, with that guard's figures.
        noise: The noise that was added, or `None`.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> removal = samples.forget_c1("retrain")
        >>> removal.estimated_error, removal.cost["example_gradients"], removal.guard
        (0.0, 560, {'kind': 'none'})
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
        """Whether the model or its guard now depends on data in another way than through rounds."""
        return not (self.method.exact or self.method.is_control) or self.guard["kind"] != "none"


def finish(attempts: Sequence[Attempt], why: str | None, started: float) -> Removal:
    """Completes the last attempt at a request.

    Args:
        attempts: Every method that was tried. All of them count towards the cost.
        why: A policy's reason for choosing the last method.
        started: `time.perf_counter()` when the request began.
    """
    attempt = attempts[-1]
    method, request, state, _ = attempt
    noise = _noise_settings(request.options)
    correction = None
    if not method.exact:
        state, correction = _corrected_state(attempt, noise)
    if not trees.is_finite(state):
        raise InputError(
            f"`method={method.name}` gave a model that is not finite, which was not kept. "
            "Use a smaller scale or less noise, or `method=retrain`.",
            KEYWORDS,
        )
    federation, guard, guard_bytes = _guarded(attempt, state, correction)
    history_bytes = _bytes_read(request) if method.history != "none" else 0

    # A guard holds inputs and directions of the old encoder, which must then stay until a purge.
    is_guarded = isinstance(federation.guards, Guards) and federation.guards.live(
        request.history.stop
    )
    keeps_encoder = method.leaves in ("retrained", "unchanged") or is_guarded
    _clean_unread_rounds(attempt)
    info = _figures(attempt, state, correction)
    refit = None if keeps_encoder else federation.backend.refit(state)
    history = _new_history(attempt, refit)
    if refit:
        federation = federation.replace(backend=refit.backend)
        state = refit.state_fn(state)

    gradients, messages = (sum(_spent(one, unit) for one in attempts) for unit in _COSTS)
    gradients += guard.get("examples", 0)
    rounds = sum(map(_rounds, attempts))
    stored = history_bytes + guard_bytes
    cost = cost_of(started, rounds, gradients, messages, request.state.params, stored)
    error = info.get("estimated_error", 0.0 if method.exact else None)
    removal = Removal(state, federation, history, method, why, error, info, cost, guard, noise)
    return _with_lineage(removal, request)


def _noise_settings(options: RemovalConfig) -> dict[str, Any] | None:
    """The noise's scale, with what else the ledger may know of it; `None` for no noise."""
    if options.epsilon is not None:
        bounds = {key: getattr(options, key) for key in ("epsilon", "beta", "distance_bound")}
        return {"scale": transforms.gaussian_sigma(**bounds), "seed": options.noise_seed} | bounds
    if options.noise_scale:
        return {"scale": options.noise_scale, "seed": options.noise_seed}
    return None


def _corrected_state(attempt: Attempt, noise: dict[str, Any] | None) -> tuple[ServerState, PyTree]:
    """The state after an approximate removal, and the parameters' change before any noise."""
    method, request, moved, _ = attempt
    before = request.state
    federation = request.retained.federation
    params = moved.params
    if federation.guards and not method.rebuilds:
        # This correction must not undo an earlier correction.
        guard = federation.guards.during(int(before.round))
        if guard.rank:
            allowed = guard.project(trees.minus(params, before.params))
            params = trees.add_scaled(before.params, 1.0, allowed)
    if method.resets_rows and request.model.tables:
        params = _reset_unused_rows(federation, params, request.training.initial.params)
    correction = trees.minus(params, before.params)
    if noise:
        params = _add_noise(params, noise["scale"], _noise_key(request), "epsilon" in noise)

    selectors = selector.without(before.selectors, request.forget_set.ids)
    state = before._replace(params=params, selectors=selectors)
    is_rewritten = method.leaves == "rewritten"
    found_nothing = is_rewritten and not noise and request.first_changed == before.round
    if method.leaves == "unchanged" or found_nothing:
        return state, correction
    if is_rewritten:
        opt_state = moved.opt_state
    elif method.rebuilds:
        opt_state = optimizers.reset(state.opt_state, moved.opt_state)
    else:  # Momentum would put the leavers back.
        opt_state = optimizers.reset(state.opt_state, request.training.initial.opt_state)
    stats = state.stats
    if request.model.init_stats_fn is not None:  # The statistics are partly the leavers'.
        sample = sampling.sample_clients(federation.clients, _ROWS_FOR_STATS)
        initial = request.training.initial.stats
        stats = estimate_stats(request.model, params, initial, sample, request.training.batch_size)
    return state._replace(opt_state=opt_state, stats=stats), correction


def _guarded(
    attempt: Attempt, state: ServerState, correction: PyTree
) -> tuple[Federation, dict[str, Any], int]:
    """The retained federation under this request's guard, the guard's figures, and its bytes."""
    method, request, *_ = attempt
    federation = request.retained.federation
    kind = "none" if method.exact else request.options.guard or method.guard
    constraint, figures = GUARDS[kind](request, state, correction)
    figures = {"kind": kind} | figures
    if constraint is None:
        return federation, figures, 0
    now = request.history.stop
    if request.options.guard_rounds:
        figures["until"] = now + request.options.guard_rounds
    live = federation.guards.live(now) if isinstance(federation.guards, Guards) else {}
    live[request.number] = constraint, figures.get("until")
    guards = Guards(federation.model, state.params, live)
    return federation.replace(guards=guards), figures, size_of(constraint)


def _clean_unread_rounds(attempt: Attempt) -> None:
    """Takes the leavers out of the stored rounds that the method did not read."""
    method, request, *_ = attempt
    if request.rewrite and method.leaves in CLEANED_FOR_METHOD:
        # Later requests must not count these leavers as retained, and may lack their rows.
        for record in request.records_fn(request.first_unread):
            rest = request.replay.without_leavers(record)
            if rest is not record:
                request.log_fn(rest)


def _figures(attempt: Attempt, state: ServerState, correction: PyTree) -> dict[str, Any]:
    """`Removal.info`."""
    request = attempt.request
    info = {key: value for key, value in attempt.info.items() if key not in _COSTS}
    if correction is None:
        info["correction_norm"] = _distance(state.params, request.state.params)
    else:
        info["correction_norm"] = float(np.linalg.norm(trees.ravel(correction)))
    if not request.history.repeats and request.replay.error is not None:
        info["replay_error"] = request.replay.error
    return info


def _new_history(attempt: Attempt, refit: Refit | None) -> History:
    """The history without the leavers, under the new encoder if there is one."""
    method, request, *_ = attempt
    record_fn = refit.record_fn if refit else None
    now = request.history.stop
    first = 0 if record_fn else request.first_changed
    resets = method.leaves == "corrected"
    if not method.rebuilds:
        request.draft.shares = request.shares
    history = request.draft.done(
        now, PastRequest(now, first, method.exact, method.rebuilds, resets)
    )
    if refit and record_fn and request.rewrite:
        return history.mapped(record_fn, refit.update_fn)
    return history


def _bytes_read(request: Request) -> int:
    """The part of the history that a method has read."""
    history = request.history
    rounds = history.nbytes * len(request.rounds_read) // max(history.stop - history.start, 1)
    return rounds + (history.shares_nbytes if request.replay.has_read_shares else 0)


def _rounds(attempt: Attempt) -> int:
    """An attempt's rounds of training. A replay's rounds need not follow one another."""
    groups = filter(None, [attempt.request.retained, attempt.request.leavers])
    return int(attempt.info.get("rounds", sum(group.rounds for group in groups)))


def _spent(attempt: Attempt, unit: str) -> int:
    """The `example_gradients` or the `messages` of one attempt."""
    request = attempt.request
    groups = filter(None, [request.retained, request.leavers, *request.replay.participants])
    return int(attempt.info.get(unit, 0) + sum(getattr(group, unit) for group in groups))


def _with_lineage(removal: Removal, request: Request) -> Removal:
    """Has the state, the history and the federation record who left, and the privacy spent."""
    retained = removal.federation
    lineage = request.lineage
    now = request.history.stop
    kept = {}
    if request.forget_set.sources is not None:
        sizes = retained.timeline.sizes_at(max(now - 1, 0), retained.clients.sizes)
        kept = dict(zip(retained.ids, sizes.tolist(), strict=False))
    removed = {name: Removed(now, kept.get(name)) for name in request.forget_set.ids}
    spent = lineage.spending.plus(spending(retained, lineage.round, now))
    if removal.method.exact:
        spent = spent.plus(spending(retained, 0, now))
    elif removal.reads_data:
        spent = UNBOUNDED
    lineage = lineage.replace(
        checksum=checksum(removal.state.params),
        round=now,
        removed={**lineage.removed, **removed},
        superseded=lineage.superseded | {checksum(request.state.params)},
        spending=spent,
    )
    return removal._replace(
        state=removal.state.descending_from(lineage),
        federation=retained.replace(lineage=lineage),
        history=dataclasses.replace(removal.history, lineage=lineage),
    )


def _noise_key(request: Request) -> jax.Array:
    """A secret key where the noise carries a guarantee, and otherwise a key from the seed."""
    options = request.options
    if options.epsilon is not None and options.noise_seed is None:
        return sampling.as_key(hosts.by_writer(lambda: secrets.randbits(64)))
    seed = request.state.seed if options.noise_seed is None else options.noise_seed
    return sampling.request_key("noise", seed, request.number)


@functools.partial(jax.jit, static_argnums=3)
def _add_noise(params: PyTree, scale: float, key: jax.Array, full_tails: bool) -> PyTree:
    tx = transforms.noise(scale, key, full_tails=full_tails)
    return tx.update(params, tx.init(params))[0]


def _reset_unused_rows(retained: Federation, params: PyTree, initial: PyTree) -> PyTree:
    """Gives every table row that no retained example indexes its `initial` value."""
    now = trees.flatten(jax.device_get(params))
    start = trees.flatten(initial)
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
