"""What a private run has spent, from its manifest alone. Loads no JAX."""

import itertools
from typing import TYPE_CHECKING, Any

from fedjax_unlearn import accounting

if TYPE_CHECKING:
    from fedjax_unlearn.runs.storage.manifest import Manifest

_NEVER_COVERED = (
    "who the clients are",
    "what is fitted to the data: classes, categories and scales",
    "the run's folder: its history, metrics and audits",
)


def privacy(manifest: "Manifest") -> dict[str, Any]:
    """`{"privacy": ...}` with `epsilon`, `delta` and what is `not_covered`; `{}` without noise.

    It is against someone who sees every model that the run has held. A retraining reads the others'
    data again, so its rounds count on top of those that it replaces.
    """
    config, ledger, roster = manifest.config.train, manifest.ledger, manifest.roster
    if not config.noise_multiplier:
        return {}
    joins = [roster.intakes[at] for at in roster.members.values()]
    leavers = [(one, roster.intakes[at]) for one in ledger for at in one["intakes"].values()]

    def populations(stays: list[tuple[int, int]], rounds: int) -> list[int]:
        changes = [0] * (manifest.round + 1)
        for first, stop in [*zip(joins, itertools.repeat(rounds)), *stays]:
            changes[min(first, stop)] += 1
            changes[stop] -= 1
        return list(itertools.accumulate(changes))[:rounds]

    counts = populations([(first, one["round"]) for one, first in leavers], manifest.round)
    for entry in (one for one in ledger if one["exact"]):
        later = [(at, entry["round"]) for one, at in leavers if one["request"] > entry["request"]]
        counts += populations(later, entry["round"])
    requests = [
        f"request {one['request']} ({one['method']}), which read data without noise"
        for one in ledger
        if reads_data(one["method"], one["guard"]["kind"])
    ]
    noise, delta = config.noise_multiplier, config.dp_delta
    spent = accounting.epsilon(counts, config.clients_per_round, noise, delta)
    start = ["the starting weights"] * bool(config.init_from or config.pretrained)
    not_covered = [*_NEVER_COVERED, *start, *requests]
    return {"privacy": {"epsilon": spent, "delta": delta, "not_covered": not_covered}}


def reads_data(method: str, guard: str) -> bool:
    """Whether a removal puts something into the model that is from data and has no noise."""
    return method not in ("retrain", "drop", "noise") or guard != "none"
