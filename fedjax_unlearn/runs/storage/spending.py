"""What a private run has spent, from its manifest alone. Loads no JAX."""

import itertools
import math
from typing import Any

from fedjax_unlearn._internal.accounting import Spending
from fedjax_unlearn.runs.config import NAMED_DATA_SETS
from fedjax_unlearn.runs.storage.manifest import Manifest

_NEVER_COVERED = ("who the clients are", "the run's folder: its history, metrics and audits")


def privacy(manifest: Manifest) -> dict[str, Any]:
    """`{"privacy": ...}` with `epsilon`, `delta` and what is `not_covered`; `{}` without noise.

    ε is against someone who sees every model that the run has held. It is `None` if no finite ε
    holds, and `unbounded_by` then says why.
    """
    config = manifest.config.train
    if not config.noise_multiplier:
        return {}
    causes = [
        f"request {one['request']} ({one['method']}) read data without noise"
        for one in manifest.ledger
        if one["reads_data"]
    ]
    if not manifest.encoder_is_public and manifest.config.data.dataset not in NAMED_DATA_SETS:
        causes.append("the classes, categories and scales were fitted to the data without noise")
    epsilon = math.inf if causes else rounds_spent(manifest).epsilon(config.dp_delta)
    start = ["the starting weights"] * bool(config.init_from or config.pretrained)
    facts = {
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "delta": min(1.0, config.dp_delta + manifest.extra_delta),
        "not_covered": [*_NEVER_COVERED, *start],
        "unbounded_by": causes,
    }
    return {"privacy": facts}


def rounds_spent(manifest: Manifest) -> Spending:
    """A retraining reads the others' data again, so its rounds count on top of the run's."""
    config, ledger, roster = manifest.config.train, manifest.ledger, manifest.roster
    joins = list(roster.joined.values())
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
    return Spending(tuple(counts), config.clients_per_round, config.noise_multiplier)
