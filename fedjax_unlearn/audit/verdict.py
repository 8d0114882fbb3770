"""The rules by which an audit judges a model against doing nothing and against retrainings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn.audit import attacks, metrics
from fedjax_unlearn.audit.metrics import Outputs

Groups = Mapping[str, Outputs]
"""A model's outputs on `forgotten`, `retained`, and whichever other groups the run has."""

SPREADS = 3
GAP_TOLERANCE = 0.2
QUALITY_TOLERANCE = 0.02
BACKDOOR_TOLERANCE = 0.05
AUC_TOLERANCE = 0.1
# Non-members, from the nearest to the leavers' distribution to the farthest.
_NON_MEMBERS = ("forgotten_held_out", "unknown", "held_out")


class Finding(NamedTuple):
    """One measure for the model, for doing nothing, and for each retraining."""

    measure: str
    model: float
    nothing: float
    retrained: list[float]

    @property
    def target(self) -> float:
        """The mean of the retrainings."""
        return float(np.mean(self.retrained))

    @property
    def spread(self) -> float:
        """Their standard deviation."""
        return float(np.std(self.retrained, ddof=1))

    @property
    def band(self) -> float:
        """How far one more retraining could be from `target` by chance."""
        return SPREADS * self.spread * math.sqrt(1 + 1 / len(self.retrained))

    def __str__(self) -> str:
        return (
            f"{self.measure} is {self.model:.3g}, against {self.target:.3g} ± {self.spread:.2g} "
            f"for retraining and {self.nothing:.3g} for doing nothing"
        )


class Judgement(NamedTuple):
    """A verdict with its evidence.

    Attributes:
        verdict: `forgotten`, `not_forgotten`, `over_forgotten`, `damaged` or `inconclusive`.
        reason: The rule that decided, with its figures.
        gap_closed: Against the first retraining; `None` if there is no gap to speak of.
        gap_spread: The retrainings' standard deviation, as a share of the gap.
        findings: What the rules looked at.
        attack: The attack on the `model`, on `nothing` and on the first `retrained` model.
    """

    verdict: str
    reason: str
    gap_closed: float | None
    gap_spread: float | None
    findings: list[Finding]
    attack: dict[str, Any] | None


def judge(model: Groups, nothing: Groups, retrained: Sequence[Groups]) -> Judgement:
    """Judges a model, given at least three retrainings of which the first shares its seed."""
    models = [model, nothing, *retrained]

    def finding(measure: str, values: Sequence[float]) -> Finding:
        return Finding(measure, float(values[0]), float(values[1]), [float(x) for x in values[2:]])

    name, values = metrics.misfits([one["forgotten"] for one in models])
    trace, quality = finding(f"the leavers' {name}", values), finding(*_quality(models))
    backdoor = membership = None
    attack: dict[str, Any] | None = None
    if "backdoor" in model:
        backdoor = finding("backdoor success", [_accuracy(one["backdoor"]) for one in models])
    if group := next((name for name in _NON_MEMBERS if name in model), None):
        results = _attack(models, group)
        membership = finding("the attack's AUC", [result["auc"] for result in results])
        error = attacks.auc_error(len(model["forgotten"].labels), len(model[group].labels))
        attack = dict(zip(("model", "nothing", "retrained"), results, strict=False))
        attack |= {"non_members": group, "auc_error": error}

    gap = trace.target - trace.nothing
    left_trace = gap > trace.band and trace.retrained[0] > trace.nothing
    signals = [
        *([(trace, -1, min(max(trace.band, GAP_TOLERANCE * gap), gap / 2))] if left_trace else []),
        *([(backdoor, 1, max(backdoor.band, BACKDOOR_TOLERANCE))] if backdoor else []),
        *(
            [(membership, 1, max(membership.band, SPREADS * error, AUC_TOLERANCE))]
            if membership
            else []
        ),
    ]
    verdict, reason = _decide(trace, quality, signals, left_trace, two_sided=(trace, membership))
    closed = spread = None
    if left_trace:
        closed = metrics.gap_closed(trace.model, trace.nothing, trace.retrained[0])
        spread = trace.spread / (trace.retrained[0] - trace.nothing)
    findings = [one for one in (trace, quality, backdoor, membership) if one]
    return Judgement(verdict, reason, closed, spread, findings, attack)


def _decide(
    trace: Finding,
    quality: Finding,
    signals: Sequence[tuple[Finding, int, float]],
    left_trace: bool,
    two_sided: Sequence[Finding | None],
) -> tuple[str, str]:
    """Each signal has the sign of a model that still holds the leavers, and a tolerance."""
    if quality.measure.endswith("RMSE"):
        harm, allowed = quality.model - quality.target, QUALITY_TOLERANCE * quality.target
    else:
        harm, allowed = quality.target - quality.model, QUALITY_TOLERANCE
    if not harm <= max(allowed, quality.band):
        return "damaged", f"The removal has hurt the model: {quality}."
    if not left_trace:
        return "inconclusive", f"Doing nothing cannot be told from retraining: {trace}."
    for finding, sign, tolerance in signals:
        if sign * (finding.model - finding.target) > tolerance:
            return "not_forgotten", f"The model still holds the leavers' data: {finding}."
    for finding, sign, tolerance in signals:
        if finding in two_sided and not sign * (finding.target - finding.model) <= tolerance:
            return (
                "over_forgotten",
                f"The removal overshot, which marks the leavers out: {finding}.",
            )
    return "forgotten", f"The model is like a retrained one on every measure: {trace}."


def _accuracy(outputs: Outputs) -> float:
    return outputs.task.quality_fn(outputs.values, outputs.labels)


def _quality(models: Sequence[Groups]) -> tuple[str, list[float]]:
    """On held-out data or, if the run has none, on the retained clients' training examples."""
    group = "held_out" if "held_out" in models[0] else "retained"
    outputs, name = [one[group] for one in models], group.replace("_", "-")
    task = outputs[0].task
    title = task.quality.replace("rmse", "RMSE")
    return f"{name} {title}", [task.quality_fn(one.values, one.labels) for one in outputs]


def _attack(models: Sequence[Groups], others: str) -> list[dict[str, Any]]:
    """No model is calibrated by itself, or by the retraining that shares its seed."""
    confidences = np.stack(
        [
            np.concatenate([one[name].confidences() for name in ("forgotten", others)])
            for one in models
        ]
    )
    num_members = len(models[0]["forgotten"].labels)
    return [
        attacks.calibrated_attack(
            own, confidences[[i for i in range(3, len(models)) if i != at]], num_members
        )
        for at, own in enumerate(confidences)
    ]
