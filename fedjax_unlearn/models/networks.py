"""Networks for arrays and images."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

_MAX_BANDED_WIDTH = 40


class MLP(nn.Module):
    """Dense ReLU layers on the flattened input. Without `hidden` layers it is a linear model."""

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

    For a narrow image it is one product with a banded matrix. That does more arithmetic, but on a
    CPU the gradients of XLA's convolution take several times as long.
    """

    features: int
    padding: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size, height, width, channels = x.shape
        kernel = self.param(
            "kernel", nn.initializers.lecun_normal(), (5, 5, channels, self.features)
        )
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if width > _MAX_BANDED_WIDTH:
            layout = ("NHWC", "HWIO", "NHWC")
            y = jax.lax.conv_general_dilated(
                x, kernel, (1, 1), self.padding, dimension_numbers=layout
            )
            return nn.max_pool(y, (2, 2), (2, 2)) + bias

        # A row of blocks reads six rows of the image, and gives each corner of each block.
        edge = 2 if self.padding == "SAME" else 0
        num_rows, num_columns = (height + 2 * edge - 4) // 2, (width + 2 * edge - 4) // 2
        x = jnp.pad(x.reshape(size, height, -1), ((0, 0), (edge, edge), (0, 0)))
        x = x[:, : 2 * num_rows + 4].reshape(size, num_rows + 2, -1)
        starts = np.arange(2)[:, None] + 2 * np.arange(num_columns) - edge
        taps = np.arange(width)[:, None, None] - starts == np.arange(5)[:, None, None, None]
        band = jnp.einsum(
            "ijco,jwbv->iwcbvo", kernel, taps.astype(kernel.dtype), precision="highest"
        )
        band = band.reshape(5 * width * channels, -1)
        rows = jnp.concatenate([x[:, shift : shift + num_rows] for shift in range(3)], -1)
        rows = rows.reshape(size * num_rows, -1)
        y = jnp.maximum(rows[:, : len(band)] @ band, rows[:, -len(band) :] @ band)
        return jnp.maximum(*jnp.split(y, 2, -1)).reshape(size, num_rows, num_columns, -1) + bias


class LeNet(nn.Module):
    """LeNet-5 with ReLU and max pooling, for images with or without a channel axis."""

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
    """ResNet-18 for small images, with GroupNorm, which needs no statistics across a batch."""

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
