"""The `residual` method, which subtracts what remains of the leavers' updates in the model."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn import ogd
from fedjax_unlearn._internal import hashing, tasks, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model, ServerState, aggregation, optimizers, records
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import server_step
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.replay import Residual
from fedjax_unlearn.unlearning.request import Request

_RIDGE = 1e-4
# A step looks at this many times the examples that it protects, and keeps those that curve most.
_CANDIDATES = 3
_EXAMPLES_FOR_RATE = 1024
# A table's mean rate of decay overstates it, since what lasts lies in its slow directions.
_ROW_DECAY = 0.7


class _Summary(NamedTuple):
    """The rounds so far, from the leavers' first on.

    Attributes:
        first: The number of the leavers' first round.
        effect: The last round's residual, or `None`.
        total: The sum of the rounds' residuals.
        duration: The number of rounds, each weighed by its learning rate over the first round's
            rate.
        exposure: For each table, `[rows]`, the sum of the rates at which retained clients moved a
            row.
        last: The last round.
    """

    first: int
    effect: PyTree | None
    total: PyTree
    duration: float
    exposure: dict[str, np.ndarray]
    last: RoundRecord


@factory
def residual(
    steps: int = 16,
    settle_steps: int = 10,
    examples: int = 200,
    stiffness: float = 1.0,
    last_rounds: int = 4,
    most_steps: int = 256,
) -> Method:
    """Subtracts all rounds' residuals, less what the retained clients have undone.

    The method is our own. Round t moved the model by `δ_t` more than it would have without the
    leavers, and the retained clients made that decay wherever their loss curves. So the distance to
    the retrained model obeys `d ← (I − ηH)·d + δ_t`, for a round's learning rate η and the
    curvature H.

    The method goes through the history, adds each residual to d, and takes an implicit step before
    the next: `d ← (I + τG)⁻¹ d`. G is the Gauss-Newton matrix of the loss on one retained client's
    examples, and τ is the training time since the last step. This softens the projection of
    Farajtabar et al., "Orthogonal Gradient Descent for Continual Learning", where the loss is flat.
    Embedding rows decay at rates of their own, which one extra round measures. The last rounds are
    then run again from `w − d`, which gives the result.

    Args:
        steps: The fewest steps. Leavers that took part in more rounds get more.
        settle_steps: Further steps that add nothing.
        examples: The most examples of a client that one step protects.
        stiffness: Multiplies τ. More of it removes less.
        last_rounds: The rounds that are run again.
        most_steps: About the most steps that leavers in many rounds get.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(residual()))
        C1's loss: 1.11 -> 1.89 (retrained: 2.06)
    """
    if min(steps, most_steps, examples) < 1 or not stiffness > 0:
        raise InputError("steps, most_steps, examples and stiffness must be above 0.")
    if min(settle_steps, last_rounds) < 0:
        raise InputError("settle_steps and last_rounds must be 0 or more.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        last: collections.deque[Residual] = collections.deque(maxlen=last_rounds)
        stepper = _Stepper(request, examples)
        summaries = _summarize(_hold_back(request.residuals, last), request)
        change = _follow(estimate(summaries, stepper, state, request), last, state, request)
        info: dict[str, float] = {
            "visits": stepper.num_steps,
            "example_gradients": stepper.num_gradients,
            "messages": 2 * stepper.num_steps,
        }
        return state._replace(params=trees.add_scaled(state.params, -1.0, change)), info

    def estimate(
        summaries: Iterable[_Summary], stepper: _Stepper, state: ServerState, request: Request
    ) -> PyTree:
        change = jax.device_put(trees.zeros(state.params))
        summary = None
        rate = request.training.round_lr or 0.0
        next_measure = 0
        # The rounds since the last step: their number, and their duration.
        waited = duration = 0.0

        def step(summary: _Summary) -> None:
            nonlocal change, rate, next_measure, waited, duration
            # An adaptive optimizer's rate changes, ever more slowly.
            if not request.training.round_lr and stepper.num_steps >= next_measure:
                rate = _measure_rate(summary, state, request)
                next_measure = 4 * next_measure or 4
            change = stepper.step(change, summary.last, stiffness * rate * duration)
            waited = duration = 0.0

        for summary in summaries:
            span = max(int(state.round) - last_rounds - summary.first, 1)
            if summary.effect is not None and waited * most_steps >= span:
                step(summary)
            parts = math.ceil(steps / span)
            for _ in range(parts):
                if summary.effect is not None:
                    change = trees.add_scaled(change, 1 / parts, summary.effect)
                waited += 1 / parts
                duration += request.training.pace(summary.last.round) / parts
                if waited * steps >= span or parts > 1:
                    step(summary)
        if summary is None:
            return change
        if waited:
            step(summary)
        usual = summary.duration / max(stepper.num_steps, 1)
        for _ in range(settle_steps):
            change = stepper.step(change, summary.last, stiffness * rate * usual)
        return _decay_rows(change, summary, state, request) if request.model.tables else change

    return Method(remove, history="joined", resets_rows=True, takes_text=False)


def _summarize(residuals: Iterable[Residual], request: Request) -> Iterator[_Summary]:
    """Yields the summary after each round."""
    summary = None
    for record, effect, *_ in residuals:
        if summary is None:
            zeros = dict.fromkeys(record.totals.row_counts, np.zeros(1))
            summary = _Summary(record.round, None, trees.zeros(record.params), 0.0, zeros, record)
        decay = request.training.pace(record.round)
        rates = _row_rates(record, request.model)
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
    gain = training.server_gain / max(training.client_pace(last.round), 1e-30)
    return jax.tree.map(lambda x: gain * x, _aggregate_gain(change, last, state, request))


def _measure_rate(summary: _Summary, state: ServerState, request: Request) -> float:
    """A round's learning rate under an adaptive optimizer: its push back over the curvature."""
    model, last = request.model, summary.last
    probe = trees.add_scaled(trees.zeros(last.params), 1 / (summary.duration or 1), summary.total)
    force = trees.ravel(probe) @ trees.ravel(_push_back(probe, last, state, request))
    inputs, labels = sampling.sample_examples(
        request.retained.clients, _EXAMPLES_FOR_RATE, request.key
    )
    apply_fn = model.bind(last.stats)
    slope_fn = jax.grad(lambda x: model.loss_fn(x, jnp.asarray(labels)).mean())
    one, other = (apply_fn(trees.add_scaled(last.params, -x, probe), inputs) for x in (0.0, 1.0))
    curvature = float(jnp.vdot(slope_fn(one) - slope_fn(other), one - other))
    return abs(float(force)) / max(curvature, 1e-30)


def _decay_rows(change: PyTree, summary: _Summary, state: ServerState, request: Request) -> PyTree:
    """Shrinks each table row's change by how much training pushed back on it.

    If a table gives back a share κ of its change per unit of rate, a row with exposure e has kept
    `(1 − exp(−κe)) / κe` of a steady push.
    """
    last, model = summary.last, request.model
    forces = trees.flatten(_push_back(change, last, state, request))
    leaves = trees.flatten(jax.device_get(change))
    decayed = {}
    for path, rates in _row_rates(last, model).items():
        rows = leaves[path]
        force = np.vdot(rows, forces[path])
        size = np.sum(rates * np.square(rows).T)
        decay = np.maximum(_ROW_DECAY * force / (size or np.inf) * summary.exposure[path], 1e-9)
        decayed[path] = (rows.T * (-np.expm1(-decay) / decay)).T.astype(rows.dtype)
    return trees.replace(change, decayed)


def _hold_back(
    residuals: Iterable[Residual], last: collections.deque[Residual]
) -> Iterator[Residual]:
    """Of the rounds from the leavers' first on, yields all but those that end up in `last`."""
    started = False
    for residual in residuals:
        started = started or residual.effect is not None
        if started:
            if len(last) == last.maxlen:
                yield last[0] if last else residual
            last.append(residual)


def _aggregate_gain(
    change: PyTree, record: RoundRecord, state: ServerState, request: Request
) -> PyTree:
    """What a round's aggregate gains if it starts from its stored model minus `change`."""
    group = request.retained
    cohort = records.find(record, group.clients)
    keep = records.subsets(record, group.clients)

    def aggregate(params: PyTree) -> PyTree:
        then = state._replace(params=params, stats=record.stats, round=record.round)
        is_stored = params is record.params and record.work is None and not record.estimated
        is_stored &= request.history.repeats
        done = record if is_stored else group.train(then, cohort, keep=keep, updates=False)
        return aggregation.aggregate(done.totals, request.model.tables)

    moved = aggregate(trees.add_scaled(record.params, -1.0, change))
    return jax.device_get(trees.add_scaled(moved, -1.0, aggregate(record.params)))


def _follow(
    change: PyTree, rounds: Sequence[Residual], state: ServerState, request: Request
) -> PyTree:
    """Carries the distance to the retrained model through these rounds, with their cohorts.

    The server's optimizer is linear, so it takes differences of aggregates to those of models.
    """
    server = request.retained.federation.recipe.server_optimizer
    nothing = trees.zeros(change)
    opt_state = fresh = server.init(nothing)
    for _ in range(rounds[0].record.round if rounds and jax.tree.leaves(fresh) else 0):
        _, opt_state = server_step(server, nothing, opt_state, nothing)  # Advances a schedule.
    for record, effect, _, gain in rounds:
        if record.round in request.history.optimizer_resets:
            opt_state = optimizers.reset(opt_state, fresh)
        difference = trees.add_scaled(
            nothing, -1.0, _aggregate_gain(change, record, state, request)
        )
        if effect is not None and gain:
            difference = trees.add_scaled(difference, 1 / gain, effect)
        change, opt_state = server_step(server, change, opt_state, difference)
    return change


class _Stepper:
    """Takes implicit steps at clients in turn, and counts them and their example gradients."""

    def __init__(self, request: Request, examples: int) -> None:
        self._model = request.model
        self._clients = request.retained.clients
        self._sampler = sampling.RoundRobin(self._clients, request.key)
        largest = 1 << int(self._clients.sizes.max() - 1).bit_length()
        self._width = min(examples, largest)
        self._seen = min(_CANDIDATES * examples, largest)
        self._key = jax.random.key_data(request.key).tolist()
        self.num_steps = self.num_gradients = 0

    def step(self, change: PyTree, record: RoundRecord, time: float) -> PyTree:
        """`(I + time · G)⁻¹ change`, with the Gauss-Newton matrix of a client of that round."""
        if not len(record.cohort):
            return change
        (client,) = self._sampler.take(record, 1)
        size, seen = self._clients.sizes[client], self._seen
        positions = hashing.permutation(size, *self._key, self.num_steps)[:seen]
        batch = self._clients.read(self._clients.offsets[client] + np.resize(positions, seen))
        times = np.float32(time / len(positions)) * (np.arange(seen) < len(positions))
        self.num_steps += 1
        self.num_gradients += min(int(size), self._width)
        return implicit_step(
            self._model, self._width, record.params, record.stats, batch, times, change
        )


@functools.partial(jax.jit, static_argnames="width")
def implicit_step(
    model: Model,
    width: int,
    params: PyTree,
    stats: PyTree,
    batch: Any,
    times: jax.Array,
    change: PyTree,
) -> PyTree:
    """One implicit step of `residual`: `(I + τG)⁻¹ change`.

    Args:
        model: The model.
        width: How many examples the step uses: those of the batch whose loss curves most.
        params: The stored model of the round.
        stats: The model's running statistics, or `None`.
        batch: `(inputs, labels)`, with `[n, ...]` leaves.
        times: `[n]`, τ for each example's loss, and 0 for padding.
        change: The distance to the retrained model so far, a tree like the parameters.
    """
    # Tables decay apart from this, so their change is no part of the movement.
    paths = {table.path for table in model.tables}
    dense = trees.map_named(lambda path, leaf: leaf * (path not in paths), change)
    before, midway, after = (trees.add_scaled(params, -x, dense) for x in (0, 0.5, 1))
    apply_fn = model.bind(stats, model.tables)
    (inputs, labels) = batch
    outputs = [apply_fn(at, inputs).astype(jnp.float32) for at in (before, after)]
    movement, curvature = _curvature(model, outputs[0], outputs[1], labels)
    stiffness = times * curvature
    kept, at = jax.lax.top_k(stiffness, width)
    kept *= stiffness.sum() / jnp.maximum(kept.sum(), 1e-30)
    return ogd.project_off(
        apply_fn,
        midway,
        trees.nth(inputs, at),
        labels[at],
        change,
        ridge=_RIDGE,
        mask=kept > 0,
        stiffness=kept,
        movement=movement[at],
        sampled=True,
    )


def _curvature(
    model: Model, outputs: jax.Array, moved: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`[n]` each: how far the protected output moved, and the loss's mean curvature on the way."""
    task = tasks.task_of(labels)
    (one, direction), (other, _) = (task.protected_fn(x, labels) for x in (outputs, moved))
    if one.size != len(labels) or (task.has_classes and outputs.size == len(labels)):
        raise InputError(
            "`method=residual` needs one value or one logit a class for each example, and the "
            f"model gives {list(outputs.shape[1:])}. Use `method=coupled`.",
            about=["method"],
        )
    slope_fn = jax.grad(lambda to: model.loss_fn(outputs + (to - one) * direction, labels).sum())
    local = jax.jvp(slope_fn, (one,), (jnp.ones_like(one),))[1]
    # Halfway it could look flat, though the change carries an example across the boundary.
    secant = (slope_fn(other) - slope_fn(one)) / (other - one)
    curvature = jnp.where(jnp.abs(other - one) > 0.01 * (1 + jnp.abs(one)), secant, local)
    return (one - other).reshape(-1), jnp.abs(jnp.nan_to_num(curvature)).reshape(-1)
