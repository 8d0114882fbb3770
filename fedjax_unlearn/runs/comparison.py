"""Tries removal methods side by side, and trains on after each. The run stays as it was."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import optax

from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs import plans, removals
from fedjax_unlearn.runs.departure import Departure, Target
from fedjax_unlearn.runs.loaded import LoadedRun
from fedjax_unlearn.runs.plans import RETRAIN, Plan
from fedjax_unlearn.runs.removals import Outcome
from fedjax_unlearn.runs.replay import Replay
from fedjax_unlearn.runs.rounds import Federation
from fedjax_unlearn.runs.scoreboard import CURVE_GROUPS, Scoreboard, Trained, marks
from fedjax_unlearn.unlearning import guards

CONTROLS = ("drop", "noise", "reset_rows")
DEFAULT_METHODS = (RETRAIN, *CONTROLS, "fedrecovery", "residual")


def make_plans(methods: Sequence[str] | None, options: Mapping[str, Any]) -> list[Plan]:
    """The methods' plans. A control is only what its name says, whatever noise is asked for."""
    made = [plans.make_plan(name, options) for name in dict.fromkeys(methods or DEFAULT_METHODS)]
    quiet: dict[str, Any] = {"noise_scale": None, "epsilon": None, "distance_bound": None}
    return [
        plan._replace(config=dataclasses.replace(plan.config, **quiet))
        if plan.name in ("drop", "reset_rows")
        else plan
        for plan in made
    ]


def compare(
    run: LoadedRun,
    target: Target,
    methods: Sequence[str] | None,
    continue_rounds: int,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """The JSON of `run` and `compare`. Controls train on only if `methods` names them."""
    if continue_rounds < 0:
        raise InputError(f"--continue_rounds is {continue_rounds}; it must be 0 or more.")
    chosen, departure = make_plans(methods, options), Departure(run, target)
    if not departure.gone.clients:
        raise InputError("Name what to forget with --clients, --rows or --classes.")
    for plan in chosen:
        plans.check(plan, departure)
    study = Comparison(departure)

    outcomes: dict[str, Outcome] = {}
    # Retraining is the measure of the others, and noise is to be as large as their corrections.
    for plan in sorted(chosen, key=lambda plan: {RETRAIN: 0, "noise": 2}.get(plan.name, 1)):
        outcomes[plan.name] = study.remove(plan, outcomes.values())
    results = [
        study.trained(),
        *(study.forgotten(plan.name, outcomes[plan.name]) for plan in chosen),
    ]
    for plan in chosen:
        if continue_rounds and (methods or plan.name not in CONTROLS):
            for guard in dict.fromkeys(("none", plan.guard)):
                results.append(study.go_on(plan.name, guard, outcomes[plan.name], continue_rounds))
    return {
        "dataset": run.config.data.dataset,
        "seed": run.config.job.seed,
        "clients": departure.ids,
        "num_rows": len(set(target.rows)),
        "classes": departure.strike.classes if departure.strike else [],
        "num_retained": len(departure.roster.members),
        "num_unknown": len(departure.roster.unknown),
        "rounds": run.manifest.round,
        "continue_rounds": continue_rounds,
        "results": results,
    }


class Comparison:
    """What the methods of one comparison share. Its results are entries of `results`."""

    def __init__(self, departure: Departure, curve_groups: Sequence[str] = CURVE_GROUPS) -> None:
        self._departure, self._run = departure, departure.run
        gone = departure.gone if departure.has_rows else None
        self._board = Scoreboard(departure.gone.after, departure.roster, gone, curve_groups)
        self._retrained: Outcome | None = None

    def remove(self, plan: Plan, earlier: Iterable[Outcome] = ()) -> Outcome:
        """Carries a plan out. Unless it has a size, `noise` matches the largest earlier change."""
        if plan.method is None:
            self._retrained = removals.retrain(self._departure)
            return self._retrained
        if plan.name == "noise" and plan.config.noise_scale is None and plan.config.epsilon is None:
            norms = [one.details.get("info", {}).get("correction_norm", 0) for one in earlier]
            scale = max(norms, default=0) / math.sqrt(optax.tree.size(self._run.state.params))
            plan = plan._replace(config=dataclasses.replace(plan.config, noise_scale=scale))
        return removals.remove(self._departure, plan, Replay(self._departure, amend=False))

    def trained(self) -> dict[str, Any]:
        """The model as it is, with its measures during training."""
        result = self._result("none", "trained", (self._run.engine, self._run.state))
        return result | {"curve": self._board.curve(self._run)}

    def forgotten(self, name: str, outcome: Outcome) -> dict[str, Any]:
        """The model straight after a removal."""
        details = {key: outcome.details[key] for key in ("settings", "noise", "cost")}
        return self._result(name, "forgotten", (outcome.engine, outcome.state)) | details

    def train_on(
        self, name: str, guard_name: str, outcome: Outcome, num_rounds: int
    ) -> Iterator[ServerState]:
        """Trains on after a removal, under the earlier guards and, if named, this one's."""
        run, departure, (engine, state, piece, _) = self._run, self._departure, outcome
        pieces = [] if name == RETRAIN else run.pieces
        pieces = pieces if piece is None or guard_name == "none" else [*pieces, piece]
        guard = guards.build_guard(engine.model, state.params, pieces)
        if engine == run.engine:
            federation = departure.retained
        else:
            federation = Federation(engine, departure.gone.after, departure.roster)
        return federation.train(state, guard, run.manifest.round + num_rounds)

    def go_on(
        self, name: str, guard_name: str, outcome: Outcome, num_rounds: int
    ) -> dict[str, Any]:
        """The model after `train_on`, with its measures on the way."""
        engine, state = outcome.engine, outcome.state
        curve, marked = [self._board.point(engine, state)], marks(num_rounds)
        for done, state in enumerate(self.train_on(name, guard_name, outcome, num_rounds), 1):
            self._run.progress(f"Continuing after {name}, guard {guard_name}", done, num_rounds)
            if done in marked:
                curve.append(self._board.point(engine, state))
        metrics = self._board.metrics(engine, state)
        result = {"method": name, "stage": "continued", "guard": guard_name, "metrics": metrics}
        return result | {"curve": curve}

    def measure(self, model: Trained, goal: Trained | None) -> dict[str, Any]:
        """A model's metrics and, if there is a retrained model, how close it is to that."""
        metrics = self._board.metrics(*model)
        if goal is not None:
            metrics |= self._board.closeness(model, (self._run.engine, self._run.state), goal)
        return metrics

    def _result(self, name: str, stage: str, model: Trained) -> dict[str, Any]:
        metrics = self.measure(model, self._retrained and self._retrained[:2])
        return {"method": name, "stage": stage, "guard": "none", "metrics": metrics}
