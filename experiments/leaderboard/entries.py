"""The leaderboard's rows: our methods as they come, the rivals with what is tuned, and controls."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from experiments.leaderboard.federations import Setting
from experiments.leaderboard.search import Knob, ladder
from fedjax_unlearn import unlearning
from fedjax_unlearn.evaluation.scoreboard import perturbed
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.unlearning import Method, Request

MOST_COST = 2 / 3


class Entry(NamedTuple):
    """A row.

    Attributes:
        make_fn: The method's factory.
        fixed: Its settings that are not tuned. One named `guard` goes to the request.
        knobs: Those that are.
        most_cost: The share of retraining's gradients above which a setting is ruled out. Without
            one, the best FedEraser and FedRecover would be retraining itself.
        rounds_of: Another row. A setting that takes a tenth more rounds than it is ruled out.
    """

    make_fn: Callable[..., Method | unlearning.Policy]
    fixed: Mapping[str, Any] = {}
    knobs: Mapping[str, Knob] = {}
    most_cost: float = MOST_COST
    rounds_of: str | None = None


def retrain_otherwise(share: float = 1.0, shake: bool = False) -> Method:
    """Controls: retraining for a share of the rounds, or from a start with noise of 1e-5."""

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        start = perturbed(request.training.initial) if shake else request.training.initial
        for step in request.retained.federation.rounds(start, round(share * int(state.round))):
            request.retained.count(step.sizes)
        return step.after._replace(round=np.int32(state.round)), {}

    return Method(remove, leaves="retrained")


def neggrad_plus(ascent: float, **settings: Any) -> Method:
    """With 1 − α as the knob, which a ladder suits."""
    return unlearning.neggrad_plus(alpha=1 - ascent, **settings)


def _counts(low: int, high: int, start: int, *limits: int) -> Knob:
    values = (int(value) for value in (0, *ladder(1, high)) if value >= low and value % 1 == 0)
    return Knob(tuple(values), start, (low, *limits))


def _either(first: Any, second: Any) -> Knob:
    return Knob((first, second), first, (first, second))


_NO_RECOVERY: dict[str, Any] = {"recovery_rounds": 0}
_ASCENT_LR = Knob(ladder(1e-6, 10), 0.01)
_FEDRECOVERY = {"scale": Knob(ladder(0.01, 1000), 10), "project": _either(False, True)}
_FEDOSD = {"lr": Knob(ladder(1e-4, 100), 1), "rounds": _counts(1, 100, 10, 100)}
_FEDERASER = {"work": Knob(ladder(0.01, 1), 0.5, (1,)), "interval": _counts(1, 30, 1)}
_FEDRECOVER = {"warmup": _counts(0, 200, 20), "period": _counts(1, 300, 10)}
_BRIEF_FEDRECOVER = _FEDRECOVER | {"warmup": _counts(0, 200, 5)}

FEWER_ROUNDS = {
    f"`retrain`, {share:.0%} of the rounds": Entry(retrain_otherwise, {"share": share})
    for share in (0.1, 0.3, 0.5, 0.8)
}
RETRAIN, NOTHING, FLOOR = "`retrain`", "`drop`", "The floor"
EQUAL_ROUNDS = "`fedrecover`, in `secant`'s rounds"
CONTROLS = {
    RETRAIN: Entry(unlearning.retrain),
    FLOOR: Entry(retrain_otherwise, {"shake": True}),
    NOTHING: Entry(unlearning.drop),
    **FEWER_ROUNDS,
}
OURS = {
    "`auto`": Entry(unlearning.auto),
    "`secant`": Entry(unlearning.secant),
    "`coupled`": Entry(unlearning.coupled),
    "`residual`": Entry(unlearning.residual),
}
RIVALS = {
    "`fedrecover`": Entry(unlearning.fedrecover, {}, _FEDRECOVER),
    "`fedrecover`, at a third": Entry(
        unlearning.fedrecover, {"final": 2}, _BRIEF_FEDRECOVER, 1 / 3
    ),
    # One client's abnormal estimate costs a whole round, so the tolerance is at its widest.
    EQUAL_ROUNDS: Entry(
        unlearning.fedrecover, {"final": 2, "tolerance": 0}, _BRIEF_FEDRECOVER, math.inf, "`secant`"
    ),
    "`federaser`": Entry(unlearning.federaser, {}, _FEDERASER),
    "`federaser`, at a third": Entry(unlearning.federaser, {}, _FEDERASER, 1 / 3),
    "`fedrecovery`": Entry(unlearning.fedrecovery, {"guard": "none"}, _FEDRECOVERY),
    "`fedosd`": Entry(unlearning.fedosd, _NO_RECOVERY, _FEDOSD, math.inf),
    "`fedosd`, no guard": Entry(
        unlearning.fedosd, _NO_RECOVERY | {"guard": "none"}, _FEDOSD, math.inf
    ),
    "`ascent`, by loss": Entry(
        unlearning.ascent, {}, {"stop": Knob(ladder(1e-3, 1000), 1), "lr": _ASCENT_LR}
    ),
    "`ascent`, by distance": Entry(
        unlearning.ascent,
        {"radius": 0.58},
        {"distance": Knob(ladder(1e-3, 1000), 2), "lr": _ASCENT_LR},
    ),
    "`neggrad_plus`": Entry(
        neggrad_plus,
        {},
        {"ascent": Knob(ladder(1e-5, 0.7), 0.05), "epochs": Knob(ladder(1e-4, 100), 3)},
    ),
    "`puf`": Entry(unlearning.puf, _NO_RECOVERY, {"scale": Knob(ladder(1e-3, 1000), 2)}),
    "`fedquit`": Entry(
        unlearning.fedquit,
        _NO_RECOVERY,
        {"lr": Knob(ladder(1e-7, 1), 1e-3), "epochs": _counts(1, 100, 1)},
    ),
}
AFTER_A_BACKDOOR = {
    "`fedosd`, no guard, 100 rounds": Entry(
        unlearning.fedosd,
        _NO_RECOVERY | {"guard": "none", "rounds": 100},
        {"lr": _FEDOSD["lr"]._replace(start=0.03)},
        math.inf,
    ),
    "`fedrecovery`, `ogd` guard": Entry(unlearning.fedrecovery, {"guard": "ogd"}, _FEDRECOVERY),
}
WITH_TABLES = {"`reset_rows`": Entry(unlearning.reset_rows)}


def entries_of(setting: Setting) -> dict[str, Entry]:
    """A setting's rows."""
    # More rounds than these are over the limit of cost.
    most = int(ladder(1, MOST_COST * setting.rounds)[-1])
    training_on = {
        "`negate`": Entry(unlearning.negate, {}, {"recovery_rounds": _counts(0, most, 10, most)}),
        "`finetune`": Entry(unlearning.finetune, {}, {"rounds": _counts(1, most, 10, most)}),
    }
    rivals = RIVALS | (AFTER_A_BACKDOOR if setting.backdoor else {}) | training_on
    return OURS | rivals | CONTROLS | (WITH_TABLES if setting.tables else {})
