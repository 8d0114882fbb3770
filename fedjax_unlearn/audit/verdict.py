"""The rules of the paired audit, which give each leaver a verdict."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn._internal.errors import in_order
from fedjax_unlearn._internal.tasks import NEXT_TOKEN
from fedjax_unlearn.audit import attacks
from fedjax_unlearn.audit.metrics import Outputs
from fedjax_unlearn.audit.paired import Attack, Closeness, Finding, Models
from fedjax_unlearn.audit.result import MEASURED_ON, VERDICTS, Judgement

# A distance ratio under NEAR is always close enough to retraining, and one over FAR never is.
NEAR, FAR = 0.5, 0.8
# A difference of up to this many floors, or this many standard errors, may be chance.
FLOORS, ERRORS = 2, 3
GAP_TOLERANCE = 0.2
TRACE_TOLERANCE = 1 / 3
QUALITY_TOLERANCE = 0.02
TEXT_LOSS_TOLERANCE = 0.05
BACKDOOR_TOLERANCE = 0.05
AUC_TOLERANCE = 0.1
# Noise can match the retraining on fewer examples than this by chance.
FEW_EXAMPLES = 10


class Absent(NamedTuple):
    """A leaver whose rows are gone, and which is judged on the inputs that remain.

    Attributes:
        nothing: The outputs on those inputs of a model that still holds the leaver, if any does.
        is_alone: Whether it is the only leaver in that model, so that no other can hide it.
    """

    nothing: Outputs | None
    is_alone: bool = True


def remaining_group(groups: Collection[str]) -> str | None:
    """Picks the group on which damage to the model is measured, if there is one.

    Args:
        groups: The names of the groups of examples that there are.
    """
    return next((name for name in ("held_out", "retained") if name in groups), None)


def judge_models(
    groups: Mapping[str, Models],
    owners: Mapping[str, np.ndarray],
    *,
    exact: Collection[str] = (),
    planters: Collection[str] | None = None,
    baselines: Mapping[str, Outputs] | None = None,
    absent: Mapping[str, Absent] | None = None,
) -> Judgement:
    """Judges each leaver, and gives the worst of their verdicts.

    Args:
        groups: The models' outputs by group of examples, such as `forgotten` and `held_out`.
        owners: For `forgotten`, and for `forgotten_held_out` if known, each example's client.
        exact: The leavers that a retraining is known to have removed.
        planters: The clients that planted the backdoor, if that is known.
        baselines: For some leavers, another model's outputs on `forgotten` to stand for doing
            nothing, so that the removal of other leavers cannot pass for theirs.
        absent: The leavers that have no example in `forgotten`.
    """
    forgotten = groups.get("forgotten")
    rows = _rows_by_owner(owners.get("forgotten", np.empty(0)))
    held_out_rows = _rows_by_owner(owners.get("forgotten_held_out", np.empty(0)))
    source = next((name for name in attacks.NON_MEMBERS if name in groups), None)
    elsewhere = remaining_group(groups)
    quality, is_damaged = _quality(elsewhere, groups[elsewhere]) if elsewhere else (None, False)
    shared = _Shared(
        quality,
        is_damaged,
        Closeness.of(groups[elsewhere], "the") if elsewhere else None,
        groups["backdoor"].quality("backdoor success") if "backdoor" in groups else None,
        Attack.on(forgotten, groups[source]) if source and forgotten else None,
    )
    per_client: dict[str, dict[str, Any]] = {}
    for client in in_order([*rows, *(absent or ())]):
        suspect = planters is None or client in planters
        if forgotten and client in rows:
            nothing = (baselines or {}).get(client, forgotten.nothing)
            own = forgotten._replace(nothing=nothing).take(rows[client])
            attack = shared.attack
            if source and len(rows) > 1:
                others = groups[source]
                others = others.take(held_out_rows[client]) if client in held_out_rows else others
                attack = Attack.on(own, others)
            closeness = Closeness.of(own, "the leaver's")
            group, limits = "forgotten", ""
            rules = _rules(closeness, attack, shared, suspect)
        else:
            assert absent and elsewhere
            nothing = absent[client].nothing or groups[elsewhere].retrained
            closeness = Closeness.of(groups[elsewhere]._replace(nothing=nothing), "the")
            group = elsewhere
            limits = f" Its rows are gone, so it was measured on {MEASURED_ON[group]}."
            rules = _rules_without_rows(closeness, absent[client], shared, suspect)
        if client in exact:
            rules = iter([("forgotten", "A retraining has removed the leaver, which is exact.")])
        verdict, reason = next(rules)
        per_client[client] = {"verdict": verdict, "reason": reason + limits, "measured_on": group}
        per_client[client] |= closeness.figures()
        if group != "forgotten":  # A gap in others' loss says nothing of the leaver.
            per_client[client]["gap_closed"] = None

    def badness(client: str) -> tuple[int, bool, float]:
        own = per_client[client]
        return -VERDICTS.index(own["verdict"]), client not in exact, own["distance_ratio"] or 0

    pooled = Closeness.of(forgotten, "the leavers'") if forgotten else shared.closeness
    assert pooled is not None
    worst = max(per_client, key=badness)
    reason, loss = per_client[worst]["reason"], pooled.loss
    if len(per_client) > 1:
        count = sum(one["verdict"] == "forgotten" for one in per_client.values())
        tally = f"{count:,} of {len(per_client):,} are forgotten"
        reason = f"{tally}, and {worst!r} fares worst. {reason}"
    gap = abs(loss.target - loss.nothing) if forgotten else 0
    attack = shared.attack
    spread = loss.spread if loss.retrained[1:] else pooled.loss_error
    findings = loss, shared.quality, shared.backdoor, attack and attack.auc
    return Judgement(
        verdict=per_client[worst]["verdict"],
        reason=reason,
        per_client=per_client,
        gap_closed=pooled.gap_closed if forgotten else None,
        gap_spread=spread / gap if gap else None,
        distance_ratio=pooled.distance_ratio,
        floor=pooled.floor,
        findings=[one._asdict() for one in findings if one],
        attack=attack.to_json() | {"non_members": source} if attack else None,
        measured_on=",".join(sorted({one["measured_on"] for one in per_client.values()})),
    )


class _Shared(NamedTuple):
    """What is measured once for all the leavers; the first three on other clients' examples."""

    quality: Finding | None
    is_damaged: bool
    closeness: Closeness | None
    backdoor: Finding | None
    attack: Attack | None


def _rules(
    closeness: Closeness, attack: Attack | None, shared: _Shared, may_have_planted: bool
) -> Iterator[tuple[str, str]]:
    """The verdict and the reason of each rule that applies. The first decides."""
    backdoor = shared.backdoor if may_have_planted else None
    if backdoor and backdoor.model - backdoor.target > BACKDOOR_TOLERANCE:
        yield "not_forgotten", f"The backdoor has survived: {backdoor}."
    verdict, reason = _by_closeness(closeness)
    # Many small leavers give an attack the power that each lacks, and it counts against any of
    # them that is not like the retraining on its own examples.
    for one in (attack, shared.attack if verdict != "forgotten" else None):
        if one and _advantage(one) > 1:
            yield "not_forgotten", f"Membership inference succeeds: {one.auc}."
    if shared.is_damaged:
        yield "damaged", f"The removal has hurt the model: {shared.quality}."
    if attack and verdict == "forgotten" and _advantage(attack) < -1:
        yield "over_forgotten", f"The removal overshot, which marks the leaver out: {attack.auc}."
    may_be_chance = closeness.examples < FEW_EXAMPLES and not closeness.is_equal
    other = shared.closeness
    if verdict == "forgotten" and may_be_chance and other:
        ratio = other.distance_ratio or 0
        if ratio >= max(FAR, FLOORS * (other.floor or 0)):
            reason = (
                "The model is like the retrained one on the leaver's few examples, which may be "
                f"chance: on other data, its distance ratio is {ratio:.2f}."
            )
            yield "inconclusive", reason
    yield verdict, reason


def _rules_without_rows(
    closeness: Closeness, absent: Absent, shared: _Shared, may_have_planted: bool
) -> Iterator[tuple[str, str]]:
    """Like `_rules`, by the leaver's effect on the predictions for other inputs."""
    backdoor = shared.backdoor if may_have_planted else None
    if backdoor and backdoor.model - backdoor.target > BACKDOOR_TOLERANCE:
        yield "not_forgotten", f"The backdoor has survived: {backdoor}."
    if shared.is_damaged:
        yield "damaged", f"The removal has hurt the model: {shared.quality}."
    if closeness.is_equal:
        yield "forgotten", "The model's predictions are the retraining's."
    ratio, trace, floor = closeness.distance_ratio, closeness.trace, closeness.floor or 0
    if ratio is None or trace is None:
        yield "inconclusive", "No model that holds the leaver is left to measure its effect by."
        return
    figures = f"the distance ratio is {ratio:.2f}, and the trace {trace:.2f}"
    is_left = trace > TRACE_TOLERANCE + floor**2 / 2
    if is_left and ratio**2 - trace**2 < NEAR**2:
        yield "not_forgotten", f"The model still shows the leaver's effect: {figures}."
    if is_left or ratio >= min(max(NEAR, FLOORS * floor), FAR):
        yield "inconclusive", f"The model is like neither retraining nor doing nothing: {figures}."
    if not absent.is_alone:
        yield "inconclusive", f"The removal of other leavers may pass for this one's: {figures}."
    yield "forgotten", f"The model is like the retrained one: {figures}."


def _by_closeness(closeness: Closeness) -> tuple[str, str]:
    loss, ratio, trace = closeness.loss, closeness.distance_ratio, closeness.trace
    if closeness.is_equal:
        return "forgotten", "The model's predictions are the retraining's."
    if ratio is None or trace is None:
        return "inconclusive", f"Doing nothing equals retraining, and the model does not: {loss}."
    floor = closeness.floor or 0
    figures = f"the distance ratio is {ratio:.2f}"
    figures += f" over a floor of {floor:.2f}" * (closeness.floor is not None) + f", and {loss}"

    gap = abs(loss.target - loss.nothing)
    chance = max(ERRORS * closeness.loss_error, FLOORS * closeness.loss_floor)
    matches = abs(loss.model - loss.target) <= max(GAP_TOLERANCE * gap, chance)
    # Half of the floor's square is the paired retraining's own noise, which both differences hold.
    is_left = trace > TRACE_TOLERANCE + floor**2 / 2
    if ratio < min(max(NEAR, FLOORS * floor), FAR) and matches and not is_left:
        return "forgotten", f"The model is like the retrained one: {figures}."
    if floor >= 1 and ratio <= FLOORS * floor and gap <= ERRORS * closeness.loss_floor:
        return "inconclusive", f"The leaver's effect is lost in training's own noise: {figures}."
    # Far off the line from doing nothing to retraining, the trace is largely chance.
    is_between = ratio**2 - trace**2 < NEAR**2
    if not (is_left and is_between):
        if matches or (not is_between and loss.fits_another_seed()):
            return "inconclusive", (
                "The loss is like a retraining's and the predictions are not, as after noise or "
                f"in a retraining with another seed: {figures}."
            )
        if loss.model > max(loss.target, loss.nothing):
            return "over_forgotten", f"The removal overshot, which marks the leaver out: {figures}."
    return "not_forgotten", f"The model still holds the leaver's data: {figures}."


def _advantage(attack: Attack) -> float:
    """The AUC on the model less that on the retraining, in tolerances."""
    return (attack.auc.model - attack.auc.target) / max(AUC_TOLERANCE, ERRORS * attack.error)


def _quality(group: str, models: Models) -> tuple[Finding, bool]:
    """The task's measure of quality, and whether the model's is worse than both controls'."""
    outputs = models.model
    title = f"{group.replace('_', '-')} {outputs.task.quality.replace('rmse', 'RMSE')}"
    found = models.quality(title)
    if outputs.task.has_classes:
        # Among a few examples, a single one is more than the tolerance.
        allowed = max(QUALITY_TOLERANCE, 1.5 / len(outputs.labels))
        is_worse = found.model < min(found.nothing, found.target) - allowed
    else:
        is_worse = found.model > max(found.nothing, found.target) * (1 + QUALITY_TOLERANCE)
    if outputs.task is NEXT_TOKEN:
        is_worse &= found.model > max(found.nothing, found.target) ** (1 + TEXT_LOSS_TOLERANCE)
    return found, is_worse and not found.fits_another_seed()


def _rows_by_owner(owners: np.ndarray) -> dict[str, np.ndarray]:
    ids, codes, sizes = np.unique(owners.astype(str), return_inverse=True, return_counts=True)
    parts = np.split(np.argsort(codes, kind="stable"), np.cumsum(sizes))
    return dict(zip(ids.tolist(), parts, strict=False))
