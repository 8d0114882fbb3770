"""What an audit returns. Loads no JAX."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Audit:
    """The verdict and its evidence. The fields are the keys of `audit --json`.

    Where a field holds several models, `model` is the run's, `nothing` is the run had its requests
    only kept the leavers out of later rounds, and `retrained` never met them.

    Attributes:
        verdict: `forgotten`, `not_forgotten`, `over_forgotten`, `damaged` or `inconclusive`.
        reason: The rule that decided, with its figures.
        exact: Whether the model is a retraining, and so holds nothing whatever the verdict.
        gap_closed: On the leavers' training loss: 0 is doing nothing, 1 is retraining, and `None`
            means that those two cannot be told apart.
        gap_spread: The standard deviation between retrainings, on the same scale.
        round: The number of rounds of every model compared.
        clients: Those whose forgotten examples were audited.
        not_audited: Forgotten clients whose rows the data no longer has.
        requests: The number, round and method of each request.
        findings: Each measure that the rules looked at, with its value for every retraining.
        metrics: Each model's measures, as in `run --json`.
        attack: Membership inference on each model, if there are examples that nobody trained on.
        cost: Of all the requests together, and of one retraining.
        curve: The run's measures over its rounds.
        strong: U-LiRA and the NeurIPS 2023 score, if they were asked for.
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

    def to_json(self) -> dict[str, Any]:
        """The audit as plain data."""
        return dataclasses.asdict(self)
