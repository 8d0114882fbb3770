"""Networks for arrays and images."""

import flax.linen as nn
import jax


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


class LeNet(nn.Module):
    """LeNet-5 with ReLU and max pooling, for images with or without a channel axis."""

    num_outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x[..., None] if x.ndim == 3 else x
        for features, padding in ((6, "SAME"), (16, "VALID")):
            # Small images, such as the digits, have no border to spare.
            padding = padding if min(x.shape[1:3]) >= 10 else "SAME"
            x = _max_pool(nn.relu(nn.Conv(features, (5, 5), padding=padding)(x)))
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


def _max_pool(x: jax.Array) -> jax.Array:
    """Pools 2 by 2 through a reshape, whose gradient is much faster on a CPU than a window's."""
    size, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return x.reshape(size, height // 2, 2, width // 2, 2, channels).max((2, 4))
