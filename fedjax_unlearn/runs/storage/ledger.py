"""The ledger's entries, one for each request: verdicts, notes, and privacy spent. Loads no JAX."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

from fedjax_unlearn._internal.accounting import Spending
from fedjax_unlearn.audit import Audit
from fedjax_unlearn.runs.config import NAMED_DATA_SETS
from fedjax_unlearn.runs.storage.manifest import Manifest

# The figures of a verdict that outlast a purge. All but the count are ratios between models.
_FIGURES = ("measured_on", "examples", "gap_closed", "distance_ratio", "trace", "floor")
_NEVER_COVERED = ("who the clients are", "the run's folder: its history, metrics and audits")


def approximate_requests(manifest: Manifest) -> list[dict[str, Any]]:
    """Lists the requests since the last retraining, whose clients the model may hold in part.

    Args:
        manifest: The run as it is stored.
    """
    last_exact = max((entry["request"] for entry in manifest.ledger if entry["exact"]), default=0)
    return list(manifest.ledger[last_exact:])


def clients_of(entry: Mapping[str, Any]) -> list[str]:
    """Lists the clients that a request took all or some rows of.

    Args:
        entry: A request's entry in the ledger.
    """
    return [*entry["clients"], *entry["trimmed"]]


def moved_the_model(entry: Mapping[str, Any]) -> bool:
    """Whether a request did more than keep its leavers out of later rounds.

    Args:
        entry: A request's entry in the ledger.
    """
    changes = entry["hash_before"] != entry["hash_after"], entry["guard"]["kind"] != "none"
    return any(changes) or entry["optimizer_reset"] or entry["rebuilt"]


def reopened(manifest: Manifest, clients: Collection[str]) -> Manifest:
    """Clears the `cleared` mark of some clients' requests, since new files derive from them.

    Args:
        manifest: The run as it is stored.
        clients: The clients' ids.
    """
    entries = (
        entry | {"cleared": None} if set(clients_of(entry)).intersection(clients) else entry
        for entry in manifest.ledger
    )
    return manifest.replace(ledger=tuple(entries))


def audited(manifest: Manifest, audit: Audit, read: Collection[str]) -> Manifest:
    """Enters an audit's verdicts in the entries of their clients' requests.

    Args:
        manifest: The run as it is stored.
        audit: The audit.
        read: The clients whose forgotten rows the audit has read.
    """
    facts = {"time": audit.time, "round": audit.round, "model_hash": audit.model_hash}
    facts["requests"] = len(manifest.ledger)
    entries = []
    for entry in reopened(manifest, read).ledger:
        verdicts = {
            name: {key: audit.per_client[name][key] for key in ("verdict", *_FIGURES)} | facts
            for name in clients_of(entry)
            if name in audit.per_client
        }
        entries.append(entry | {"audits": entry.get("audits", {}) | verdicts})
    return manifest.replace(ledger=tuple(entries))


def with_outdated_audits(manifest: Manifest) -> Manifest:
    """Marks every verdict as that of a model which has changed since.

    Args:
        manifest: The run as it is stored.
    """
    entries = []
    for entry in manifest.ledger:
        audits = entry.get("audits", {})
        entries.append(entry | {"audits": {c: audits[c] | {"is_current": False} for c in audits}})
    return manifest.replace(ledger=tuple(entries))


def has_notes(entry: Mapping[str, Any], manifest: Manifest) -> bool:
    """Whether an entry says something about what its clients' rows held.

    Args:
        entry: A request's entry in the ledger.
        manifest: The run as it is stored.
    """
    return bool(entry["refitted"]) or _must_mask(entry, manifest)


def without_notes(manifest: Manifest) -> Manifest:
    """Takes out of the ledger all that it says about what any leaver's rows held.

    Args:
        manifest: The run as it is stored.
    """
    entries = []
    masked = {}
    for entry in manifest.ledger:
        entry = entry | {"refitted": []}
        if _must_mask(entry, manifest):
            from fedjax_unlearn._internal import hashing  # A receipt loads no NumPy.

            masked[entry["request"]] = [hashing.masked(name) for name in entry["classes"]]
            entry |= {"classes": masked[entry["request"]], "masked": True}
        entries.append(entry)
    erasures = [
        one._replace(classes=masked.get(one.request, one.classes))
        for one in manifest.membership.erasures
    ]
    return manifest.with_erasures(erasures).replace(ledger=tuple(entries))


def _must_mask(entry: Mapping[str, Any], manifest: Manifest) -> bool:
    """Whether a forgotten class's name is personal: only one client or a leaver had it."""
    holders = clients_of(entry)
    is_personal = len(holders) < 2 or not manifest.membership.left.isdisjoint(holders)
    return bool(entry["classes"]) and not entry.get("masked") and is_personal


def privacy(manifest: Manifest) -> dict[str, Any]:
    """Gives `{"privacy": ...}` with `epsilon`, `delta` and `not_covered`, or `{}` without noise.

    ε is against someone who sees every model that the run has held. It is `None` if no finite ε
    holds, and `unbounded_by` then says why.

    Args:
        manifest: The run as it is stored.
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
    """Counts the noisy rounds. A retraining reads the data again, so its rounds count too.

    Args:
        manifest: The run as it is stored.
    """
    config = manifest.config.train
    ledger = manifest.ledger
    membership = manifest.membership
    joins = list(membership.joined.values())
    leavers = [(one, membership.enrolments[at]) for one in ledger for at in one["intakes"].values()]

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
