"""Runs a Flax module in training or evaluation mode, on batches that may be padded.

BatchNorm layers treat a padded batch as the short batch that it is, so padding stays out of the
moments. The variance of a few examples is too small, and that of one example is zero, so the
running variance is corrected to what a full batch would be expected to give.
"""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_unlearn._internal.errors import InputError

# The usual names of the argument that sets a module's mode, and their values in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def mode_arguments(module: Any, train: bool) -> dict[str, Any]:
    """Gives the keyword arguments that put a module in training or evaluation mode.

    Args:
        module: A Linen or NNX module.
        train: Whether the mode is training.
    """
    names = inspect.signature(module.__call__).parameters
    return {name: value == train for name, value in _MODE_ARGUMENTS.items() if name in names}


def linen_interceptor(mask: jax.Array) -> Callable[..., Any]:
    """Makes the argument of `nn.intercept_methods` that masks every BatchNorm layer.

    Args:
        mask: `[n]`, false for the batch's padding.
    """

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer: Any = context.module
        if not isinstance(context.module, nn.BatchNorm) or context.method_name != "__call__":
            return call(*args, **kwargs)
        x = args[0] if args else kwargs["x"]
        old = layer.get_variable("batch_stats", "var")
        outputs = call(*args, **_with_mask(mask, x, kwargs))
        new = layer.get_variable("batch_stats", "var")
        if new is not old and old is not None:
            layer.put_variable("batch_stats", "var", _variance(old, new, layer.momentum, mask, x))
        return outputs

    return intercept


def nnx_subclass(base: Any, mask: jax.Array) -> type:
    """Makes a masked class for a copy's BatchNorm layer, since NNX has no interceptors.

    Args:
        base: The layer's own class.
        mask: `[n]`, false for the batch's padding.
    """

    def call(self: Any, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        old = self.var.get_value()
        outputs = base.__call__(self, x, *args, **_with_mask(mask, x, kwargs))
        new = self.var.get_value()
        if new is not old:
            self.var[...] = _variance(old, new, self.momentum, mask, x)
        return outputs

    return type(base.__name__, (base,), {"__call__": call})


def _with_mask(mask: jax.Array, x: jax.Array, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Adds the batch's mask to the arguments of a BatchNorm, whose first axis is the batch."""
    if len(x) % len(mask):
        raise InputError(f"BatchNorm got shape {x.shape}; its first axis must be the batch.")
    mask = jnp.repeat(mask, len(x) // len(mask)).reshape((-1,) + (1,) * (x.ndim - 1))
    own = kwargs.get("mask")
    return kwargs | {"mask": jnp.broadcast_to(mask if own is None else mask & own, x.shape)}


def _variance(
    old: jax.Array, new: jax.Array, momentum: float, mask: jax.Array, x: jax.Array
) -> jax.Array:
    """The running variance, with Bessel's correction from the real values to a full batch's."""
    full = x.size // old.size
    count = (mask.sum() * (full // len(mask))).astype(jnp.float32)
    gain = (count / jnp.maximum(count - 1, 1) * (full - 1) / full).astype(new.dtype)
    corrected = momentum * old + gain * (new - momentum * old)
    return jnp.where(count <= 1, old, jnp.where(mask.all(), new, corrected))
