"""A single damped projection off some examples' output gradients, with no state."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_unlearn.ogd import jacobian
from fedjax_unlearn.ogd.gradients import ProtectedOutputs, outputs_to_protect
from fedjax_unlearn.ogd.layout import ApplyFn, PyTree, layout_of, leading_size, locate, with_leaves

_LEAST_SHARE = 1 / 8


def project_off(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    labels: Any,
    vector: PyTree,
    *,
    variant: str = "margin",
    ridge: float | jax.Array = 1e-4,
    mask: jax.Array | None = None,
    stiffness: jax.Array | None = None,
    movement: jax.Array | None = None,
    sampled: bool = False,
) -> PyTree:
    """Computes `v - J^T (J J^T + ridge * m * I)^-1 J v`, without forming `J`.

    `J` holds the rows of `output_gradients`, and `m` is their mean squared norm. The function
    is pure and runs wholly on the device. A real example whose gradient is not finite makes
    the result NaN.

    Args:
        apply_fn: As for `output_gradients`.
        params: Where to take the gradients.
        inputs: Leaves `[n, ...]`.
        labels: `[n]` class indices, if the variant needs them.
        vector: `v`, a tree like `params`.
        variant: One of `VARIANTS`.
        ridge: The relative damping. Dependent rows need about 1e-5 or more in float32.
        mask: `[n]`, true for the real examples among padding. With none, `v` is returned.
        stiffness: `[n]` numbers `c` that soften the projection. Without a ridge the result is
            `(I + J^T diag(c) J)^-1 v`, and the projection is its limit.
        movement: One number for each row of `J`, in place of `J v`. Where `v` is too large for
            that estimate, pass how far it really moves the outputs.
        sampled: Whether the examples stand for more like them. The result can fit the
            sampled examples one by one, which it could not do for all of them, so their stiffness
            is raised to make up for that, up to 8 times.

    Examples:
        >>> inputs, vector = jnp.array([[1.0, 0.0]]), jnp.array([2.0, 4.0])
        >>> project_off(lambda w, x: x @ w, jnp.ones(2), inputs, None, vector, ridge=3.0).tolist()
        [1.5, 4.0]
    """
    if isinstance(ridge, numbers.Real) and not float(ridge) >= 0:
        raise ValueError(f"ridge must be zero or more, not {ridge}.")
    outputs = outputs_to_protect(apply_fn, params, inputs, labels, variant, mask)
    size = leading_size(inputs, "inputs")
    mask = jnp.ones(size, bool) if mask is None else jnp.asarray(mask, bool)
    if mask.shape != (size,):
        raise ValueError(f"mask must have shape ({size},), one per example, not {mask.shape}.")
    stiffness = jnp.broadcast_to(jnp.inf if stiffness is None else stiffness, (size,))
    if movement is not None and jnp.shape(movement) != (len(outputs),):
        raise ValueError(f"movement must have shape ({len(outputs)},), not {jnp.shape(movement)}.")
    if not size:
        return vector
    return _project_off(outputs, params, vector, ridge, mask, stiffness, movement, sampled)


@functools.partial(jax.jit, static_argnames="sampled")
@jacobian.precise
def _project_off(
    outputs: ProtectedOutputs,
    params: PyTree,
    vector: PyTree,
    ridge: jax.Array,
    mask: jax.Array,
    stiffness: jax.Array,
    movement: jax.Array | None,
    sampled: bool,
) -> PyTree:
    size = len(outputs)
    valid = jnp.repeat(mask, size // len(mask))
    positions = locate(layout_of(vector), params, "parameters")
    jac = jacobian.of_outputs(outputs, params, positions, jacobian.CHUNK_FLOATS // size)
    jac = jacobian.restrict(jac, valid)

    gram = jnp.zeros((size, size), jnp.float32)
    gram += jacobian.factored_gram(jac.columns, jac.columns, jnp)
    rest = jacobian.remaining_gram(jac, jac)
    if rest is not None:
        gram += rest
    mean = jnp.trace(gram) / jnp.maximum(valid.sum(), 1)
    mean = jnp.where(mean == 0, 1, mean)
    # Zero rows get a unit diagonal, so that they are harmless at any ridge.
    compliance = 1 / jnp.maximum(
        jnp.repeat(stiffness, size // len(mask)).astype(gram.dtype) * mean.real, 1e-20
    )
    if sampled:
        compliance *= _share_resisting(gram / mean, compliance, valid)
    damping = jnp.where(jnp.diag(gram) == 0, 1, ridge + compliance).astype(gram.dtype)
    factor = jax.scipy.linalg.cho_factor(gram / mean + jnp.diag(damping))

    leaves = jax.tree.leaves(vector)
    real = [jacobian.to_real(leaf) for leaf in leaves]
    if movement is None:
        movement = jacobian.dot(jac, dict(enumerate(real)))
    weights = jax.scipy.linalg.cho_solve(factor, jnp.where(valid, movement, 0) / mean)
    real = jacobian.subtract(jac, weights, real)
    return with_leaves(vector, list(map(jacobian.from_real, real, leaves)))


def _share_resisting(gram: jax.Array, compliance: jax.Array, valid: jax.Array) -> jax.Array:
    """The share of a sample's stiffness that also holds examples outside the sample still.

    As in ridge regression, an example of leverage h counts `1 - h` times. The share is the mean of
    `1 - h`, weighted by stiffness. Raising the stiffness changes h, so this iterates to a fixed
    point.
    """
    stiffness = valid / jnp.maximum(compliance, 1e-12)
    root = jnp.sqrt(stiffness)
    values, vectors = jnp.linalg.eigh(root[:, None] * gram * root)
    weights = stiffness @ jnp.square(vectors) / jnp.maximum(stiffness.sum(), 1e-30)
    share = jnp.ones(())
    for _ in range(3):
        share = jnp.maximum(weights @ (share / (share + jnp.maximum(values, 0))), _LEAST_SHARE)
    return share.astype(compliance.dtype)
