"""Fine-tunes an NNX model on the digits 5 to 9, while OGD protects what it knows of 0 to 4."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from fedjax_unlearn import data, ogd

images, labels = data.read_digits().train
images = images.reshape(len(images), -1)
(x, test_x), (y, test_y) = (np.split(one, [1300]) for one in (images, labels))
is_old, test_is_old = y < 5, test_y < 5


def accuracies(model: nnx.Sequential) -> tuple[float, float]:
    """On the old task and on the new one, which share the five outputs."""
    is_right = model(test_x).argmax(1) == test_y % 5
    return float(is_right[test_is_old].mean()), float(is_right[~test_is_old].mean())


@nnx.jit
def step(model: nnx.Sequential, optimizer: nnx.Optimizer, x: np.ndarray, y: np.ndarray) -> None:
    def loss(model: nnx.Sequential) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


rngs = nnx.Rngs(0)
trained = nnx.Sequential(nnx.Linear(64, 256, rngs=rngs), nnx.tanh, nnx.Linear(256, 5, rngs=rngs))
optimizer = nnx.Optimizer(trained, optax.adam(3e-3), wrt=nnx.Param)
for _ in range(100):
    step(trained, optimizer, x[is_old], y[is_old])

graph, params = nnx.split(trained, nnx.Param)


def apply_fn(params: Any, x: jax.Array) -> jax.Array:
    return nnx.merge(graph, params)(x)


found = {}
for name in ("plain", "protected"):
    model = nnx.clone(trained)
    tx = optax.chain(optax.sgd(0.1), ogd.project_examples(apply_fn, capacity=500))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    if name == "protected":
        optimizer.opt_state = ogd.protect_examples(
            optimizer.opt_state, params, x[is_old][:100], variant="all"
        )
    for _ in range(100):
        step(model, optimizer, x[~is_old], y[~is_old] - 5)
    found[name] = accuracies(model)
    print(f"{name}: {found[name][0]:.0%} on the old task, {found[name][1]:.0%} on the new one")
