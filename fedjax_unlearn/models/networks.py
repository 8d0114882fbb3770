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


def _max_pool(x: jax.Array) -> jax.Array:
    """Pools 2 by 2 through a reshape, whose gradient is much faster on a CPU than a window's."""
    size, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return x.reshape(size, height // 2, 2, width // 2, 2, channels).max((2, 4))
