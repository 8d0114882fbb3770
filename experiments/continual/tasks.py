"""The task sequences and the network of Farajtabar et al.: permuted, rotated and split MNIST."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn.data import read_mnist

BENCHMARKS = ("permuted", "rotated", "split")
WIDTHS = (784, 100, 100, 10)

Params = list[dict[str, jax.Array]]


class Examples(NamedTuple):
    """Flat images `[n, 784]`, labels `[n]`, and on split MNIST each example's head `[n]`."""

    images: jax.Array
    labels: jax.Array
    heads: jax.Array | None = None

    def take(self, index: Any) -> "Examples":
        return jax.tree.map(lambda x: x[index], self)


def load_mnist(folder: Path) -> tuple[Examples, Examples]:
    """The training and test sets."""
    mnist = read_mnist(folder)
    assert mnist.test is not None
    train, test = (
        Examples(jnp.asarray(part.inputs).reshape(len(part.labels), -1), jnp.int32(part.labels))
        for part in (mnist.train, mnist.test)
    )
    return train, test


def init_mlp(key: jax.Array, widths: tuple[int, ...] = WIDTHS) -> Params:
    """He-normal weights and zero biases."""
    initializer = jax.nn.initializers.he_normal()
    return [
        {"kernel": initializer(jax.random.fold_in(key, i), shape), "bias": jnp.zeros(shape[1])}
        for i, shape in enumerate(itertools.pairwise(widths))
    ]


def apply_mlp(params: Params, examples: Examples) -> jax.Array:
    """Logits. With heads, task `t` has logits `2t` and `2t + 1` to itself."""
    x = examples.images
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    logits = x @ params[-1]["kernel"] + params[-1]["bias"]
    if examples.heads is None:
        return logits
    return jnp.take_along_axis(logits, 2 * examples.heads[:, None] + jnp.arange(2), axis=1)


def rotation_matrix(degrees: float, side: int = 28) -> np.ndarray:
    """The matrix that turns flat images anticlockwise, with bilinear interpolation."""
    angle, centre = np.deg2rad(degrees), (side - 1) / 2
    rows, columns = np.indices((side, side)).reshape(2, -1) - centre
    source_rows = np.cos(angle) * rows + np.sin(angle) * columns
    source_columns = np.cos(angle) * columns - np.sin(angle) * rows
    row_weights = np.maximum(0, 1 - np.abs(rows[:, None] - source_rows))
    column_weights = np.maximum(0, 1 - np.abs(columns[:, None] - source_columns))
    return (row_weights * column_weights).astype(np.float32)


def make_task(data: Examples, benchmark: str, index: int, degrees: float, seed: int) -> Examples:
    """Task number `index`. The first permuted or rotated task is MNIST as it is."""
    if benchmark == "split":
        pair = data.take(np.flatnonzero(np.asarray(data.labels) // 2 == index))
        return Examples(pair.images, pair.labels % 2, pair.labels // 2)
    if index == 0:
        return data
    if benchmark == "rotated":
        return data._replace(images=data.images @ rotation_matrix(degrees * index))
    order = np.random.default_rng([seed, index]).permutation(data.images.shape[1])
    return data._replace(images=data.images[:, order])
