"""Fine-tuning, NoT, PUF and FedQUIT, which end in ordinary rounds of the retained clients.

All but fine-tuning first damage what the model knows of the leavers. The recovery rounds then
restore its accuracy on everybody else. None of these methods needs a history.
"""

import fnmatch
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn._internal import tasks, trees
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model, ServerState, aggregation, optimizers, schedule, selector
from fedjax_unlearn.federated.backend import GuardSchedule
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request
from fedjax_unlearn.unlearning.sampling import Batch

_SPECIAL_SCALE, _REGULAR_SCALE = 2.0, 20.0
# The papers train until accuracy is back, which takes a test set. We train this many by default.
_RECOVERY_ROUNDS = 10


@factory
def finetune(rounds: int = _RECOVERY_ROUNDS) -> Method:
    """Trains on without the leavers, and relies on the model to forget them by itself.

    The usual baseline, as in Kurmanji et al., "Towards Unbounded Machine Unlearning". Here each
    step is a round of the federation's own training, `w ← w + A(R)` under FedAvg, for the aggregate
    `A(R)` of the retained clients' updates. The run's count of rounds stays as it is.

    Args:
        rounds: Rounds of the retained clients.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(finetune(rounds=3)))
        C1's loss: 1.11 -> 1.54 (retrained: 2.06)
    """
    if rounds < 1:
        raise InputError(f"rounds is {rounds}; it must be at least 1.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        return recover(state, request, rounds), {}

    return Method(remove)


@factory
def negate(layer: str | None = None, recovery_rounds: int = _RECOVERY_ROUNDS) -> Method:
    """Multiplies the first layer's weights by −1, and then trains on the retained clients.

    Khalil et al., "NoT: Federated Unlearning via Weight Negation": `W₁ ← −W₁`. It needs neither a
    history nor the leavers' examples. We know of no code by its authors, and leave the bias alone,
    as Mora's version does. The first layer is the first trained matrix, kernel or embedding table
    that the forward pass uses.

    Args:
        layer: A glob for the paths of the leaves to negate; the first layer if not given.
        recovery_rounds: Rounds of the retained clients that follow.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(negate(recovery_rounds=20)))
        C1's loss: 1.11 -> 2.62 (retrained: 2.06)
    """
    require_rounds(recovery_rounds)

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        leaves = trees.flatten(jax.device_get(state.params))
        if layer is None and not request.retained.federation.backend.holds_examples:
            raise InputError("Finding the first layer takes an example. Give `negate_layer`.")
        if layer is None:
            inputs, _ = request.retained.clients.read(np.zeros(1, int))
            paths = [first_layer(request.model, state.params, state.stats, inputs)]
        else:
            paths = fnmatch.filter(leaves, layer)
        if not paths:
            raise InputError(
                f"`negate_layer={layer}` matches no trained parameter. They are "
                f"{name_some(leaves)}."
            )
        params = trees.replace(state.params, {path: -leaves[path] for path in paths})
        return recover(state._replace(params=params), request, recovery_rounds), {}

    return Method(remove)


def first_layer(model: Model, params: PyTree, stats: PyTree, inputs: PyTree) -> str:
    """The path of the first matrix that the forward pass uses or, without any, the first leaf.

    A tree's own order is that of the names, in which LeNet's dense layers precede its convolutions.

    Args:
        model: The model.
        params: The model's parameters.
        stats: The model's running statistics, or `None`.
        inputs: A batch, with `[n, ...]` leaves.
    """
    jaxpr = _forward.trace(params, model, stats, inputs).jaxpr.jaxpr
    leaves = trees.flatten(params)
    paths = dict(zip(map(id, jaxpr.invars), leaves, strict=False))
    used = [paths[id(one)] for eqn in jaxpr.eqns for one in eqn.invars if id(one) in paths]
    return min([*used, *leaves], key=lambda path: leaves[path].ndim < 2)


@jax.jit
def _forward(params: PyTree, model: Model, stats: PyTree, inputs: PyTree) -> jax.Array:
    return model.bind(stats)(params, inputs)


@factory
def puf(
    scale: float | None = None, regular: bool = False, recovery_rounds: int = _RECOVERY_ROUNDS
) -> Method:
    """Subtracts a multiple of the leavers' next update, and then trains on the retained clients.

    Mora et al., "Federated Unlearning Made Practical: Seamless Integration via Negated
    Pseudo-Gradients". In a special round only the leavers U train: `w ← w − η·Σ_U n_k Δ_k / n_U`.
    In a regular one a cohort R of the others does too:
    `w ← w + (Σ_R n_k Δ_k − η·Σ_U n_k Δ_k) / (n_R + n_U)`. We weigh clients, and average embedding
    rows, as the federation does. This one step does not pass through the server's optimizer.

    Args:
        scale: η; if not given, the authors' 2 for a special round, or 20 for a regular one of ten.
        regular: Whether retained clients train in the same round.
        recovery_rounds: Rounds of the retained clients that follow.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(puf(scale=0.5, recovery_rounds=1)))
        C1's loss: 1.11 -> 1.75 (retrained: 2.06)
    """
    if scale is not None and not 0 < scale < math.inf:
        raise InputError(f"scale is {scale}; it must be above 0.")
    require_rounds(recovery_rounds)
    rate = scale or (_REGULAR_SCALE if regular else _SPECIAL_SCALE)

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        leavers, retained = request.leavers, request.retained
        assert leavers is not None
        now = state._replace(seed=sampling.seed_of(request.key))
        own = leavers.train(now, leavers.indices, updates=False).totals
        totals = own._replace(updates=jax.tree.map(lambda x: -rate * x, own.updates))
        if regular:
            (cohort,) = retained.federation.cohorts(now.seed, [int(now.round)])
            totals = jax.tree.map(np.add, totals, retained.train(now, cohort, updates=False).totals)
        step = aggregation.aggregate(totals, request.model.tables)
        moved = state._replace(params=trees.add_scaled(state.params, 1.0, step))
        return recover(moved, request, recovery_rounds), {}

    return Method(remove, needs_leavers=True)


@factory
def fedquit(
    lr: float = 1e-4, epochs: int = 1, batch_size: int = 32, recovery_rounds: int = _RECOVERY_ROUNDS
) -> Method:
    """Distils a teacher that gives the true class its least logit, on the leavers' examples.

    Mora et al., "FedQUIT: On-Device Federated Unlearning via a Quasi-Competent Virtual Teacher".
    With `z` the logits of the model before the request and `z_y ← min_c z_c`, Adam minimises
    `KL(softmax(z) ‖ softmax(f(x; w)))`. Rounds of the retained clients follow. We pool several
    leavers' examples, and run the model without dropout. It needs classes.

    Args:
        lr: Adam's learning rate.
        epochs: Passes over the leavers' examples.
        batch_size: Examples in a step.
        recovery_rounds: Rounds of the retained clients that follow.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(fedquit(lr=0.05, recovery_rounds=1)))
        C1's loss: 1.11 -> 1.45 (retrained: 2.06)
    """
    if not 0 < lr < math.inf or min(epochs, batch_size) < 1:
        raise InputError("lr must be above 0, and epochs and batch_size at least 1.")
    require_rounds(recovery_rounds)

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        leavers = request.leaving_examples()
        teacher = state.params
        if not tasks.task_of(request.retained.clients.labels).has_classes:
            raise InputError(
                "`method=fedquit` needs classes, and this is regression. Use another method.",
                about=["method"],
            )
        size = int(leavers.sizes.sum())
        steps = epochs * schedule.num_batches(size, batch_size)
        carry = teacher, optax.adam(lr).init(teacher)
        for batch in itertools.islice(sampling.batches(leavers, batch_size, request.key), steps):
            carry = _distillation_step(request.model, state.stats, teacher, lr, carry, batch)
        state = recover(state._replace(params=carry[0]), request, recovery_rounds)
        return state, {"example_gradients": epochs * size, "messages": 2}

    return Method(remove, needs_leavers=True, takes_text=False)


@jax.jit
def _distillation_step(
    model: Model, stats: PyTree, teacher: PyTree, lr: float, carry: PyTree, batch: Batch
) -> tuple[PyTree, optax.OptState]:
    (params, opt_state) = carry
    apply_fn = model.bind(stats)
    logits = apply_fn(teacher, batch.inputs)
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(
            "`method=fedquit` needs one logit a class for each example, and the model gives "
            f"outputs of shape {list(logits.shape)}. Use another method.",
            about=["method"],
        )
    is_true = jax.nn.one_hot(batch.labels, logits.shape[1], dtype=bool)
    targets = jax.nn.softmax(jnp.where(is_true, logits.min(1, keepdims=True), logits))

    def loss(params: PyTree) -> jax.Array:
        # The cross-entropy is the KL divergence plus the teacher's entropy, which is constant.
        losses = optax.softmax_cross_entropy(apply_fn(params, batch.inputs), targets)
        return jnp.mean(losses, where=batch.mask)

    updates, opt_state = optax.adam(lr).update(jax.grad(loss)(params), opt_state)
    return optax.apply_updates(params, updates), opt_state


def require_rounds(rounds: int) -> None:
    """Refuses a negative number of recovery rounds.

    Args:
        rounds: A method's `recovery_rounds`.
    """
    if rounds < 0:
        raise InputError(f"recovery_rounds is {rounds}; it must be 0 or more.")


def recover(
    state: ServerState, request: Request, rounds: int, guards: GuardSchedule | None = None
) -> ServerState:
    """Trains ordinary rounds of the retained clients, and gives the state their parameters.

    The rounds are part of the request. They count towards its cost, draw cohorts and batches of
    their own, and are neither counted among the run's rounds nor kept in its history. The server's
    optimizer starts afresh, since its momentum holds the leavers.

    Args:
        state: The state after the method's own step.
        request: The request.
        rounds: The number of recovery rounds.
        guards: Guards for these rounds, in place of the federation's.
    """
    if not rounds:
        return state
    retained = request.retained
    start = state._replace(
        seed=sampling.seed_of(request.key, "recovery"),
        opt_state=optimizers.reset(state.opt_state, request.training.initial.opt_state),
        selectors=selector.without(request.state.selectors, request.forget_set.ids),
    )
    federation = retained.federation.replace(guards=guards) if guards else retained.federation
    for step in federation.rounds(start, int(state.round) + rounds):
        retained.count(step.sizes)
    return state._replace(params=step.after.params)
