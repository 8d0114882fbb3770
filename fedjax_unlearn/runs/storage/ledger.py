"""The record of each request, and what of it a purge must take out. Loads no JAX."""

import datetime
from collections.abc import Collection, Mapping
from typing import Any

from fedjax_unlearn.audit import Audit
from fedjax_unlearn.runs.storage import migrations
from fedjax_unlearn.runs.storage.manifest import Manifest

# The figures of a verdict that outlast a purge. All but the count are ratios between models.
_FIGURES = ("measured_on", "examples", "gap_closed", "distance_ratio", "trace", "floor")


def now() -> str:
    """The time for a ledger entry."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def approximate_requests(manifest: Manifest) -> list[dict[str, Any]]:
    """The requests since the last retraining, whose clients the model may still hold in part."""
    last_exact = max((entry["request"] for entry in manifest.ledger if entry["exact"]), default=0)
    return list(manifest.ledger[last_exact:])


def clients_of(entry: Mapping[str, Any]) -> list[str]:
    """Those that a request took all or some rows of."""
    return [*entry["clients"], *entry["trimmed"]]


def repeats(entry: Mapping[str, Any]) -> bool:
    """Whether a request ran where the same work gives the same bits. Older entries do not say."""
    return entry.get("machine", {}).get("repeats", True)


def moved_the_model(entry: Mapping[str, Any]) -> bool:
    """Whether a request did more than keep its leavers out of later rounds."""
    changes = entry["hash_before"] != entry["hash_after"], entry["guard"]["kind"] != "none"
    return any(changes) or entry["optimizer_reset"] or entry["rebuilt"]


def reopened(manifest: Manifest, clients: Collection[str]) -> Manifest:
    """The manifest in which files may again derive from these clients."""
    entries = (
        entry | {"cleared": None} if set(clients_of(entry)).intersection(clients) else entry
        for entry in manifest.ledger
    )
    return manifest.replace(ledger=tuple(entries))


def audited(manifest: Manifest, audit: Audit, read: Collection[str]) -> Manifest:
    """The manifest whose requests have their clients' verdicts, after `read`'s rows were read."""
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
    """The manifest whose verdicts are of a model that has changed since."""
    entries = []
    for entry in manifest.ledger:
        audits = entry.get("audits", {})
        entries.append(entry | {"audits": {c: audits[c] | {"is_current": False} for c in audits}})
    return manifest.replace(ledger=tuple(entries))


def has_notes(entry: Mapping[str, Any], manifest: Manifest) -> bool:
    """Whether an entry says something of what its clients' rows held."""
    return bool(entry["refitted"]) or _must_mask(entry, manifest)


def without_notes(manifest: Manifest) -> Manifest:
    """The manifest whose ledger says nothing of what any leaver's rows held."""
    entries, masked = [], {}
    for entry in manifest.ledger:
        entry = entry | {"refitted": []}
        if entry.get("why"):
            entry["why"] = migrations.without_advice(entry["why"])
        if _must_mask(entry, manifest):
            from fedjax_unlearn._internal import hashing  # A receipt loads no NumPy.

            masked[entry["request"]] = [hashing.masked(name) for name in entry["classes"]]
            entry |= {"classes": masked[entry["request"]], "masked": True}
        entries.append(entry)
    erasures = [
        one._replace(classes=masked.get(one.request, one.classes))
        for one in manifest.roster.erasures
    ]
    return manifest.with_erasures(erasures).replace(ledger=tuple(entries))


def _must_mask(entry: Mapping[str, Any], manifest: Manifest) -> bool:
    """A forgotten class keeps its name, unless that is one client's own or a leaver's."""
    holders = clients_of(entry)
    is_personal = len(holders) < 2 or not manifest.roster.left.isdisjoint(holders)
    return bool(entry["classes"]) and not entry.get("masked") and is_personal
