"""Tunes and measures a setting's rows, through a file that keeps every try."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.leaderboard.entries import entries_of
from experiments.leaderboard.federations import SEEDS, TUNING_SEEDS, Setting
from experiments.leaderboard.search import Found, Settings, search
from experiments.leaderboard.study import Figures, Study
from fedjax_unlearn._internal.errors import InputError

# Any setting within the limit of cost beats one above it, and that beats one that cannot run.
_TOO_COSTLY = 1e6
_SPARE_ROUNDS = 1.1


class Row(NamedTuple):
    """What tuning found, and each reported seed's figures, or its `error`."""

    tuned: Found
    seeds: list[Figures]

    @property
    def failures(self) -> int:
        """The seeds on which it diverged or refused."""
        return sum("error" in one for one in self.seeds)

    def values(self, measure: str) -> np.ndarray:
        """A measure on the other seeds."""
        return np.array([one[measure] for one in self.seeds if "error" not in one])


Board = dict[str, Row]


class Results:
    """A JSON Lines file, with a line for each setting, seed, method and choice of its settings."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        text = path.read_text() if path.exists() else ""
        torn = text.rpartition("\n")[2]
        if torn:  # A kill can cut the last line short.
            text = text.removesuffix(torn)
            path.write_text(text)
        lines = map(json.loads, text.splitlines())
        self._path, self._known = path, {json.dumps(key): figures for *key, figures in lines}

    def get(self, key: list[Any], measure_fn: Callable[[], Figures]) -> Figures:
        """The recorded figures, which are measured first if there are none."""
        name = json.dumps(key)
        if name not in self._known:
            self._known[name] = {
                measure: float(f"{value:.4g}") if isinstance(value, float) else value
                for measure, value in measure_fn().items()
            }
            with self._path.open("a") as file:
                print(json.dumps([*key, self._known[name]], separators=(",", ":")), file=file)
        return self._known[name]


def standings(name: str, settings: Mapping[str, Setting], folder: Path, results: Results) -> Board:
    """A setting's rows. A federation is trained only if a try on it is still missing."""
    entries = entries_of(settings[name])

    @functools.lru_cache(maxsize=len(TUNING_SEEDS))
    def study(name: str, seed: int) -> Study:
        return Study(settings[name].case_fn(folder, seed), seed, settings[name].rounds)

    def measure(name: str, seed: int, row: str, chosen: Settings) -> Figures:
        make_fn, given = entries[row].make_fn, {**entries[row].fixed, **chosen}

        def run() -> Figures:
            ready = study(name, seed)
            try:
                return ready.measure(make_fn, given, fully=seed in SEEDS)
            except InputError as error:  # It diverged, or refuses this kind of model.
                return {"error": str(error).split(". ")[0]}

        return results.get([name, seed, make_fn.__name__, given], run)

    def mean(row: str, chosen: Settings, key: str) -> float:
        tries = [measure(settings[name].tuned_on or name, one, row, chosen) for one in TUNING_SEEDS]
        return float(np.mean([math.inf if "error" in one else one[key] for one in tries]))

    def score(row: str, chosen: Settings) -> float:
        key, limit = "cost", entries[row].most_cost
        if other := entries[row].rounds_of:
            key, limit = "rounds", _SPARE_ROUNDS * mean(other, {}, "rounds")
        cost = mean(row, chosen, key)
        return mean(row, chosen, "distance_ratio") if cost <= limit else _TOO_COSTLY * cost

    tuned = {
        row: search(entry.knobs, functools.partial(score, row)) if entry.knobs else Found({}, [], 0)
        for row, entry in entries.items()
    }
    seeds = [
        {row: measure(name, seed, row, tuned[row].settings) for row in tuned} for seed in SEEDS
    ]
    return {row: Row(found, [one[row] for one in seeds]) for row, found in tuned.items()}
