"""What an audit returns. Loads no JAX."""

import dataclasses
from typing import Any

VERDICTS = ("not_forgotten", "damaged", "over_forgotten", "inconclusive", "forgotten")
"""From the worst to the best."""

_NOT_THEIRS = ", which cannot show what the model recalls of the forgotten rows themselves"
MEASURED_ON = {
    "forgotten": "the forgotten rows",
    "held_out": f"held-out rows{_NOT_THEIRS}",
    "retained": f"the retained clients' rows{_NOT_THEIRS}",
}
"""The groups of examples that a verdict can rest on, in words."""


@dataclasses.dataclass(frozen=True)
class Judgement:
    """A verdict for each leaver, and its evidence.

    Attributes:
        verdict: The worst leaver's. From the worst: `not_forgotten`, `damaged`, `over_forgotten`,
            `inconclusive` and `forgotten`.
        reason: The rule that decided it, with its figures.
        per_client: By id, a leaver's `verdict`, `reason`, `gap_closed`, `distance_ratio`, `floor`
            and number of `examples`, the `trace` (the share of its effect that is left), and the
            group that it was `measured_on`.
        measured_on: `forgotten` for the leavers' own rows. Where those are gone, `held_out` or
            `retained`. If both were used, they are joined by a comma.
        gap_closed: On all the leavers' training loss: 0 is doing nothing, 1 is retraining, and
            `None` means that those two are equal.
        gap_spread: Its standard deviation between seeds or, with no other seed, its standard error
            over the examples.
        distance_ratio: From the paired retraining's predictions on those examples, over that of
            doing nothing: 0 is retraining, 1 is doing nothing, and more is harm.
        floor: The distance ratio of a retraining whose start was shaken, if there is one.
        findings: Each measure over all the leavers, with its value for every retraining.
        attack: Membership inference on each model, if there are examples that nobody trained on.
    """

    verdict: str
    reason: str
    per_client: dict[str, dict[str, Any]]
    gap_closed: float | None
    gap_spread: float | None
    distance_ratio: float | None
    floor: float | None
    findings: list[dict[str, Any]]
    attack: dict[str, Any] | None
    measured_on: str = "forgotten"

    def to_json(self) -> dict[str, Any]:
        """The judgement as plain data."""
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True)
class Audit:
    """The audit of a run. The fields are the keys of `audit --json`, and include a `Judgement`'s.

    Where a field holds several models, `model` is the run's, `nothing` is the run had its requests
    only kept the leavers out of later rounds, and `retrained` never met them. There is no `nothing`
    if both the leavers' rows and the model from before their request are gone.

    Attributes:
        exact: Whether the model is a retraining.
        round: The number of rounds of every model compared.
        clients: Those that were judged.
        not_audited: Those that keep an earlier verdict, since their rows have gone in the meantime.
        requests: The number, round and method of each request.
        metrics: Each model's measures, as in `run --json`.
        cost: Of all the requests together, and of one retraining.
        curve: The run's measures over its rounds.
        strong: U-LiRA, KLoM and the NeurIPS 2023 score, if they were asked for.
        trainings: How many models this audit had to train, shadows included.
        time: When it ended.
        version: That of this package.
        model_hash: The SHA-256 of the model that it judged, as in the ledger.
        privacy: For a private run, its `epsilon`, its `delta` and what is `not_covered`.
        pretrained: Whether the run started from given weights, which no audit looks into.
        text: For a language model, each model's `relearning` losses, and `completions` of some of
            the leavers' prompts.
    """

    verdict: str
    reason: str
    exact: bool
    gap_closed: float | None
    gap_spread: float | None
    round: int
    clients: list[str]
    not_audited: list[str]
    requests: list[dict[str, Any]]
    findings: list[dict[str, Any]]
    metrics: dict[str, dict[str, float | None]]
    attack: dict[str, Any] | None
    cost: dict[str, dict[str, float]]
    curve: list[dict[str, Any]]
    strong: dict[str, Any] | None
    per_client: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    distance_ratio: float | None = None
    floor: float | None = None
    trainings: int = 0
    time: str = ""
    version: str = ""
    model_hash: str = ""
    privacy: dict[str, Any] | None = None
    pretrained: bool = False
    text: dict[str, Any] | None = None
    measured_on: str = "forgotten"

    def to_json(self) -> dict[str, Any]:
        """The audit as plain data."""
        return dataclasses.asdict(self)
