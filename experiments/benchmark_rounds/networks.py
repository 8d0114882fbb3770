"""W4's network, written as any user's own Flax module would be."""

import flax.linen as nn
import jax

from fedjax_unlearn.models import ModelSpec


class PflCnn(nn.Module):
    """The network of pfl's CIFAR-10 benchmark, which has 1.6 million parameters."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for features in (32, 64):
            x = nn.relu(nn.Conv(features, (3, 3), padding="VALID")(x))
        x = nn.Dropout(0.25, deterministic=not train)(nn.max_pool(x, (2, 2), (2, 2)))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.5, deterministic=not train)(x))


def pfl_cnn(spec: ModelSpec) -> nn.Module:
    """The factory that `--model` names."""
    return PflCnn()
