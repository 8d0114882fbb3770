"""The `residual` method: what is left today of all that the leavers ever added.

Round t moved the model by `δ_t` more than it would have without the leavers. The retained clients
then wore that down, wherever their own loss curves. So the distance to the retrained model obeys
`d ← (I − η H) d + δ_t`, with H the curvature of the retained loss and η a round's learning rate.
This module follows that recurrence along the stored models, with one client for a cohort, then
exactly through the last rounds, and returns `w − d`.
"""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn import trees
from fedjax_unlearn.federated import Model, ServerState
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import rerunning, sampling, visiting
from fedjax_unlearn.unlearning.history import Residual
from fedjax_unlearn.unlearning.protocol import Method, Request
from fedjax_unlearn.unlearning.records import RoundRecord

_EXAMPLES_FOR_RATE = 1024
# A table's mean rate of wear overstates it, since what lasts lies in its slow directions.
_ROW_WEAR = 0.7


class _Summary(NamedTuple):
    """The rounds so far, from the leavers' first on.

    Attributes:
        first: The number of the first.
        effect: The last one's residual, or `None`.
        total: The sum of their residuals.
        duration: Their number, each counted by how far the learning rate had decayed.
        exposure: For each table, `[rows]`, the sum of the rates at which retained clients moved it.
        last: The last of them.
    """

    first: int
    effect: PyTree | None
    total: PyTree
    duration: float
    exposure: dict[str, np.ndarray]
    last: RoundRecord


def residual(
    steps: int = 16,
    settle_steps: int = 10,
    examples: int = 200,
    stiffness: float = 1.0,
    last_rounds: int = 4,
    most_steps: int = 256,
) -> Method:
    """Subtracts all rounds' residuals, less what the retained clients have undone.

    It goes through the history, adds each residual to d, and visits a retained client before the
    next: `d ← (I + τG)⁻¹ d`, where G is the Gauss-Newton matrix of that client's examples at the
    stored model, and τ the training time since the last visit. This is OGD's projection, softened
    where the loss is flat. Embedding rows train at rates of their own, which one extra round
    measures. The last rounds are then run again from `w − d`, which settles what training undoes
    quickly. Only parameter-sized vectors travel.

    Args:
        steps: The fewest visits. Leavers that took part in more rounds get more.
        settle_steps: Further visits that add nothing.
        examples: The most examples of a client that one visit protects.
        stiffness: Multiplies τ. More of it removes less.
        last_rounds: The rounds that are run again.
        most_steps: About the most visits that leavers in many rounds get.
    """
    if min(steps, most_steps, examples) < 1 or not stiffness > 0:
        raise ValueError("steps, most_steps, examples and stiffness must be above 0.")
    if min(settle_steps, last_rounds) < 0:
        raise ValueError("settle_steps and last_rounds must be 0 or more.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        last: collections.deque[Residual] = collections.deque(maxlen=last_rounds)
        tour = visiting.Tour(request, examples)
        summaries = _summarize(rerunning.hold_back(request.residuals, last), request)
        change = rerunning.follow(estimate(summaries, tour, state, request), last, state, request)
        info: dict[str, float] = {
            "visits": tour.num_visits,
            "example_gradients": tour.num_gradients,
            "messages": 2 * tour.num_visits,
        }
        return state._replace(params=trees.add_scaled(state.params, -1.0, change)), info

    def estimate(
        summaries: Iterable[_Summary], tour: visiting.Tour, state: ServerState, request: Request
    ) -> PyTree:
        change, summary = jax.device_put(trees.zeros(state.params)), None
        rate, next_measure = request.training.round_lr or 0.0, 0
        # The rounds since the last visit: their number, and their duration.
        waited = duration = 0.0

        def visit(summary: _Summary) -> None:
            nonlocal change, rate, next_measure, waited, duration
            # An adaptive optimizer's rate changes, ever more slowly.
            if not request.training.round_lr and tour.num_visits >= next_measure:
                rate, next_measure = _measure_rate(summary, state, request), 4 * next_measure or 4
            change = tour.visit(change, summary.last, stiffness * rate * duration)
            waited = duration = 0.0

        for summary in summaries:
            span = max(int(state.round) - last_rounds - summary.first, 1)
            if summary.effect is not None and waited * most_steps >= span:
                visit(summary)
            parts = math.ceil(steps / span)
            for _ in range(parts):
                if summary.effect is not None:
                    change = trees.add_scaled(change, 1 / parts, summary.effect)
                waited += 1 / parts
                duration += request.training.lr_decay**summary.last.round / parts
                if waited * steps >= span or parts > 1:
                    visit(summary)
        if summary is None:
            return change
        if waited:
            visit(summary)
        usual = summary.duration / max(tour.num_visits, 1)
        for _ in range(settle_steps):
            change = tour.visit(change, summary.last, stiffness * rate * usual)
        return _wear_rows(change, summary, state, request) if request.model.tables else change

    return Method(remove, guard="ogd", history="joined", resets_rows=True)


def _summarize(residuals: Iterable[Residual], request: Request) -> Iterator[_Summary]:
    """Yields the summary after each round."""
    summary = None
    for record, effect, *_ in residuals:
        if summary is None:
            zeros = dict.fromkeys(record.totals.row_counts, np.zeros(1))
            summary = _Summary(record.round, None, trees.zeros(record.params), 0.0, zeros, record)
        decay, rates = request.training.lr_decay**record.round, _row_rates(record, request.model)
        summary = _Summary(
            summary.first,
            effect,
            summary.total if effect is None else trees.add_scaled(summary.total, 1.0, effect),
            summary.duration + decay,
            {path: summary.exposure[path] + decay * rates[path] for path in rates},
            record,
        )
        yield summary


def _row_rates(record: RoundRecord, model: Model) -> dict[str, np.ndarray]:
    """For each table, `[rows]`: what a round makes of an update on which all clients agree."""
    counts = record.totals.row_counts
    return {
        t.path: t.gain * counts[t.path] / np.maximum(counts[t.path] + t.prior, 1)
        for t in model.tables
    }


def _push_back(change: PyTree, last: RoundRecord, state: ServerState, request: Request) -> PyTree:
    """How much of a change a round would undo in the end, at the undecayed rate."""
    training = request.training
    gain = training.server_gain / max(training.lr_decay**last.round, 1e-30)
    return jax.tree.map(lambda x: gain * x, rerunning.push_back(change, last, state, request))


def _measure_rate(summary: _Summary, state: ServerState, request: Request) -> float:
    """A round's learning rate under an adaptive optimizer: its push back over the curvature."""
    model, last = request.model, summary.last
    probe = trees.add_scaled(trees.zeros(last.params), 1 / summary.duration, summary.total)
    force = trees.ravel(probe) @ trees.ravel(_push_back(probe, last, state, request))
    inputs, labels = sampling.sample_examples(
        request.retained.clients, _EXAMPLES_FOR_RATE, request.key
    )
    apply_fn, slope_fn = (
        model.bind(last.stats),
        jax.grad(lambda x: model.loss_fn(x, jnp.asarray(labels)).mean()),
    )
    one, other = (apply_fn(trees.add_scaled(last.params, -x, probe), inputs) for x in (0.0, 1.0))
    curvature = float(jnp.vdot(slope_fn(one) - slope_fn(other), one - other))
    return abs(float(force)) / max(curvature, 1e-30)


def _wear_rows(change: PyTree, summary: _Summary, state: ServerState, request: Request) -> PyTree:
    """Shrinks each table row's change by how much training pushed back on it.

    If a table gives back a share κ of its change per unit of rate, a row with exposure e has kept
    `(1 − exp(−κe)) / κe` of a steady push.
    """
    last, model = summary.last, request.model
    forces = trees.flatten(_push_back(change, last, state, request))
    leaves, worn = trees.flatten(jax.device_get(change)), {}
    for path, rates in _row_rates(last, model).items():
        rows = leaves[path]
        force, size = np.vdot(rows, forces[path]), np.sum(rates * np.square(rows).T)
        wear = np.maximum(_ROW_WEAR * force / (size or np.inf) * summary.exposure[path], 1e-9)
        worn[path] = (rows.T * (-np.expm1(-wear) / wear)).T.astype(rows.dtype)
    return trees.replace(change, worn)
