"""Networks for arrays and images."""

import flax.linen as nn
import jax
import jax.numpy as jnp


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

    On a CPU it multiplies patches of the image by a banded matrix. That does more arithmetic, but
    the gradients of XLA's convolution take several times as long there.
    """

    features: int
    padding: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size, channels = len(x), x.shape[-1]
        kernel = self.param(
            "kernel", nn.initializers.lecun_normal(), (5, 5, channels, self.features)
        )
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        edge = 2 if self.padding == "SAME" else 0
        x = jnp.pad(x, ((0, 0), (edge, edge), (edge, edge), (0, 0)))
        num_rows, num_columns = x.shape[1] // 2 - 2, x.shape[2] // 2 - 2
        x = x[:, : 2 * num_rows + 4, : 2 * num_columns + 4]
        if jax.default_backend() != "cpu":
            y = jax.lax.conv_general_dilated(
                x.astype(kernel.dtype),
                kernel,
                (1, 1),
                "VALID",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )
            # The gradient of a pooling window has no deterministic kernel on a GPU.
            return y.reshape(size, num_rows, 2, num_columns, 2, -1).max((2, 4)) + bias

        # A patch is six rows high. With one channel it covers two blocks, for longer vectors.
        stride = 4 if channels == 1 and num_columns % 2 == 0 else 2
        x = _overlapping(x.reshape(*x.shape[:2], -1, stride * channels), 1 + 4 // stride)
        x = _overlapping(x.swapaxes(1, 2).reshape(size, x.shape[2], num_rows + 2, -1), 3)
        patches = x.reshape(-1, x.shape[-1])

        # The band gives each block's left column, and then each block's right one.
        starts = [*range(0, stride, 2), *range(1, stride, 2)]
        shifted = [
            jnp.pad(kernel, ((0, 0), (at, stride - 1 - at), (0, 0), (0, 0))) for at in starts
        ]
        band = jnp.concatenate(shifted, -1).reshape(-1, stride * self.features)
        y = jnp.maximum(patches[:, : len(band)] @ band, patches[:, -len(band) :] @ band)
        y = jnp.maximum(*jnp.split(y, 2, -1)).reshape(*x.shape[:3], -1).swapaxes(1, 2)
        return y.reshape(size, num_rows, num_columns, -1) + bias


def _overlapping(x: jax.Array, count: int) -> jax.Array:
    """Joins each run of `count` neighbours on the third of four axes into one vector."""
    length = x.shape[2] - count + 1
    return jnp.concatenate([x[:, :, shift : shift + length] for shift in range(count)], -1)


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
