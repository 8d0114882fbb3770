"""A convolution that stays a plain matrix product when clients train side by side."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn.federated import placement

# The most numbers in one example's patches.
_MOST_NUMBERS = 2**21
_LAYOUT = jax.lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, in the form that suits the platform.

    Under `vmap`, each client has its own kernel, and XLA makes that a grouped convolution. Patches
    times the kernel become a batched product instead, at the price of the patches' memory. That is
    also far quicker on a CPU. `as_model` has Flax's `Conv` layers train with this function. Dilated
    and grouped convolutions, very large ones, and those that are not of images, are left to XLA.

    Args:
        x: `[batch, height, width, channels]`.
        kernel: `[height, width, channels, features]`.
        strides: The steps down and across.
        padding: `SAME`, `VALID`, or the amounts before and after each of the two axes.
        **options: The other arguments of `jax.lax.conv_general_dilated`.

    Examples:
        >>> layer = nn.Conv(4, (3, 3), conv_general_dilated=convolve)
        >>> layer.init_with_output(jax.random.key(0), jnp.ones((1, 8, 8, 2)))[0].shape
        (1, 8, 8, 4)
    """
    options = {"dimension_numbers": _LAYOUT} | options
    dilations = [*(options.get("lhs_dilation") or ()), *(options.get("rhs_dilation") or ())]
    is_plain = options["dimension_numbers"] == _LAYOUT and set(dilations) <= {1}
    is_plain = is_plain and x.shape[-1] == kernel.shape[2]
    size = math.prod((*x.shape[1:-1], *kernel.shape[:-1])) // math.prod(strides)
    if not (placement.tactics().patches and is_plain and size <= _MOST_NUMBERS):
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)
    window = kernel.shape[:2]
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], window, strides, padding)
    edges = [(before, after, 0) for before, after in [(0, 0), *padding, (0, 0)]]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), edges)
    rows, columns = (x.shape[1 + axis] - window[axis] + 1 for axis in (0, 1))
    patches = [
        x[:, down : down + rows : strides[0], across : across + columns : strides[1]]
        for down, across in np.ndindex(window)
    ]
    matrix = kernel.reshape(-1, kernel.shape[-1])
    given = {key: options.get(key) for key in ("precision", "preferred_element_type")}
    return jnp.matmul(jnp.concatenate(patches, -1), matrix, **given)


def linen_interceptor(call_fn: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Has a Linen `Conv` use `convolve`, unless its user has chosen another function.

    Args:
        call_fn: The intercepted method.
        args: Its arguments.
        kwargs: Its keywords.
        context: Flax's `InterceptorContext`.
    """
    layer = context.module
    if isinstance(layer, nn.Conv) and layer.conv_general_dilated is None:
        # This is the bound copy that one call of `apply` uses, and not the user's own module.
        object.__setattr__(layer, "conv_general_dilated", convolve)
    return call_fn(*args, **kwargs)
