"""Scores a model on retained, forgotten and unknown clients, and on held-out rows."""

import functools
from collections.abc import Collection
from typing import NamedTuple

import jax
import numpy as np

from fedjax_unlearn import hashing
from fedjax_unlearn.audit import metrics
from fedjax_unlearn.audit.metrics import Outputs
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs.engine import Engine
from fedjax_unlearn.runs.manifest import Roster
from fedjax_unlearn.runs.population import Gone, Population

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
        self, engine: Engine, population: Population, roster: Roster, gone: Gone | None = None
    ) -> None:
        self._engine, self._population, self._roster, self._gone = engine, population, roster, gone
        self._group = functools.cache(self._load_group)

    def outputs(self, state: ServerState, groups: Collection[str] = GROUPS) -> dict[str, Outputs]:
        """The model's outputs on each group. A group without examples is left out."""
        state = jax.device_put(state._replace(selectors=None))
        filled = {name: self._group(name).examples for name in groups if self.num_examples([name])}
        return {
            name: Outputs(*self._engine.outputs(state, *examples), examples.labels)
            for name, examples in filled.items()
        }

    def scores(self, state: ServerState, groups: Collection[str] = GROUPS) -> Scores:
        """Each group's measures."""
        return self.summarize(self.outputs(state, groups))

    def summarize(self, outputs: dict[str, Outputs]) -> Scores:
        """The measures of these outputs."""
        scores = {name: metrics.summarize(one) for name, one in outputs.items()}
        for name, one in outputs.items():
            if name.startswith("forgotten") and one.classifies and (one.labels < 0).any():
                scores[name]["loss"] = None  # It is infinite, and the rest would look well fitted.
            _, rows, users = self._group(name)
            if rows is not None and users is not None:
                scores[name] |= metrics.rate_loss((one.labels - one.values)[rows], users)
        return scores

    def num_examples(self, groups: Collection[str]) -> int:
        """How many examples an evaluation of these groups covers."""
        return sum(len(self._group(name).examples.labels) for name in groups)

    def _load_group(self, name: str) -> _Group:
        population, encoder, members = self._population, self._engine.encoder, self._roster.members
        if name == "held_out":
            return _Group(population.held_out("test", members, encoder))
        if name == "backdoor" and population.config.data.backdoor_clients:
            return _Group(population.backdoor.probes(self._group("held_out").examples))
        if name == "retained":
            sample = population.sample(members, "train", encoder)
        elif name == "unknown":
            sample = population.sample(self._roster.unknown, "all", encoder)
        elif name.startswith("forgotten") and self._gone is not None:
            sample = self._gone.sample("train" if name == "forgotten" else "test", encoder)
        else:
            return _Group(Examples(None, np.empty(0)))
        if population.dataset.catalogue is None or not len(sample.rows):
            return _Group(sample.examples)
        key = "rate", population.config.job.seed
        rated = np.concatenate(
            [
                own.start
                + hashing.permutation(own.stop - own.start, *key, client)[: metrics.RATE_LOSS_ITEMS]
                for client, own in sample.slices().items()
            ]
        )
        return _Group(sample.examples, rated, sample.owners[rated])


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
