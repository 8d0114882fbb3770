"""Deletes what derives from forgotten clients, but for the training state and the ledger."""

import logging
from typing import Any

from fedjax_unlearn.runs.storage import ledger
from fedjax_unlearn.runs.storage.manifest import Manifest
from fedjax_unlearn.runs.storage.store import Store, delete

log = logging.getLogger(__name__)


def purge(store: Store, *, drop_guard: bool, dry_run: bool) -> dict[str, Any]:
    """Purges, or with `dry_run` only says what that would delete, keep and rule out."""
    before = store.manifest()
    spared = {"model", "hashes"} if drop_guard else {"model", "hashes", "guard"}
    found: dict[str, dict[str, Any]] = {}
    for entry in before.ledger:
        for item in ledger.remains(store, before, entry["request"]):
            # A later request's list of a kind holds an earlier one's.
            found[item["kind"]] = item
    deleted = {kind: item for kind, item in found.items() if kind not in spared}
    if not dry_run and before.ledger:
        after = _without(store, before, set(deleted))
        if after != before:
            store.commit(after)
        for name in deleted.get("reports", {"paths": ()})["paths"]:
            delete(store.folder / name)
        store.sweep()
    if "guard" in found and not drop_guard:
        log.warning(
            "The guard stays. It holds the leavers' examples, or gradients from which those can be "
            "reconstructed. --drop_guard deletes it, and with it the protection of later rounds."
        )
    return {
        "dry_run": dry_run,
        "deleted": list(deleted.values()),
        "remains": [item for kind, item in found.items() if kind in spared],
        "rules_out": _consequences(before, set(deleted)),
    }


def _without(store: Store, manifest: Manifest, kinds: set[str]) -> Manifest:
    """The manifest that no longer names these kinds of file."""
    if "partition" in kinds and manifest.partition is not None:
        # It loads JAX, which most purges can do without.
        from fedjax_unlearn.runs.clients import enrolment

        hashes = enrolment.read_partition(store, manifest.partition)
        gone = set(manifest.forgotten)
        retained = {name: own for name, own in hashes.items() if name not in gone}
        for name, erased in (pair for one in manifest.roster.erasures for pair in one.rows.items()):
            if name in retained:
                own = retained[name]
                retained[name] = own[[f"{word:016x}" not in erased for word in own]]
        manifest = manifest.replace(partition=enrolment.save_partition(store, retained))
    emptied: dict[str, dict[str, Any]] = {
        "history": {"history": (), "history_start": manifest.round},
        "snapshots": {"snapshots": {}},
        "references": {"references": {}},
        "metrics": {"metrics": None},
        "guard": {"guards": {}},
    }
    for kind in kinds & emptied.keys():
        manifest = manifest.replace(**emptied[kind])
    entries = (entry | {"purged": entry["purged"] or ledger.now()} for entry in manifest.ledger)
    return manifest.replace(ledger=tuple(entries))


def _consequences(manifest: Manifest, kinds: set[str]) -> list[str]:
    consequences = {
        "history": (
            f"Methods that need rounds 1 to {manifest.round}: fedrecovery, and coupled and "
            "residual for any client that trained in them. retrain still works, and writes a new "
            "history. --at cannot name those rounds."
        ),
        "snapshots": "--at=before:N for the requests so far.",
        "guard": "Protection of the removals so far: later rounds may bring the leavers back.",
    }
    return [text for kind, text in consequences.items() if kind in kinds]
