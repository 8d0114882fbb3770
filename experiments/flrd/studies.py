"""Which runs each FLRD study is made of."""

import itertools
from typing import Any, NamedTuple

from experiments.flrd.data import PRESETS

Result = dict[str, Any]

STUDIES = ("table", "iris", "relevance", "removal", "kinds", "rate", "validation")
# `random` copies the sizes of `flrd`'s subsets, so it comes after it.
METHODS = ("none", "small_loss", "flrd_published", "flrd", "random", "oracle")
CLEAN = "uniform:0"
ADULT = ("adult", "uniform:0.1,0.1,0.2,0.2,0.3,0.3,0.4,0.4,0.5,0.5")
SWAPS = ("mnist", "swap:0.4")
TABLE = {
    ADULT: "Adult, 10 to 50% flipped",
    SWAPS: "MNIST, 40% swapped in pairs",
    ("mnist", "uniform:0.8,0"): "MNIST, half the clients 80% wrong",
    ("mnist", CLEAN): "MNIST, clean",
}
KINDS = {
    ADULT: TABLE[ADULT],
    ("adult", "attribute:0.05"): "Adult, attribute noise in 5% of rows",
    SWAPS: TABLE[SWAPS],
    ("mnist", "uniform:0.4"): "MNIST, 40% uniformly wrong",
    ("mnist", "open_set:0.4"): "MNIST, 40% patches of photographs",
    ("mnist", "attribute:0.4"): "MNIST, attribute noise in 40% of rows",
}


class Point(NamedTuple):
    """One run.

    `removed` asks for plain FedAvg without that share of each client's examples: those that
    `method` scored highest, or if it is negative, lowest.
    """

    dataset: str
    noise: str
    method: str
    seed: int
    num_validation: int
    rounds: int
    removed: float = 0


def study_points(study: str, seeds: list[int]) -> list[Point]:
    """The runs of one study. The table and Iris use every seed, and the others the first."""

    def grid(settings: Any, methods: Any, seeds: list[int]) -> list[Point]:
        return [
            Point(name, noise, method, seed, PRESETS[name].num_validation, PRESETS[name].rounds)
            for (name, noise), seed, method in itertools.product(settings, seeds, methods)
        ]

    first, learned = seeds[:1], ("flrd_published", "flrd")
    rivals = [method for method in METHODS if method != "random"]
    if study == "table":
        return grid(TABLE, METHODS, seeds)
    if study == "iris":
        noisy = grid([("iris", "uniform:0.2")], ("none", *learned, "oracle"), seeds)
        return noisy + grid([("iris", CLEAN)], ["none"], seeds)
    if study == "relevance":
        return grid([ADULT], learned, first)
    if study == "removal":
        shares = (-0.5, -0.3, -0.1, 0.1, 0.3, 0.5)
        scored = grid([ADULT], learned, first)
        without = [point._replace(removed=share) for point in scored for share in shares]
        return grid([ADULT], ["none"], first) + without
    if study == "kinds":
        return grid(KINDS, rivals, first)
    if study == "rate":
        noises = (CLEAN, "swap:0.4", "swap:0.6", "swap:0.8")
        return grid([("mnist", noise) for noise in noises], rivals, first)
    sized = [
        point._replace(num_validation=size)
        for size in (20, 100, 500, 1000)
        for point in grid([SWAPS], learned, first)
    ]
    return grid([SWAPS], ("none", "oracle"), first) + sized
