"""What an audit returns. Loads no NumPy."""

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

    "Doing nothing" is the unchanged model, which still holds the leavers.

    Attributes:
        verdict: The worst leaver's verdict. From the worst: `not_forgotten`, `damaged`,
            `over_forgotten`, `inconclusive` and `forgotten`.
        reason: The rule that decided the verdict, with its figures.
        per_client: By id, a leaver's `verdict`, `reason`, `gap_closed`, `distance_ratio`, `floor`
            and number of `examples`, the `trace` (the share of its effect that is left), and the
            group of examples that it was `measured_on`.
        measured_on: `forgotten` for the leavers' own rows. Where those are gone, `held_out` or
            `retained`. Several groups are joined by a comma.
        gap_closed: Where the model's loss on the leavers' rows lies: 0 is doing nothing, 1 is
            retraining, and `None` means that those two are equal.
        gap_spread: The standard deviation of `gap_closed` between seeds or, with no other seed, its
            standard error over the examples.
        distance_ratio: The distance from the model's predictions to the paired retraining's,
            divided by the same distance for doing nothing: 0 is retraining, 1 is doing nothing, and
            more is harm.
        floor: The distance ratio of a retraining from a perturbed initialisation, if there is one.
        findings: Each measure over all the leavers, with its value for every retraining.
        attack: Membership inference on each model, if there are examples that nobody trained on.

    Examples:
        >>> from fedjax_unlearn.audit import judge
        >>> stars, retrained = [5, 1, 4, 2], [3.0, 3.0, 3.0, 3.0]
        >>> halfway = judge(stars, model=[4, 2, 3.5, 2.5], nothing=stars, retrained=retrained)
        >>> halfway.verdict, halfway.distance_ratio, halfway.to_json()["gap_closed"]
        ('not_forgotten', 0.5, 0.25)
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
        """Returns every field as plain data."""
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit(Judgement):
    """A run's `Judgement`, with the facts of the run. The fields are the keys of `audit --json`.

    Where a field holds several models, `model` is the run's, `retrained` never met the leavers, and
    `nothing` is the unchanged model: the run, had its requests only kept the leavers out of later
    rounds. `nothing` is absent if the leavers' rows and the model before their request are gone.

    Attributes:
        exact: Whether the model is a retraining.
        round: The number of rounds of every model compared.
        clients: The leavers that were judged.
        not_audited: The leavers that keep an earlier verdict, since their rows have gone since.
        requests: The number, round and method of each request.
        metrics: Each model's measures, as in `run --json`.
        cost: The cost of all the requests together, and of one retraining.
        curve: The run's measures over its rounds.
        strong: U-LiRA, KLoM and the NeurIPS 2023 score, if they were asked for.
        trainings: How many models this audit had to train, shadow models included.
        time: When the audit ended.
        version: The version of this package.
        model_hash: The SHA-256 of the judged model, as in the ledger.
        privacy: For a private run, its `epsilon`, its `delta` and what is `not_covered`.
        pretrained: Whether the run started from given weights, which no audit looks into.
        text: For a language model, each model's `relearning` losses, and `completions` of some of
            the leavers' prompts.
    """

    exact: bool
    round: int
    clients: list[str]
    not_audited: list[str]
    requests: list[dict[str, Any]]
    metrics: dict[str, dict[str, float | None]]
    cost: dict[str, dict[str, float]]
    curve: list[dict[str, Any]]
    strong: dict[str, Any] | None
    trainings: int
    time: str
    version: str
    model_hash: str
    privacy: dict[str, Any] | None = None
    pretrained: bool = False
    text: dict[str, Any] | None = None
