"""Scores several models, each under its own encoder, on the same groups of examples."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fedjax_unlearn.audit import metrics
from fedjax_unlearn.audit.metrics import Outputs
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs.engine import Engine
from fedjax_unlearn.runs.evaluation import GROUPS, Evaluator, flat_metrics
from fedjax_unlearn.runs.loaded import LoadedRun
from fedjax_unlearn.runs.manifest import Roster
from fedjax_unlearn.runs.population import Gone, Population

Trained = tuple[Engine, ServerState]

CURVE_GROUPS = ("forgotten", "unknown", "held_out", "backdoor")
_CURVE_POINTS = 10


def marks(num_rounds: int) -> set[int]:
    """Evenly spaced rounds, from the first tenth to the last.

    Examples:
        >>> sorted(marks(3))
        [1, 2, 3]
    """
    return set(np.ceil(np.linspace(0, num_rounds, _CURVE_POINTS + 1)[1:]).astype(int).tolist())


class Scoreboard:
    """The groups of a run from which some examples are `gone`, and those that curves follow."""

    def __init__(
        self,
        population: Population,
        roster: Roster,
        gone: Gone | None,
        curve_groups: Collection[str] = CURVE_GROUPS,
    ) -> None:
        self._curve_groups = curve_groups
        self.evaluator = functools.cache(lambda engine: Evaluator(engine, population, roster, gone))

    def outputs(
        self, engine: Engine, state: ServerState, groups: Collection[str] = GROUPS
    ) -> dict[str, Outputs]:
        """A model's outputs on each group that has examples."""
        return self.evaluator(engine).outputs(state, groups)

    def metrics(
        self, engine: Engine, state: ServerState, groups: Collection[str] = GROUPS
    ) -> dict[str, Any]:
        """A model's measures, under the keys of `run --json`."""
        return flat_metrics(self.evaluator(engine).scores(state, groups))

    def closeness(self, model: Trained, trained: Trained, retrained: Trained) -> dict[str, Any]:
        """`gap_closed` and `distance` to retraining, on the leavers' training examples."""
        found = [
            self.outputs(*one, ["forgotten"]).get("forgotten")
            for one in (model, trained, retrained)
        ]
        outputs = [one for one in found if one is not None]
        if not outputs:
            return {"gap_closed": None, "distance": None}
        gap = metrics.gap_closed(*metrics.misfits(outputs)[1])
        return {"gap_closed": gap, "distance": metrics.distance(outputs[0], outputs[2])}

    def point(self, engine: Engine, state: ServerState) -> dict[str, Any]:
        """The measures that a curve shows, with the round."""
        measures = self.metrics(engine, state, self._curve_groups)
        return {"round": int(state.round)} | {k: v for k, v in measures.items() if v is not None}

    def curve(self, run: LoadedRun, rounds: Sequence[int] | None = None) -> list[dict[str, Any]]:
        """The measures at those of these rounds that the history holds, and now."""
        wanted = marks(run.manifest.round) if rounds is None else set(rounds)
        states = (
            run.state._replace(params=one.params, stats=one.stats, round=one.round)
            for one in run.records(lambda stored: not wanted.isdisjoint(stored))
            if one.round in wanted
        )
        return [*(self.point(run.engine, one) for one in states), self.point(run.engine, run.state)]
