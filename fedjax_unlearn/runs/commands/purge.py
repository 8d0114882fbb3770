"""Deletes what derives from forgotten clients, but for the model and the record of requests."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.files import replacing
from fedjax_unlearn.audit import receipts as pages
from fedjax_unlearn.runs.storage import ledger, migrations
from fedjax_unlearn.runs.storage.manifest import Manifest
from fedjax_unlearn.runs.storage.receipts import Inventory
from fedjax_unlearn.runs.storage.store import Store, delete

if TYPE_CHECKING:
    from fedjax_unlearn.runs.session import Session

log = logging.getLogger(__name__)


def purge(
    store: Store,
    session_fn: Callable[[], "Session"],
    *,
    drop_guard: bool,
    keep_history: bool,
    dry_run: bool,
) -> dict[str, Any]:
    """Purges a run, and says what was deleted, what remains and what that rules out.

    Args:
        store: The run's folder.
        session_fn: Opens the run, for a purge that must read the data. Most purges load no JAX.
        drop_guard: Whether the guards go too.
        keep_history: Whether the history and the shares stay, as the last request left them.
        dry_run: Whether to delete nothing.
    """
    before = store.manifest()
    found = {item["kind"]: item for item in Inventory(store, before).of_all()}
    spared = {
        "model",
        "foreign",
        *["guard"] * (not drop_guard),
        *["history", "shares"] * keep_history,
    }
    if any(one.rows for one in _without_needless_hashes(before).membership.erasures):
        spared.add("hashes")
    deleted = {kind: item for kind, item in found.items() if kind not in spared}
    remains = [item for kind, item in found.items() if kind in spared]
    if not dry_run and before.ledger:
        after = _with_data(_without(store, before, set(deleted)), session_fn)
        if after != before:
            store.commit(after)
        if "reports" in deleted:
            _replace_reports(store, after, deleted["reports"]["paths"])
        store.sweep()
        remains = Inventory(store, after).of_all()
    if "guard" in found and not drop_guard:
        log.warning(
            "The guard stays. It holds the leavers' examples, or gradients from which those can be "
            "reconstructed. --drop_guard deletes it, and with it the protection of later rounds."
        )
    if "foreign" in found:
        names = name_some(found["foreign"]["paths"])
        log.warning(f"{names} is not the run's, and stays. Receipts list it until it is moved.")
    return {
        "dry_run": dry_run,
        "deleted": list(deleted.values()),
        "remains": remains,
        "rules_out": _consequences(before, set(deleted)),
    }


def _without(store: Store, manifest: Manifest, kinds: set[str]) -> Manifest:
    """The manifest that no longer names these kinds of file, and has no note on anyone's rows."""
    if "partition" in kinds and manifest.partition is not None:
        from fedjax_unlearn.runs.clients import enrolment

        hashes = enrolment.read_partition(store, manifest.partition)
        retained = {
            name: own for name, own in hashes.items() if name not in manifest.membership.left
        }
        for name, erased in (
            pair for one in manifest.membership.erasures for pair in one.rows.items()
        ):
            if name in retained:
                gone = set(erased)
                retained[name] = retained[name][[f"{x:016x}" not in gone for x in retained[name]]]
        manifest = manifest.replace(partition=enrolment.save_partition(store, retained))
    emptied: dict[str, dict[str, Any]] = {
        "history": {"history": (), "history_start": manifest.round},
        "shares": {"shares": (), "lacking_shares": []},
        "snapshots": {"snapshots": {}},
        "references": {"references": {}},
        "metrics": {"metrics": None},
        "guard": {"guards": {}},
    }
    for kind in kinds & emptied.keys():
        manifest = manifest.replace(**emptied[kind])
    manifest = ledger.without_notes(migrations.without_advice(_without_needless_hashes(manifest)))
    now = pages.now()
    entries = (entry | {"purged": entry["purged"] or now} for entry in manifest.ledger)
    return manifest.replace(ledger=tuple(entries))


def _without_needless_hashes(manifest: Manifest) -> Manifest:
    """Drops the hashes of rows that stay out anyway, as their client or partition lacks them."""
    members = () if manifest.partition else manifest.membership.members
    return manifest.with_erasures(
        [
            one._replace(rows={name: own for name, own in one.rows.items() if name in members})
            for one in manifest.membership.erasures
        ]
    )


def _with_data(manifest: Manifest, session_fn: Callable[[], "Session"]) -> Manifest:
    """Takes out what only the data can tell: an encoder's entries, and rows of a class."""
    count = len(manifest.ledger)
    is_stale = manifest.encoder_as_of < count and not manifest.guards
    has_classes = any(entry["classes"] for entry in manifest.ledger[manifest.partition_as_of :])
    if not is_stale and not (manifest.partition and has_classes):
        return manifest
    from fedjax_unlearn.runs.clients import enrolment
    from fedjax_unlearn.runs.storage import checkpoints

    try:
        run = session_fn()
        enrolment.require_unaltered(run.manifest, run.population)
        refit = run.members.refit(run.state) if is_stale else None
    except InputError as error:
        log.warning(f"A part of this purge needs the data, and is left for the next. {error}")
        return manifest
    if manifest.partition and has_classes:
        owners, left = run.population.owners, manifest.membership.left
        hashes = {c: run.population.dataset.row_hashes[owners[c]] for c in owners if c not in left}
        partition = enrolment.save_partition(run.store, hashes)
        manifest = manifest.replace(partition=partition, partition_as_of=count)
    if refit is None:
        return manifest
    encoder = refit.backend.encoder  # type: ignore[attr-defined]
    if encoder != run.members.encoder:
        checkpoint = checkpoints.save_state(run.store, encoder, refit.state_fn(run.state))
        manifest = ledger.with_outdated_audits(manifest).replace(checkpoint=checkpoint)
        if manifest.history and refit.record_fn:
            manifest = run.history.mapped(refit.record_fn, refit.update_fn).named_in(manifest)
    return manifest.replace(encoder_as_of=count)


def _replace_reports(store: Store, manifest: Manifest, names: list[str]) -> None:
    """Leaves the verdicts in place of the reports."""
    files = pages.purged_report(manifest.ledger)
    for name, content in files.items():
        with replacing(store.folder / name) as stream:
            stream.write(content.encode())
    for name in set(names) - files.keys():
        delete(store.folder / name)


def _consequences(manifest: Manifest, kinds: set[str]) -> list[str]:
    consequences = {
        "history": (
            f"Methods that need rounds 1 to {manifest.round}: fedrecovery, and secant, coupled, "
            "staggered and residual for any client that trained in them, so the next request "
            "retrains. --at cannot name those rounds. --keep_history keeps them."
        ),
        "snapshots": "--at=before:N for the requests so far.",
        "guard": "Protection of the removals so far: later rounds may bring the leavers back.",
    }
    return [text for kind, text in consequences.items() if kind in kinds]
