"""The federations of the FLRD experiments: noisy clients, a validation set and a test set."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_iris

from fedjax_unlearn._internal import hashing
from fedjax_unlearn.data import read_mnist
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.data.noise import parse_noise
from fedjax_unlearn.tables import Schema, named

# Seeds from here on are for tuning. They are scored on spare training rows, not on the test set.
FIRST_TUNING_SEED = 100


class Preset(NamedTuple):
    """How a data set is shared out and trained on. Every client takes part in every round."""

    num_clients: int
    client_size: int
    num_validation: int
    num_classes: int
    hidden: tuple[int, ...]
    batch_size: int
    learning_rate: float
    rounds: int


PRESETS = {
    "iris": Preset(2, 45, 15, 3, (100, 100), 5, 0.1, 500),
    "adult": Preset(10, 2280, 1000, 2, (64,), 32, 0.05, 100),
    "mnist": Preset(10, 1000, 500, 10, (100, 100), 40, 0.2, 50),
}


class Federation(NamedTuple):
    """Each client's examples with a mask of the clean ones, and two sets that are all clean."""

    clients: dict[str, Examples]
    clean: dict[str, np.ndarray]
    validation: Examples
    test: Examples


def make_federation(
    data_dir: Path, dataset: str, noise: str, num_validation: int, seed: int
) -> Federation:
    """Deals random rows to the clients and to the server, and plants noise on the clients."""
    preset, (train, test) = PRESETS[dataset], _read(data_dir, dataset)
    order = hashing.permutation(len(train.labels), "flrd", seed)
    dealt, validation, spare = np.split(
        order, preset.num_clients * preset.client_size + np.array([0, num_validation])
    )
    if test is None or seed >= FIRST_TUNING_SEED:
        test = train.take(spare[-10_000:])
    # Photographs' patches are as foreign to digits as anything that needs no download.
    foreign = _patches() if dataset == "mnist" and noise.startswith("open") else None
    clients, clean = {}, {}
    for name, rows in enumerate(np.split(dealt, preset.num_clients)):
        clients[str(name)], changed = parse_noise(noise).plant(
            train.take(rows), seed, name, preset.num_classes, foreign
        )
        clean[str(name)] = ~changed
    return Federation(clients, clean, train.take(validation), test)


@functools.cache
def _read(data_dir: Path, dataset: str) -> tuple[Examples, Examples | None]:
    if dataset == "mnist":
        mnist = read_mnist(data_dir / "mnist")
        return mnist.train, mnist.test
    if dataset == "iris":
        x, y = load_iris(return_X_y=True)
        return Examples(np.float32((x - x.mean(0)) / x.std(0)), y), None
    train, test, label = named.read_adult(data_dir / "adult")
    schema = Schema.fit(train, train.names_without(label))
    assert test is not None
    first, second = (
        Examples(schema.encode(table), (table.text(label) == ">50K").astype(np.int32))
        for table in (train, test)
    )
    return first, second


@functools.cache
def _patches() -> np.ndarray:
    """`[5000, 28, 28]` grey patches of the two photographs that ship with scikit-learn."""
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    photos = [np.float32(image.mean(-1) / 255) for image in load_sample_images().images]
    return np.concatenate(
        [extract_patches_2d(photo, (28, 28), max_patches=2500, random_state=0) for photo in photos]
    )
