"""Three ways to bring your own model: `--model=examples.own_models:linen`, `:modern` or `:plain`.

Each factory is told the input shape, the number of outputs and the task, so each serves for
classification and for regression.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_unlearn import federated
from fedjax_unlearn.models import ModelSpec


class LinenNet(nn.Module):
    """An argument named `train` is set for you, and padding is kept out of BatchNorm."""

    num_outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Dense(32)(x.reshape(len(x), -1))
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = nn.Dropout(0.1, deterministic=not train)(x)
        return nn.Dense(self.num_outputs)(x)


def linen(spec: ModelSpec) -> nn.Module:
    """A Linen module with dropout and BatchNorm."""
    return LinenNet(spec.num_outputs)


def modern(spec: ModelSpec) -> nnx.Module:
    """The same network in NNX. It starts from these parameters, whatever the run's seed."""
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(math.prod(spec.input_shape), 32, rngs=rngs),
        nnx.BatchNorm(32, momentum=0.9, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(32, spec.num_outputs, rngs=rngs),
    )


def plain(spec: ModelSpec) -> federated.Model:
    """A linear model as plain functions. The loss has one value for each example."""
    shape = math.prod(spec.input_shape), spec.num_outputs
    classifies = spec.task == "classification"
    return federated.Model(
        init_fn=lambda key: {"w": 0.01 * jax.random.normal(key, shape), "b": jnp.zeros(shape[1])},
        apply_fn=lambda params, x: x.reshape(len(x), -1) @ params["w"] + params["b"],
        loss_fn=federated.cross_entropy if classifies else federated.squared_error,
    )
