"""Keeps the digits 0 to 4 in an NNX model with BatchNorm and Dropout, while it learns 5 to 9."""

import jax
import numpy as np
import optax
from flax import nnx

from fedjax_unlearn import data, ogd

images, labels = data.read_digits().train
x, test_x = np.split(images.reshape(len(images), -1), [1300])
y, test_y = np.split(labels, [1300])
is_old, test_is_old = y < 5, test_y < 5


@nnx.jit
def step(model: nnx.Sequential, optimizer: nnx.Optimizer, x: np.ndarray, y: np.ndarray) -> None:
    def loss(model: nnx.Sequential) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


rngs = nnx.Rngs(0)
trained = nnx.Sequential(
    nnx.Linear(64, 256, rngs=rngs),
    nnx.BatchNorm(256, momentum=0.9, rngs=rngs),
    nnx.tanh,
    nnx.Dropout(0.1, rngs=rngs),
    nnx.Linear(256, 5, rngs=rngs),
)
optimizer = nnx.Optimizer(trained, optax.adam(3e-3), wrt=nnx.Param)
for _ in range(100):
    step(trained, optimizer, x[is_old], y[is_old])

found = {}
for name in ("plain", "protected"):
    model = nnx.clone(trained)
    # `ogd.project(capacity=500)`, which stores its basis, works here too.
    tx = optax.chain(optax.sgd(0.03), ogd.project_examples(model, capacity=500))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    if name == "protected":
        # This also freezes BatchNorm's running statistics. Dropout stays on.
        ogd.protect_nnx(optimizer, model, x[is_old][:100], variant="all")
    for _ in range(100):
        step(model, optimizer, x[~is_old], y[~is_old] - 5)

    model.eval()
    is_right = model(test_x).argmax(1) == test_y % 5  # The two tasks share the five outputs.
    found[name] = float(is_right[test_is_old].mean()), float(is_right[~test_is_old].mean())
    print(f"{name}: {found[name][0]:.0%} on the old task, {found[name][1]:.0%} on the new one")
