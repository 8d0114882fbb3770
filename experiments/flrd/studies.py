"""Which runs each FLRD study is made of."""

import itertools
from typing import Any, NamedTuple

from experiments.flrd.data import FIRST_TUNING_SEED, PRESETS

Result = dict[str, Any]

STUDIES = ("tuning", "table", "iris", "relevance", "removal", "kinds", "rate", "validation")
# Controls that select nothing. The server fine-tunes on its validation set: the last model, or
# that of every round. In the `tuning` study, a colon and a share of the clients' rate follow.
FINE_TUNED = ("finetune_last", "finetune_each")
_SHARES = (0.03, 0.1, 0.3, 1, 3)
_RATES = {"mnist": _SHARES, "iris": _SHARES, "adult": (*_SHARES, 10)}
# `random` copies the sizes of `flrd`'s subsets, so it comes after it.
METHODS = ("none", *FINE_TUNED, "small_loss", "flrd_published", "flrd", "random", "oracle")
CLEAN = "uniform:0"
ADULT = ("adult", "uniform:0.1,0.1,0.2,0.2,0.3,0.3,0.4,0.4,0.5,0.5")
SWAPS = ("mnist", "swap:0.4")
IRIS = ("iris", "uniform:0.2")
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
    if study == "tuning":
        # Iris has so few spare rows that one seed cannot tell the rates apart.
        several = [FIRST_TUNING_SEED + n for n in range(3)]
        return [
            point._replace(method=f"{point.method}:{rate}")
            for point in grid(TABLE, FINE_TUNED, several[:1]) + grid([IRIS], FINE_TUNED, several)
            for rate in _RATES[point.dataset]
        ]
    if study == "table":
        return grid(TABLE, METHODS, seeds)
    if study == "iris":
        noisy = grid([IRIS], ("none", *FINE_TUNED, *learned, "oracle"), seeds)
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
        for point in grid([SWAPS], (*FINE_TUNED, *learned), first)
    ]
    return grid([SWAPS], ("none", "oracle"), first) + sized


def best_rate(point: Point, done: dict[Point, Result]) -> float:
    """The rate at which a `FINE_TUNED` control did best in the `tuning` study.

    A noise that the study lacks takes the rate of its data set's first.
    """
    own = [one for one in study_points("tuning", []) if one.dataset == point.dataset]
    noise = point.noise if any(one.noise == point.noise for one in own) else own[0].noise

    def accuracy(rate: float) -> float:
        tries = (one for one in own if one[1:3] == (noise, f"{point.method}:{rate}"))
        return sum(done[one]["accuracies"][-1] for one in tries)

    return max(_RATES[point.dataset], key=accuracy)
