"""The `residual` method: what is left today of all that the leavers ever added.

Round t moved the model by `δ_t` more than it would have without the leavers. The retained clients
then wore that down, wherever their own loss curves. So the distance to the retrained model obeys
`d ← (I − η H) d + δ_t`, with H the curvature of the retained loss and η a round's learning rate.
This module follows that recurrence in a few large steps, then exactly through the last rounds,
and returns `w − d`.
"""

import collections
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn import hashing, ogd, trees
from fedjax_unlearn.federated import Model, ServerState
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import rerunning, sampling
from fedjax_unlearn.unlearning.history import Residual
from fedjax_unlearn.unlearning.protocol import Method, Request
from fedjax_unlearn.unlearning.records import RoundRecord

_RIDGE = 1e-4
# A visit looks at this many times the examples that it protects, and keeps those that curve most.
_CANDIDATES = 3
_EXAMPLES_FOR_RATE = 1024
# A larger slice of S overshoots. This is a share of the distance from the initial model.
_LARGEST_SLICE, _MOST_SLICES = 0.01, 256


class _Summary(NamedTuple):
    """The rounds from the leavers' first on, up to those that are run again.

    Attributes:
        total: The sum of their residuals.
        duration: Their number, each counted by how far the learning rate had decayed.
        exposure: For each table, `[rows]`, the sum of the rates at which retained clients moved it.
        last: The last of them.
    """

    total: PyTree
    duration: float
    exposure: dict[str, np.ndarray]
    last: RoundRecord


def residual(
    steps: int = 16,
    settle_steps: int = 10,
    examples: int = 200,
    stiffness: float = 2.0,
    last_rounds: int = 4,
) -> Method:
    """Subtracts the sum S of all rounds' residuals, less what the retained clients have undone.

    It visits retained clients in turn: `d ← (I + τG)⁻¹ (d + S / steps)`, where G is the
    Gauss-Newton matrix of that client's examples and τ the training time that one visit stands
    for. This is OGD's projection, softened where the loss is flat. Embedding rows train at rates
    of their own, which one extra round measures. The last rounds are then run again from `w − d`,
    which settles what training undoes quickly. Only parameter-sized vectors travel.

    Args:
        steps: The fewest visits that each add a slice of S. A large S gets more.
        settle_steps: Further visits that add nothing.
        examples: The most examples of a client that one visit protects.
        stiffness: Multiplies τ, since a sample resists less than all the data did.
        last_rounds: The rounds that are run again.
    """
    if steps < 1 or min(settle_steps, last_rounds) < 0 or examples < 1 or not stiffness > 0:
        raise ValueError("steps, examples and stiffness must be above 0, and the others 0 or more.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        last: collections.deque[Residual] = collections.deque(maxlen=last_rounds)
        summary = _summarize(rerunning.hold_back(request.residuals, last), request)
        change, info = (
            (trees.zeros(state.params), {})
            if summary is None
            else estimate(summary, state, request)
        )
        change = rerunning.follow(change, last, state, request)
        return state._replace(params=trees.add_scaled(state.params, -1.0, change)), info

    def estimate(
        summary: _Summary, state: ServerState, request: Request
    ) -> tuple[PyTree, dict[str, float]]:
        slices = max(steps, _num_slices(summary.total, state, request))
        group, key = request.retained, jax.random.key_data(request.key).tolist()
        sizes, order = group.clients.sizes, hashing.permutation(len(group.indices), *key)
        visits = np.resize(group.indices[order], slices + settle_steps)
        width = min(examples, 1 << int(sizes.max() - 1).bit_length())
        seen = min(_CANDIDATES * width, 1 << int(sizes.max() - 1).bit_length())
        change, total = jax.device_put((trees.zeros(state.params), summary.total))
        rate = request.training.round_lr or _measure_rate(summary, state, request)
        time = stiffness * rate * summary.duration / slices
        for visit, client in enumerate(visits):
            positions = hashing.permutation(sizes[client], *key, visit)[:seen]
            batch = group.clients.read(group.clients.offsets[client] + np.resize(positions, seen))
            shares = (np.arange(seen) < len(positions)) / np.float32(len(positions))
            change = trees.add_scaled(change, 1 / slices if visit < slices else 0.0, total)
            change = _visit(request.model, width, state, batch, time * shares, change)
        if request.model.tables:
            change = _wear_rows(change, summary, state, request)
        info = {
            "example_gradients": np.minimum(sizes[visits], width).sum(),
            "messages": 2 * len(visits),
        }
        return change, info

    return Method(remove, guard="ogd", history="joined", resets_rows=True)


def _summarize(residuals: Iterable[Residual], request: Request) -> _Summary | None:
    training, summary = request.training, None
    for record, effect, *_ in residuals:
        zeros = dict.fromkeys(record.totals.row_counts, np.zeros(1))
        total, duration, exposure, _ = summary or (trees.zeros(record.params), 0.0, zeros, None)
        decay, rates = training.lr_decay**record.round, _row_rates(record, request.model)
        summary = _Summary(
            total if effect is None else trees.add_scaled(total, 1.0, effect),
            duration + decay,
            {path: exposure[path] + decay * rates[path] for path in rates},
            record,
        )
    return summary


def _row_rates(record: RoundRecord, model: Model) -> dict[str, np.ndarray]:
    """For each table, `[rows]`: what a round makes of an update on which all clients agree."""
    counts = record.totals.row_counts
    return {
        t.path: t.gain * counts[t.path] / np.maximum(counts[t.path] + t.prior, 1)
        for t in model.tables
    }


@functools.partial(jax.jit, static_argnames=("model", "width"))
def _visit(
    model: Model, width: int, state: ServerState, batch: Any, times: jax.Array, change: PyTree
) -> PyTree:
    """One implicit step. `times` is τ for each example's own loss, and zero for padding."""
    # Tables are worn down apart from this, so their change is no part of the movement.
    dense = _without_tables(change, model)
    before, midway, after = (trees.add_scaled(state.params, -x, dense) for x in (0, 0.5, 1))
    apply_fn, labels = model.bind_holding(state.stats, model.tables), batch[1]
    one, other = (_margins(apply_fn(params, batch[0]), labels) for params in (before, after))
    stiffness = times * _curvature(model, one, other, labels)
    kept, at = jax.lax.top_k(stiffness, width)
    kept *= stiffness.sum() / jnp.maximum(kept.sum(), 1e-30)
    movement = (one - other).reshape(-1)[at]
    return ogd.project_off(
        apply_fn,
        midway,
        *trees.nth(batch, at),
        change,
        ridge=_RIDGE,
        mask=kept > 0,
        stiffness=kept,
        movement=movement,
    )


def _without_tables(tree: PyTree, model: Model) -> PyTree:
    paths = {table.path for table in model.tables}
    return trees.map_named(lambda path, leaf: leaf * (path not in paths), tree)


def _margins(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """What a visit protects: the true class's log-odds, or a regression's values as they are."""
    outputs = outputs.astype(jnp.float32)
    if jnp.issubdtype(labels.dtype, jnp.floating):
        return outputs
    is_true = jax.nn.one_hot(labels, outputs.shape[-1], dtype=bool)
    return outputs.sum(-1, where=is_true) - jax.nn.logsumexp(outputs, -1, where=~is_true)


def _curvature(model: Model, one: jax.Array, other: jax.Array, labels: jax.Array) -> jax.Array:
    """`[n]`, each loss's second derivative in its margin, as a mean between two margins."""
    if jnp.issubdtype(labels.dtype, jnp.floating):
        slope_fn = jax.grad(lambda outputs: model.loss_fn(outputs, labels).sum())
        return jnp.abs(jax.jvp(slope_fn, (one,), (jnp.ones_like(one),))[1]).reshape(-1)
    # Halfway it could look flat, though the change carries an example across the boundary.
    low, high = jnp.minimum(one, other) - 0.01, jnp.maximum(one, other) + 0.01
    return jnp.nan_to_num((jax.nn.sigmoid(-low) - jax.nn.sigmoid(-high)) / (high - low))


def _num_slices(total: PyTree, state: ServerState, request: Request) -> int:
    """How many slices keep each small beside the way that the model has come."""
    way = trees.add_scaled(state.params, -1.0, request.training.initial.params)
    size, length = (
        np.linalg.norm(trees.ravel(_without_tables(one, request.model))) for one in (total, way)
    )
    return int(np.fmin(size / max(_LARGEST_SLICE * length, 1e-30), _MOST_SLICES))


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
        wear = np.maximum(force / (size or np.inf) * summary.exposure[path], 1e-9)
        worn[path] = (rows.T * (-np.expm1(-wear) / wear)).T.astype(rows.dtype)
    return trees.replace(change, worn)
