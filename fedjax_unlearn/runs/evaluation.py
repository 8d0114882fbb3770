"""Scores a model on retained, forgotten and unknown clients, and on held-out rows."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fedjax_unlearn import hashing
from fedjax_unlearn.audit import metrics
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs.engine import Engine
from fedjax_unlearn.runs.manifest import Roster
from fedjax_unlearn.runs.population import Population

GROUPS = ("retained", "forgotten", "forgotten_held_out", "unknown", "held_out", "backdoor")
Scores = dict[str, dict[str, float | None]]


class _Group(NamedTuple):
    examples: Examples
    rated_rows: np.ndarray | None = None
    rated_users: np.ndarray | None = None


class Evaluator:
    """Holds the groups' encoded examples, for many evaluations of one engine's models.

    `retained` and `forgotten` are training rows. `held_out` is the test set or, without one, the
    retained clients' held-out rows. `backdoor` is those with the trigger, if one was planted.
    """

    def __init__(
        self, engine: Engine, population: Population, roster: Roster, leavers: Sequence[str] = ()
    ) -> None:
        self._engine, self._population = engine, population
        unknown = [name for name in roster.unknown if name in population.owners]
        retained = sorted(roster.members.keys() - set(leavers))
        self._sources = {
            "retained": (retained, "train"),
            "forgotten": (sorted(leavers), "train"),
            "forgotten_held_out": (sorted(leavers), "test"),
            "unknown": (unknown, "all"),
            "held_out": (retained, "test"),
        }
        self._group = functools.cache(self._load_group)

    def scores(self, state: ServerState, groups: Collection[str] = GROUPS) -> Scores:
        """Each group's measures. A group without examples is left out."""
        state, scores = jax.device_put(state), {}
        for name in groups:
            examples, rows, users = self._group(name)
            if len(examples.labels):
                outputs, losses = self._engine.outputs(state, *examples)
                scores[name] = metrics.summarize(outputs, losses, examples.labels)
                if rows is not None and users is not None:
                    scores[name] |= metrics.rate_loss((examples.labels - outputs)[rows], users)
        return scores

    def num_examples(self, groups: Collection[str]) -> int:
        """How many examples an evaluation of these groups covers."""
        return sum(len(self._group(name).examples.labels) for name in groups)

    def _load_group(self, name: str) -> _Group:
        population = self._population
        if name == "backdoor":
            planted = population.config.data.backdoor_clients
            held_out = self._held_out()
            probes = population.backdoor.probes(held_out) if planted else held_out.take(slice(0))
            return _Group(population.encode(probes, self._engine.encoder))
        if name == "held_out":
            return _Group(population.encode(self._held_out(), self._engine.encoder))
        clients, use = self._sources[name]
        examples, sizes = population.examples(clients, use)
        examples = population.encode(examples, self._engine.encoder)
        if population.dataset.catalogue is None or not clients:
            return _Group(examples)
        seed = population.config.job.seed
        rated = [
            end - size + hashing.permutation(size, "rate", seed, client)[: metrics.RATE_LOSS_ITEMS]
            for client, size, end in zip(clients, sizes, np.cumsum(sizes), strict=True)
        ]
        users = np.repeat(np.arange(len(rated)), [len(rows) for rows in rated])
        return _Group(examples, np.concatenate(rated), users)

    def _held_out(self) -> Examples:
        test = self._population.dataset.test
        return self._population.examples(*self._sources["held_out"])[0] if test is None else test


def flat_metrics(scores: Scores) -> dict[str, float | None]:
    """The scores under the keys of `run --json`, such as `forgotten_loss` and `accuracy`."""
    flat: dict[str, float | None] = dict.fromkeys(
        ("retained_loss", "forgotten_loss", "unknown_loss")
    )
    for group, measures in scores.items():
        for measure, value in measures.items():
            if group == "backdoor":
                flat["backdoor_success"] = measures["accuracy"]
            elif group == "held_out" and measure != "loss":
                flat[measure] = value
            else:
                flat[f"{group}_{measure}"] = value
    return flat
