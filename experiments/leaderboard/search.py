"""The one search that tunes every rival, with the same number of tries."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

BUDGET = 12
_STRIDE = 3

Point = tuple[int, ...]
Settings = dict[str, Any]


class Knob(NamedTuple):
    """A setting's values in order, the one to start from, and the ends that nothing lies beyond."""

    values: tuple[Any, ...]
    start: Any
    limits: tuple[Any, ...] = ()


class Found(NamedTuple):
    """The best settings, the knobs whose values should reach further, and the number of tries."""

    settings: Settings
    edges: list[str]
    tries: int


def ladder(low: float, high: float) -> tuple[float, ...]:
    """Six round numbers to a decade.

    Examples:
        >>> ladder(0.5, 3)
        (0.5, 0.7, 1.0, 1.5, 2.0, 3.0)
    """
    values = (float(f"{x}e{power}") for power in range(-8, 6) for x in (1, 1.5, 2, 3, 5, 7))
    return tuple(value for value in values if low <= value <= high)


def search(
    knobs: Mapping[str, Knob], score_fn: Callable[[Settings], float], budget: int = BUDGET
) -> Found:
    """A pattern search for the lowest score, which has no grid to end at the edge of.

    From the best point so far it strides three values along one knob, first in the direction that
    last helped. When no stride helps, or only the tries for the best point's neighbours are left,
    it takes the nearest points that it has not tried. It goes over its budget only while some
    knob's best value is the highest or lowest that it has tried.
    """
    sizes = np.array([len(knob.values) for knob in knobs.values()])
    points = list(itertools.product(*map(range, sizes)))
    units = [sign * unit for unit in np.eye(len(sizes), dtype=int) for sign in (1, -1)]

    def settings(point: Point) -> Settings:
        return {name: knobs[name].values[at] for name, at in zip(knobs, point, strict=True)}

    best = tuple(knob.values.index(knob.start) for knob in knobs.values())
    scores, heading = {best: score_fn(settings(best))}, 0 * sizes

    def nearest(candidates: list[Point]) -> Point:
        def rank(point: Point) -> tuple[int, int]:
            move = np.subtract(point, best)
            return np.abs(move).sum() * (point not in strides), -np.sign(move) @ heading

        return min(candidates, key=rank)

    def untried(stride: int) -> list[Point]:
        moves = (tuple((best + stride * unit).clip(0, sizes - 1).tolist()) for unit in units)
        return [point for point in moves if point not in scores]

    while len(scores) < len(points):
        strides = untried(_STRIDE) if budget - len(scores) > len(units) else []
        if len(scores) < budget:
            point = nearest(strides or [one for one in points if one not in scores])
        else:
            tried = np.array(list(scores))
            low, high = tried.min(0), tried.max(0)
            beyond = [one for one in untried(1) if np.any((one < low) | (one > high))]
            if not beyond:
                break
            point = nearest(beyond)
        scores[point] = score_fn(settings(point))
        if scores[point] < scores[best]:
            best, heading = point, np.sign(np.subtract(point, best))

    found = settings(best)
    ends = {
        name: {knob.values[0], knob.values[-1]} - {*knob.limits} for name, knob in knobs.items()
    }
    return Found(found, [name for name in knobs if found[name] in ends[name]], len(scores))
