"""Networks for arrays and images."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn.models.convolutions import convolve


class MLP(nn.Module):
    """Dense ReLU layers on the flattened input. Without `hidden` layers it is a linear model.

    Attributes:
        num_outputs: The number of classes, or 1 for regression.
        hidden: The width of each hidden layer.

    Examples:
        >>> logits, _ = MLP(3, hidden=(4,)).init_with_output(jax.random.key(0), jnp.ones((2, 5)))
        >>> logits.shape
        (2, 3)
    """

    num_outputs: int
    hidden: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.num_outputs)(x)


class PooledConv(nn.Module):
    """A 5 by 5 convolution, and then the maximum over 2 by 2 blocks.

    On a CPU it is one matrix product, from a block's 6 by 6 patch to its four outputs. That does
    more arithmetic, but the gradients of XLA's convolution take several times as long there.
    """

    features: int
    padding: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size = len(x)
        channels = x.shape[-1]
        kernel = self.param(
            "kernel", nn.initializers.lecun_normal(), (5, 5, channels, self.features)
        )
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        edge = 2 if self.padding == "SAME" else 0
        x = jnp.pad(x, ((0, 0), (edge, edge), (edge, edge), (0, 0)))
        num_rows = x.shape[1] // 2 - 2
        num_columns = x.shape[2] // 2 - 2
        x = x[:, : 2 * num_rows + 4, : 2 * num_columns + 4]
        if jax.default_backend() != "cpu":
            y = convolve(x.astype(kernel.dtype), kernel, (1, 1), "VALID")
            # The gradient of a pooling window has no deterministic kernel on a GPU.
            return y.reshape(size, num_rows, 2, num_columns, 2, -1).max((2, 4)) + bias

        shifted = [
            jnp.pad(kernel, ((down, 1 - down), (right, 1 - right), (0, 0), (0, 0)))
            for down, right in np.ndindex(2, 2)
        ]
        band = jnp.moveaxis(jnp.stack(shifted), -1, 1).reshape(4 * self.features, -1)
        y = (band @ _patches(x.swapaxes(0, 3))).reshape(4, self.features, -1)
        # This is `y.max(0)`. XLA shares a reduction among threads, at a loss when all are busy.
        is_largest = y.argmax(0) == np.arange(4)[:, None, None]
        y = sum(jnp.unstack(jnp.where(is_largest, y, 0)), bias[:, None])
        return y.reshape(self.features, num_rows, num_columns, size).swapaxes(0, 3)


def _patches(x: jax.Array) -> jax.Array:
    """Every other 6 by 6 patch of `[channels, height, width, batch]` images, as a column each.

    With the batch last, and even pixels apart from odd ones, every copy moves long runs of memory.
    """
    channels, height, width, size = x.shape
    x = jnp.stack(jnp.unstack(x.reshape(channels, height, width // 2, 2, size), axis=3))
    x = jnp.stack(jnp.unstack(x.reshape(2 * channels, height // 2, 2, width // 2 * size), axis=2))
    row = (width // 2 - 2) * size
    x = jnp.concatenate([x[..., at * size : at * size + row] for at in range(3)], 1)
    x = x.reshape(12 * channels, height // 2 * row)
    return jnp.concatenate([x[:, at * row : (at + height // 2 - 2) * row] for at in range(3)])


class LeNet(nn.Module):
    """LeNet-5 with ReLU and max pooling, for images with or without a channel axis.

    Attributes:
        num_outputs: The number of classes, or 1 for regression.

    Examples:
        >>> images = jnp.ones((2, 28, 28))
        >>> logits, _ = jax.eval_shape(LeNet(10).init_with_output, jax.random.key(0), images)
        >>> logits.shape
        (2, 10)
    """

    num_outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x[..., None] if x.ndim == 3 else x
        for features, padding in ((6, "SAME"), (16, "VALID")):
            # Small images, such as the digits, have no border to spare.
            padding = padding if min(x.shape[1:3]) >= 10 else "SAME"
            x = nn.relu(PooledConv(features, padding)(x))
        return MLP(self.num_outputs, (120, 84))(x)


class ResNet18(nn.Module):
    """ResNet-18 for small images, with GroupNorm, which needs no statistics across a batch.

    Attributes:
        num_outputs: The number of classes, or 1 for regression.

    Examples:
        >>> variables = jax.eval_shape(ResNet18(10).init, jax.random.key(0), jnp.ones((1, 8, 8, 3)))
        >>> sum(leaf.size for leaf in jax.tree.leaves(variables))
        11173962
    """

    num_outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, features: int, size: int, stride: int) -> jax.Array:
            return nn.GroupNorm(2)(nn.Conv(features, (size, size), stride, use_bias=False)(x))

        x = nn.relu(layer(x[..., None] if x.ndim == 3 else x, 64, 3, 1))
        for features in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = 1 if features == x.shape[-1] else 2
            branch = layer(nn.relu(layer(x, features, 3, stride)), features, 3, 1)
            x = nn.relu(branch + (x if stride == 1 else layer(x, features, 1, stride)))
        return nn.Dense(self.num_outputs)(x.mean((1, 2)))
