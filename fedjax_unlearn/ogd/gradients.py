"""The directions that OGD protects: gradients of a model's outputs, example by example."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn.ogd import models
from fedjax_unlearn.ogd.layout import ApplyFn, PyTree, leading_size, replicate

VARIANTS = ("all", "ave", "gtl", "margin")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProtectedOutputs:
    """Scalar outputs of a model, one for each direction to protect.

    Attributes:
        apply_fn: The model, as a `jax.tree_util.Partial`, so that bound arrays are data.
        inputs: Leaves `[n, ...]`.
        labels: `[n]`, the class of each output.
        reduction: How logits become one number: "ave", "gtl" or "margin".
    """

    apply_fn: ApplyFn
    inputs: PyTree
    labels: jax.Array
    reduction: str = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        return self.labels.shape[0]

    def take(self, index: Any) -> "ProtectedOutputs":
        """Returns some of the outputs.

        Args:
            index: `[k]` indices, or a slice.
        """
        inputs, labels = jax.tree.map(lambda x: x[index], (self.inputs, self.labels))
        return dataclasses.replace(self, inputs=inputs, labels=labels)

    def value(self, params: PyTree, example: PyTree, label: jax.Array) -> jax.Array:
        """Computes one output, by running the model on a batch of one.

        Args:
            params: The model's parameters.
            example: One row of `inputs`, without the leading axis.
            label: The scalar class whose logit is read.
        """
        logits = self.apply_fn(params, jax.tree.map(lambda x: x[None], example)).reshape(-1)
        if self.reduction == "ave":
            return logits.mean()
        is_true = jnp.arange(logits.size, dtype=label.dtype) == label
        # A traced label cannot raise. NaN gets a bad label counted; zero would hide it.
        logits *= jnp.where(is_true.any(), 1, jnp.nan).astype(logits.dtype)
        value = jnp.where(is_true, logits, 0).sum()
        if self.reduction == "margin":
            value -= jax.nn.logsumexp(jnp.where(is_true, -jnp.inf, logits))
        return value

    def gradients(self, params: PyTree) -> PyTree:
        """Returns each output's direction of steepest ascent, with leaves `[n, ...]`.

        Args:
            params: Where to take the gradients.
        """
        grads = jax.vmap(jax.grad(self.value), (None, 0, 0))(params, self.inputs, self.labels)
        return jax.tree.map(jnp.conj, grads)


def as_partial(apply_fn: ApplyFn) -> ApplyFn:
    """Wraps a model so that it can be an argument of `jit`.

    Args:
        apply_fn: A function of `(params, inputs)`, or an `nnx.Module`, which is copied in
            evaluation mode.
    """
    if models.is_nnx_module(apply_fn):
        return models.split_nnx(apply_fn)[0]
    if not callable(apply_fn):
        raise TypeError(f"apply_fn must be a function of (params, inputs), not {apply_fn!r}.")
    is_partial = isinstance(apply_fn, jax.tree_util.Partial)
    return apply_fn if is_partial else jax.tree_util.Partial(apply_fn)


def _num_classes(apply_fn: ApplyFn, params: PyTree, inputs: PyTree) -> int:
    """The model's outputs per example, after checking their form."""
    out = models.apply_to_zeros.eval_shape(apply_fn, params, inputs, 1)
    if not hasattr(out, "shape") or out.shape[:1] != (1,) or len(out.shape) > 2:
        raise ValueError(
            "apply_fn must return one array, [n, classes] or [n], but for one example it "
            f"returned {jax.tree.map(lambda x: x.shape, out)}. Wrap it to pick what to protect."
        )
    if not jnp.issubdtype(out.dtype, jnp.floating):
        raise ValueError(f"apply_fn must return real logits or values, not {out.dtype}.")
    return out.size


def _class_labels(labels: Any, size: int, num_classes: int, mask: Any) -> jax.Array:
    """Checks that there is one class index for each example."""
    if labels is None:
        raise ValueError('The variants "gtl" and "margin" need labels; "all" and "ave" do not.')
    if not isinstance(labels, jax.Array):
        labels = np.asarray(labels)
    if labels.shape not in ((size,), (size, 1)) or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"Labels must be {size} integer class indices, one for each example, "
            f"but are {labels.dtype} of shape {labels.shape}."
        )
    if mask is None and not isinstance(labels, jax.core.Tracer):
        values = np.asarray(labels)
        outside = values[(values < 0) | (values >= num_classes)]
        if outside.size:
            raise ValueError(f"Label {outside[0]} is not one of the {num_classes} classes.")
    return replicate(labels).astype(jnp.int32).reshape(size)


def outputs_to_protect(
    apply_fn: ApplyFn, params: PyTree, inputs: PyTree, labels: Any, variant: str, mask: Any = None
) -> ProtectedOutputs:
    """Checks a caller's model and examples, and lists the outputs that `variant` protects.

    Args:
        apply_fn: `(params, inputs) -> [n, classes]` or `[n]`.
        params: The model's parameters.
        inputs: Leaves `[n, ...]`.
        labels: `[n]` class indices, if the variant needs them.
        variant: One of `VARIANTS`.
        mask: If it is given, the examples include padding, whose labels may be anything.
    """
    if variant not in VARIANTS:
        raise ValueError(f"Unknown variant {variant!r}. Choose one of {VARIANTS}.")
    apply_fn = as_partial(apply_fn)
    size = leading_size(inputs, "inputs")
    inputs = jax.tree.map(replicate, inputs)
    num_classes = _num_classes(apply_fn, params, inputs)
    if size:
        models.check_examples_are_independent(apply_fn, params, inputs)
    if num_classes == 1 or variant == "ave":
        return ProtectedOutputs(apply_fn, inputs, jnp.zeros(size, jnp.int32), "ave")
    if variant == "all":
        # Protecting every logit is protecting the true one under every label.
        repeated = jax.tree.map(functools.partial(jnp.repeat, repeats=num_classes, axis=0), inputs)
        every_label = jnp.tile(jnp.arange(num_classes, dtype=jnp.int32), size)
        return ProtectedOutputs(apply_fn, repeated, every_label, "gtl")
    return ProtectedOutputs(
        apply_fn, inputs, _class_labels(labels, size, num_classes, mask), variant
    )


def at_positions(apply_fn: ApplyFn, params: PyTree, examples: PyTree) -> jax.Array:
    """Returns the model's outputs at one position of each input, or zero for padding.

    Args:
        apply_fn: The model.
        params: Its parameters.
        examples: The inputs, `[n]` positions or `None`, and `[n]` flags that are false for padding.
    """
    inputs, position, is_real = examples
    outputs = apply_fn(params, inputs)
    outputs = outputs if position is None else outputs[jnp.arange(len(is_real)), position]
    return jnp.where(is_real.reshape((-1,) + (1,) * (outputs.ndim - 1)), outputs, 0)


def examples_by_position(
    apply_fn: ApplyFn, params: PyTree, inputs: PyTree, labels: Any, mask: Any
) -> tuple[ApplyFn, PyTree, PyTree, Any]:
    """Makes each position that a mask keeps an example of its own.

    Args:
        apply_fn: `(params, inputs) -> [n, length, classes]`, `[n, classes]` or `[n]`.
        params: The model's parameters.
        inputs: Leaves `[n, ...]`.
        labels: Class indices in the shape of the mask, or `None`.
        mask: `[n]` or `[n, length]`, false for padding; or `None`.

    Returns:
        The first four arguments of `outputs_to_protect`.
    """
    apply_fn, size = as_partial(apply_fn), leading_size(inputs, "inputs")
    shape: Any = getattr(models.apply_to_zeros.eval_shape(apply_fn, params, inputs, 1), "shape", ())
    if mask is None and len(shape) != 3:
        return apply_fn, params, inputs, labels
    mask = np.ones((size, shape[1]), bool) if mask is None else mask
    xp: Any = jnp if isinstance(mask, jax.core.Tracer) else np
    mask = xp.asarray(mask) != 0
    if mask.shape != (size, *shape[1:2])[: max(mask.ndim, 1)]:
        raise ValueError(
            f"The mask has shape {mask.shape}, and the outputs {(size, *shape[1:])}. It must be "
            "[n], or [n, length] for outputs along a sequence."
        )
    if len(shape) == 3:
        mask = xp.broadcast_to(mask.reshape(size, -1), (size, shape[1]))
    # A traced mask cannot shorten an array, so what it leaves out becomes a zero direction.
    at = np.nonzero(mask if xp is np else np.ones(mask.shape))
    if labels is not None:
        if np.shape(labels) != mask.shape:
            raise ValueError(f"The labels have shape {np.shape(labels)}; expected {mask.shape}.")
        labels = jnp.where(mask[at], jnp.asarray(labels)[at], 0)
    examples = jax.tree.map(lambda x: x[at[0]], inputs), at[1] if at[1:] else None, mask[at]
    return jax.tree_util.Partial(at_positions, apply_fn), params, examples, labels


_gradients = jax.jit(ProtectedOutputs.gradients)


def output_gradients(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    labels: Any = None,
    variant: str = "gtl",
    *,
    mask: Any = None,
) -> PyTree:
    """Differentiates a model's outputs on each example, for `protect`.

    Args:
        apply_fn: `(params, inputs) -> [n, classes]` or `[n]`. With one value per example,
            every variant is that value. Or `[n, length, classes]`, where each position counts as
            an example, and the labels are `[n, length]`. A model that mixes the examples of a
            batch, as BatchNorm does in training mode, is refused.
        params: Where to take the gradients.
        inputs: An array or a pytree, with leaves `[n, ...]`.
        labels: `[n]` class indices. Only "gtl" and "margin" read them.
        variant: "all" for every logit, "ave" for their mean, "gtl" for the true class's, or
            "margin" for the true class's minus the log-sum-exp of the others.
        mask: `[n]` or `[n, length]`, false for padding, which gives no direction. With the second
            shape, `[n, length]` outputs are values along a sequence.

    Returns:
        A tree like `params` with leaves `[n, ...]`, or `[n * classes, ...]` for "all", example
        by example. Complex leaves are conjugated, so that they point uphill.

    Examples:
        >>> inputs = jnp.array([[1.0, 2.0]])
        >>> output_gradients(lambda w, x: x @ w, jnp.eye(2), inputs, jnp.array([1])).tolist()
        [[[0.0, 1.0], [0.0, 2.0]]]
    """
    examples = examples_by_position(apply_fn, params, inputs, labels, mask)
    return _gradients(outputs_to_protect(*examples, variant), params)
