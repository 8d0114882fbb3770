"""Tries removal methods side by side, and trains on after each. The run stays as it was."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import optax

from fedjax_unlearn.audit import metrics
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs import replay
from fedjax_unlearn.runs.engine import Engine
from fedjax_unlearn.runs.evaluation import GROUPS, Evaluator, flat_metrics
from fedjax_unlearn.runs.loaded import LoadedRun
from fedjax_unlearn.runs.removals import RETRAIN, Departure, Outcome, Plan, make_plan
from fedjax_unlearn.runs.rounds import Federation
from fedjax_unlearn.unlearning import guards

CONTROLS = ("drop", "noise", "reset_rows")
DEFAULT_METHODS = (RETRAIN, *CONTROLS, "fedrecovery", "residual")
_CURVE_GROUPS = ("forgotten", "unknown", "held_out", "backdoor")
_CURVE_POINTS = 10


def make_plans(methods: Sequence[str] | None, options: Mapping[str, Any]) -> list[Plan]:
    """The methods' plans. A control is only what its name says, whatever noise is asked for."""
    plans = [make_plan(name, options) for name in dict.fromkeys(methods or DEFAULT_METHODS)]
    quiet = {"noise_scale": None, "epsilon": None, "distance_bound": None}
    return [
        plan._replace(config=dataclasses.replace(plan.config, **quiet))  # type: ignore[arg-type]
        if plan.name in ("drop", "reset_rows")
        else plan
        for plan in plans
    ]


def compare(
    run: LoadedRun,
    clients: Sequence[object],
    methods: Sequence[str] | None,
    continue_rounds: int,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """The JSON of `run` and `compare`. Controls train on only if `methods` names them."""
    if continue_rounds < 0:
        raise InputError(f"--continue_rounds is {continue_rounds}; it must be 0 or more.")
    plans, departure = make_plans(methods, options), Departure(run, clients)
    if not departure.ids:
        raise InputError("Name the clients to forget with --clients.")
    for plan in plans:
        departure.check(plan)
    study = _Comparison(departure)
    results = [study.result("none", "trained", "none", run.engine, run.state)]
    results[0]["curve"] = study.training_curve()

    outcomes: dict[str, Outcome] = {}
    # The noise control comes last, to be as large as the corrections that it is a control for.
    for plan in sorted(plans, key=lambda plan: plan.name == "noise"):
        outcomes[plan.name] = study.remove(plan, outcomes.values())
    for plan in plans:
        engine, state, _, details = outcomes[plan.name]
        result = study.result(plan.name, "forgotten", "none", engine, state)
        results.append(result | {key: details[key] for key in ("settings", "noise", "cost")})
    _add_gaps(results)
    for plan in plans:
        if continue_rounds and (methods or plan.name not in CONTROLS):
            for guard in dict.fromkeys(("none", plan.guard)):
                results.append(study.go_on(plan.name, guard, outcomes[plan.name], continue_rounds))
    return {
        "dataset": run.config.data.dataset,
        "seed": run.config.job.seed,
        "clients": departure.ids,
        "num_retained": len(departure.roster.members),
        "num_unknown": len(departure.roster.unknown),
        "rounds": run.manifest.round,
        "continue_rounds": continue_rounds,
        "results": results,
    }


class _Comparison:
    """What the methods of one comparison share."""

    def __init__(self, departure: Departure) -> None:
        self._departure, self._run = departure, departure.run
        self._evaluators: dict[Engine, Evaluator] = {}

    def remove(self, plan: Plan, earlier: Iterable[Outcome]) -> Outcome:
        departure = self._departure
        if plan.method is None:
            return departure.retrain()
        if plan.name == "noise" and plan.config.noise_scale is None and plan.config.epsilon is None:
            norm = max(
                (
                    one.details["info"]["correction_norm"]
                    for one in earlier
                    if "info" in one.details
                ),
                default=0,
            )
            scale = norm / math.sqrt(optax.tree.size(self._run.state.params))
            plan = plan._replace(config=dataclasses.replace(plan.config, noise_scale=scale))
        history = replay.Replay(self._run, departure.ids, departure.leavers, amend=False)
        return departure.remove(plan, history)

    def go_on(
        self, name: str, guard_name: str, outcome: Outcome, num_rounds: int
    ) -> dict[str, Any]:
        """Trains on after a removal, under the earlier guards and, if named, this one's."""
        run, (engine, state, piece, _) = self._run, outcome
        pieces = [] if name == RETRAIN else run.pieces
        pieces = pieces if piece is None or guard_name == "none" else [*pieces, piece]
        guard = guards.build_guard(engine.model, state.params, pieces)
        if engine == run.engine:
            federation = self._departure.retained
        else:
            federation = Federation(engine, run.population, self._departure.roster)
        start, marks = run.manifest.round, _marks(num_rounds)
        curve = [self._point(engine, state)]
        for done, after in enumerate(federation.train(state, guard, start + num_rounds), 1):
            run.progress(f"Continuing after {name}, guard {guard_name}", done, num_rounds)
            state = after
            if done in marks:
                curve.append(self._point(engine, state))
        return self.result(name, "continued", guard_name, engine, state) | {"curve": curve}

    def training_curve(self) -> list[dict[str, Any]]:
        """The measures during training, at models from the history."""
        run, marks = self._run, _marks(self._run.manifest.round)
        curve = [
            self._point(
                run.engine, run.state._replace(params=one.params, stats=one.stats, round=one.round)
            )
            for one in run.records(lambda rounds: not marks.isdisjoint(rounds))
            if one.round in marks
        ]
        return [*curve, self._point(run.engine, run.state)]

    def result(
        self, method: str, stage: str, guard: str, engine: Engine, state: ServerState
    ) -> dict[str, Any]:
        measures = self._metrics(engine, state, GROUPS)
        return {"method": method, "stage": stage, "guard": guard, "metrics": measures}

    def _point(self, engine: Engine, state: ServerState) -> dict[str, Any]:
        measures = self._metrics(engine, state, _CURVE_GROUPS)
        return {"round": int(state.round)} | {k: v for k, v in measures.items() if v is not None}

    def _metrics(self, engine: Engine, state: ServerState, groups: Sequence[str]) -> dict[str, Any]:
        if engine not in self._evaluators:
            departure = self._departure
            seen = departure.ids if departure.has_rows else []
            self._evaluators[engine] = Evaluator(
                engine, self._run.population, departure.roster, seen
            )
        return flat_metrics(self._evaluators[engine].scores(state, groups))


def _marks(num_rounds: int) -> set[int]:
    """Evenly spaced rounds, from the first tenth to the last."""
    return set(np.ceil(np.linspace(0, num_rounds, _CURVE_POINTS + 1)[1:]).astype(int).tolist())


def _add_gaps(results: list[dict[str, Any]]) -> None:
    """Adds `gap_closed` on the leavers' training loss, if there is a retraining to measure by."""
    losses = {result["method"]: result["metrics"]["forgotten_loss"] for result in results}
    if RETRAIN in losses:
        for result in results:
            loss = losses[result["method"]]
            result["metrics"]["gap_closed"] = metrics.gap_closed(
                loss, losses["none"], losses[RETRAIN]
            )
