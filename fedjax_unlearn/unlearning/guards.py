"""Guards: the directions that later rounds must not move in, so that a removal lasts.

Each request may add one constraint, and `Guards` joins the constraints into one optax transform. A
constraint derives from the leavers' data: a first layer's gradient gives its input away.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn import ogd
from fedjax_unlearn._internal import tasks, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model, ServerState, aggregation
from fedjax_unlearn.federated.clients import padded_size
from fedjax_unlearn.federated.cohort import Slots
from fedjax_unlearn.federated.federation import UNGUARDED
from fedjax_unlearn.federated.stepping import PerClient
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.request import Request

# Above this many numbers, a constraint holds the examples and not their gradients.
_MAX_STORED = 2**23
# If a projection leaves less than this share of an update, the rest is rounding error.
_ROUNDING = 1e-5


class Directions(NamedTuple):
    """A constraint that stores directions: a tree like the parameters, with `[n, ...]` leaves."""

    directions: PyTree


class Protected(NamedTuple):
    """A constraint that stores examples, and the model at which their outputs are protected."""

    params: PyTree
    stats: PyTree
    inputs: PyTree
    labels: Any
    variant: str


class Anchor(NamedTuple):
    """FedOSD's constraint: updates lose their component along the way back to these parameters.

    As in its authors' code, each client's update is projected and stretched to its old norm, and
    the clients then count equally. A round therefore holds all its cohort's updates at once. The
    server's move is projected too, which changes nothing under FedAvg, and keeps momentum and
    Adam off that line.
    """

    params: PyTree


class Penalty(NamedTuple):
    """He's `loss − δ·Σ loss(UF)`: each round also ascends the loss on the leavers' examples.

    Attributes:
        stats: The model's statistics.
        inputs: `[n, ...]` leaves.
        labels: `[n]`.
        rates: `[n]`, the size of the step along each example's gradient.
    """

    stats: PyTree
    inputs: PyTree
    labels: Any
    rates: Any


Constraint = Directions | Protected | Anchor | Penalty


class Guard(NamedTuple):
    """A transform for the end of the server's chain, and its state, which no round changes.

    Attributes:
        tx: Applies any `Anchor` and `Penalty` constraints, and then the projection.
        state: The transform's state.
        project: Takes the guarded span out of a change of the parameters.
        rank: The dimension of that span.
    """

    tx: optax.GradientTransformation
    state: optax.OptState
    project: Callable[[PyTree], PyTree] = lambda change: change
    rank: int = 0


class Guards:
    """The constraints of the requests so far, under which a federation trains.

    Args:
        model: The model that is guarded.
        like: Parameters of that model.
        constraints: By the number of its request, each constraint and the round at which it
            expires, if any.
    """

    def __init__(
        self, model: Model, like: PyTree, constraints: Mapping[int, tuple[Constraint, int | None]]
    ) -> None:
        self.constraints = constraints
        self._joined = functools.cache(
            lambda requests: _join(model, like, [constraints[number][0] for number in requests])
        )

    def expiries(self) -> list[int]:
        """The rounds at which a constraint expires."""
        return [until for _, until in self.constraints.values() if until is not None]

    def live(self, round: int) -> dict[int, tuple[Constraint, int | None]]:
        """The constraints that act in a round.

        Args:
            round: The round's number, from 0.
        """
        return {n: one for n, one in self.constraints.items() if one[1] is None or round < one[1]}

    def num_directions(self, round: int) -> int:
        """About how many directions are protected in a round.

        Args:
            round: The round's number, from 0.
        """
        constraints = [constraint for constraint, _ in self.live(round).values()]
        rows = [one.directions for one in constraints if isinstance(one, Directions)]
        rows += [one.labels for one in constraints if isinstance(one, Protected)]
        return sum(len(jax.tree.leaves(one)[0]) for one in rows)

    def during(self, round: int) -> Guard:
        """The joint guard of a round. The same constraints give the same bits.

        Args:
            round: The round's number, from 0.
        """
        return self._joined(tuple(self.live(round)))


_Built = tuple[Constraint | None, dict[str, Any]]
"""A constraint, and what the ledger says of it."""


def _ogd(request: Request, state: ServerState, change: PyTree) -> _Built:
    """Protects the outputs on a sample of the leavers' examples."""
    if request.leavers is None:
        return None, {"kind": "none"}
    leavers = request.leaving_examples()
    variant = request.options.ogd_variant
    size = optax.tree.size(state.params)
    # 200 directions, as in the OGD paper, or fewer where so many would freeze a small model.
    capacity = request.options.ogd_capacity or max(1, min(200, size // 10))
    apply_fn = _shared_outputs(request.model, state.stats)
    per_example = 1
    if variant == "all":
        outputs = jax.eval_shape(apply_fn, state.params, leavers.inputs)
        per_example = outputs.size // len(leavers.labels)
    if capacity < per_example:
        raise InputError(
            f"`ogd_variant=all` needs an `ogd_capacity` of {per_example} or more.",
            about=["ogd_variant", "ogd_capacity"],
        )
    key = sampling.request_key("guard", state.seed, request.number)
    inputs, labels = sampling.sample_examples(leavers, capacity // per_example, key)
    constraint: Constraint = Protected(state.params, state.stats, inputs, labels, variant)
    if len(labels) * per_example * size <= _MAX_STORED:
        constraint = Directions(_gradients(apply_fn, state.params, inputs, labels, variant))
    counts = {"examples": len(labels), "examples_dropped": int(leavers.sizes.sum()) - len(labels)}
    return constraint, {"variant": variant, "capacity": capacity} | counts


def _gradients(
    apply_fn: Callable[..., jax.Array], params: PyTree, inputs: PyTree, labels: Any, variant: str
) -> PyTree:
    """`ogd.output_gradients` on the host. Padding lets leavers of most sizes share a program."""
    size, padded = len(labels), padded_size(len(labels))
    inputs, labels = trees.nth((inputs, labels), np.arange(padded).clip(max=size - 1))
    found = jax.device_get(ogd.output_gradients(apply_fn, params, inputs, labels, variant))
    return jax.tree.map(lambda rows: rows[: len(rows) // padded * size].copy(), found)


def _direction(request: Request, state: ServerState, change: PyTree) -> _Built:
    """Protects the removal's own change of the parameters. It holds no example's gradient."""
    shared = _without_private_rows(request.model, jax.device_get(change))
    return Directions(jax.tree.map(lambda x: np.asarray(x)[None], shared)), {}


def _penalty(request: Request, state: ServerState, change: PyTree) -> _Built:
    """Ascends the sum of the leavers' mean losses. It holds all their examples."""
    if request.leavers is None:
        return None, {"kind": "none"}
    inputs, labels, _, sizes, *_ = request.leaving_examples()
    delta = request.options.penalty_delta
    training = request.training
    rate = delta * (training.round_lr or training.client_lr)
    rates = np.repeat(rate / np.maximum(sizes, 1), sizes).astype(np.float32)
    return Penalty(state.stats, inputs, labels, trees.grow(rates, labels.shape)), {"delta": delta}


GUARDS: dict[str, Callable[[Request, ServerState, PyTree], _Built]] = {
    "ogd": _ogd,
    "direction": _direction,
    "fedosd": lambda request, state, change: (Anchor(request.state.params), {}),
    "penalty": _penalty,
    "none": lambda *_: (None, {}),
}
"""Each takes the request, the state after the removal, and the correction."""


def _join(model: Model, params: PyTree, constraints: Sequence[Constraint]) -> Guard:
    guard = _projection(model, params, constraints)
    steering = tuple(
        constraint for constraint in constraints if isinstance(constraint, Anchor | Penalty)
    )
    if steering:
        guard = guard._replace(tx=_steering(guard.tx), state=((model, steering), guard.state))
    anchors = tuple(constraint for constraint in constraints if isinstance(constraint, Anchor))
    if anchors:
        totals_fn = jax.tree_util.Partial(_steered_totals, model, anchors)
        guard = guard._replace(state=PerClient(totals_fn, guard.state))
    return guard


def _projection(model: Model, params: PyTree, constraints: Sequence[Constraint]) -> Guard:
    stored = [
        constraint.directions for constraint in constraints if isinstance(constraint, Directions)
    ]
    unstored = [constraint for constraint in constraints if isinstance(constraint, Protected)]
    if not stored and not unstored:
        return _NO_GUARD
    tx = _UNSTORED_TX if unstored else _stored_tx(_count_rows(stored))
    state = tx.init(params)
    if stored:
        state = ogd.protect(state, _join_rows(stored))
    for constraint in unstored:
        apply_fn = _shared_outputs(model, constraint.stats)
        state = ogd.protect_examples(
            state,
            constraint.params,
            constraint.inputs,
            constraint.labels,
            constraint.variant,
            apply_fn=apply_fn,
        )
    return Guard(tx, state, lambda change: tx.update(change, state)[0], int(ogd.info(state).rank))


@functools.lru_cache(maxsize=16)
def _steering(projection: optax.GradientTransformation) -> optax.GradientTransformation:
    """Applies `Anchor` and `Penalty` constraints, which are its state, and then the projection."""

    def loss(params: PyTree, model: Model, constraint: Penalty) -> jax.Array:
        losses = model.loss_fn(
            model.bind(constraint.stats)(params, constraint.inputs), constraint.labels
        )
        return jnp.sum(constraint.rates * losses)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, PyTree]:
        model, constraints = state
        for constraint in constraints:
            if isinstance(constraint, Anchor):
                updates = _sideways(model, constraint, params, updates)
            else:
                updates = optax.tree.add(updates, jax.grad(loss)(params, model, constraint))
        return updates, state

    return optax.chain(optax.GradientTransformation(lambda params: (), update), projection)


def _steered_totals(
    model: Model, anchors: Sequence[Anchor], params: PyTree, slots: Slots
) -> aggregation.Totals:
    """The cohort's totals with equal weights, once each update is turned off the anchors' lines."""

    def steer(update: PyTree, norm: jax.Array) -> PyTree:
        for anchor in anchors:
            update = _sideways(model, anchor, params, update)
        left = optax.tree.norm(update)
        return optax.tree.scale(jnp.where(left > _ROUNDING * norm, norm / left, 0), update)

    touched = jax.tree.map(lambda seen: seen > 0, slots.touched)
    updates = jax.vmap(steer)(slots.updates, slots.norms)
    weights = jnp.float32(slots.weights > 0)
    return aggregation.sum_updates(updates, touched, weights)


def _sideways(model: Model, anchor: Anchor, params: PyTree, update: PyTree) -> PyTree:
    """An update without its part along the line from the anchor to `params`."""
    away = _without_private_rows(model, optax.tree.sub(params, anchor.params))
    length = optax.tree.vdot(away, away)
    share = optax.tree.vdot(update, away) / jnp.where(length > 0, length, 1)
    return optax.tree.add_scale(update, -share, away)


def _without_private_rows(model: Model, change: PyTree) -> PyTree:
    private = {table.path for table in model.tables if table.private}
    return trees.map_named(lambda path, leaf: leaf * (path not in private), change)


def _count_rows(stored: Sequence[PyTree]) -> int:
    """The number of stored directions, rounded up so that most requests compile nothing."""
    count = sum(len(jax.tree.leaves(directions)[0]) for directions in stored)
    step = max(64, (1 << count.bit_length()) // 8)
    return min(padded_size(count), -(-count // step) * step)


def _join_rows(stored: Sequence[PyTree]) -> PyTree:
    count = _count_rows(stored)
    return jax.tree.map(lambda *rows: trees.grow(np.concatenate(rows), (count,)), *stored)


# Cached, so that an equal guard is the same object and the round is not compiled again.
_stored_tx = functools.cache(ogd.project)
_NO_GUARD = Guard(UNGUARDED, optax.EmptyState())
# Each constraint brings the function whose outputs it protects, so this serves every model.
_UNSTORED_TX = ogd.project_examples(lambda params, inputs: inputs, capacity=np.iinfo(np.int32).max)


def _shared_outputs(model: Model, stats: PyTree) -> Callable[[PyTree, PyTree], jax.Array]:
    """The outputs as a function of all but the private rows.

    Otherwise a projection would write to a leaver's row, just reset, to hold its outputs still.
    """
    apply_fn = model.bind(stats, tuple(table for table in model.tables if table.private))
    is_text = model.loss_fn is tasks.next_token_loss
    return jax.tree_util.Partial(_log_probability, apply_fn) if is_text else apply_fn


def _log_probability(apply_fn: Callable[..., jax.Array], *args: PyTree) -> jax.Array:
    """The log-probability of each whole text, which is the only output that is protected."""
    return tasks.NEXT_TOKEN.protected_fn(apply_fn(*args), None)[0]
