"""One seed of one setting: every row goes through the same steps, and gets the same measures."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from experiments.default_removal.trials import train
from experiments.leaderboard.federations import Case
from experiments.leaderboard.search import Settings
from fedjax_unlearn import unlearning
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.audit import attacks, metrics
from fedjax_unlearn.federated import Federation, History, ServerState
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.unlearning.forget import remove
from fedjax_unlearn.unlearning.forget_set import split

REPAIR_ROUNDS, LATER_ROUNDS = 10, 30
_NUM_REFERENCES = 2

Factory = Callable[..., unlearning.Method | unlearning.Policy]
Figures = dict[str, Any]


class Outcome(NamedTuple):
    """A row after the last request: straight after it, and after the repair rounds."""

    federation: Federation
    removed: ServerState
    repaired: ServerState
    gradients: int
    rounds: int
    ran: list[str]


class Study:
    """Trains a case once, and tries rows on it."""

    def __init__(self, case: Case, seed: int, rounds: int) -> None:
        self._case, self._seed, federation = case, seed, case.federation
        self._trained = functools.cache(
            lambda kind: federation.train(federation.init(seed), rounds, History(kind))
        )
        self._first_request = split(federation, case.requests[0])
        leavers = federation.backend.rows_of(
            [name for request in case.requests for name in request]
        )
        self._members = federation.clients.read(np.flatnonzero(leavers))
        self._goal, self._nothing = self._run(unlearning.retrain), self._run(unlearning.drop)

    def measure(self, make_fn: Factory, settings: Settings, fully: bool) -> Figures:
        """The distance ratio and the costs, which are all that tuning sees, or `fully` the rest."""
        outcome = self._run(make_fn, **settings)
        own, nothing, goal = (
            self._outputs(one.repaired, self._members)
            for one in (outcome, self._nothing, self._goal)
        )
        distance, unmoved = (metrics.distance(one, goal) or 0.0 for one in (own, nothing))
        figures: Figures = {
            "distance_ratio": distance / unmoved if np.isfinite(own.values).all() else np.inf,
            "cost": outcome.gradients / self._goal.gradients,
            "rounds": outcome.rounds / self._goal.rounds,
        }
        if not fully:
            return figures
        references, state = self._references, outcome.repaired
        attack = attacks.calibrated_attack(self._confidences(state), references, len(own.labels))
        figures |= {
            "gap_closed": metrics.gap_closed(*metrics.misfits([own, nothing, goal])[1]),
            "attack_auc": attack["auc"],
            own.task.quality: self._quality(state, self._case.test),
        }
        if self._case.probes is not None:
            states = outcome.removed, state, train(outcome.federation, state, LATER_ROUNDS)
            for when, one in zip(("at_once", "repaired", "later"), states, strict=True):
                figures[f"backdoor_{when}"] = self._quality(one, self._case.probes)
        return figures | ({"ran": outcome.ran} if make_fn is unlearning.auto else {})

    def _run(self, make_fn: Factory, guard: str | None = None, **settings: Any) -> Outcome:
        method, options = make_fn(**settings), RemovalConfig(guard=guard)
        needs = "all"
        if isinstance(method, unlearning.Method):
            method, needs = method._replace(resets_rows=method.name != "drop"), method.history
        state, history = self._trained("full" if needs == "full" else "replay")
        # Cleaning the history replays the leavers. Only a method that will read it pays for that.
        reads_history = needs not in ("none", "last")
        forget_set, gradients, rounds, ran = self._first_request, 0, 0, []
        for following in (*self._case.requests[1:], None):
            rewrite = reads_history and following is not None
            removal = remove(forget_set, state, history, method, options, rewrite=rewrite)
            gradients += int(removal.cost["example_gradients"])
            rounds += int(removal.cost["rounds"])
            ran.append(removal.method.name)
            if following is not None:
                state, history = removal.federation.train(
                    removal.state, REPAIR_ROUNDS, removal.history
                )
                forget_set = split(removal.federation, following)
        repaired = train(removal.federation, removal.state, REPAIR_ROUNDS)
        return Outcome(removal.federation, removal.state, repaired, gradients, rounds, ran)

    @functools.cached_property
    def _references(self) -> np.ndarray:
        """The attacker's own retrainings, which have other seeds."""
        retained, rounds = self._goal.federation, int(self._goal.repaired.round)
        starts = (retained.init(self._seed + 1000 * (1 + n)) for n in range(_NUM_REFERENCES))
        return np.stack([self._confidences(train(retained, one, rounds)) for one in starts])

    def _confidences(self, state: ServerState) -> np.ndarray:
        groups = self._members, self._case.non_members
        return np.concatenate([self._outputs(state, one).confidences() for one in groups])

    def _quality(self, state: ServerState, examples: Any) -> float:
        found = self._outputs(state, examples)
        return found.task.quality_fn(found.values, found.labels)

    def _outputs(self, state: ServerState, examples: Any) -> metrics.Outputs:
        (inputs, labels), model = examples, self._case.federation.model
        return metrics.Outputs(*evaluate(model, state.params, state.stats, inputs, labels), labels)
