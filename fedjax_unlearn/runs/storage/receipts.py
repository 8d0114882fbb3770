"""Receipts: each request, and what in the run's folder still derives from it. Loads no JAX."""

import bisect
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal.errors import in_order
from fedjax_unlearn.audit import receipts as pages
from fedjax_unlearn.runs.storage import ledger
from fedjax_unlearn.runs.storage import manifest as manifests
from fedjax_unlearn.runs.storage.manifest import File, Manifest
from fedjax_unlearn.runs.storage.store import REPORTS, TENSORBOARD, Store

Item = dict[str, Any]
"""Files of one `kind`: `what` they hold, their `paths`, and their `bytes`."""

_WHAT = {
    "model": "the training state",
    "guard": "gradients on the leavers' examples, or the examples",
    "history": "models and aggregates of past rounds",
    "shares": "means of the retained clients' own updates in past rounds",
    "metrics": "losses of past rounds",
    "snapshots": "models from just before requests",
    "references": "models that an audit trained",
    "partition": "hashes of the synthetic clients' rows",
    "hashes": 'hashes of the forgotten rows, until they are erased and "update" has seen that',
    "notes": "the ledger's notes on classes and columns",
    "reports": "plots, measures and any texts of past models",
    "leftovers": "files of a command that was cut short",
    "foreign": "files that were put in the run's folder and may hold anything; move them out",
}
_WITH_ENCODER = ", with the classes, categories, items and scales that were fitted to their rows"
# A request names the folders of more files than this, or a receipt would grow as requests squared.
_MOST_PATHS = 32


class Inventory:
    """A run's files, measured once, and which of them derive from each request's clients.

    An approximate removal leaves a model that still derives from its leavers, so all that was
    trained from that model does too, until a retraining.
    """

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self._exact = [entry["request"] for entry in manifest.ledger if entry["exact"]]
        self._hashed = {one.request for one in manifest.membership.erasures if one.rows}
        self._numbers = sorted(map(int, manifest.snapshots))
        snapshots = [manifest.snapshots[str(number)] for number in self._numbers]
        self._snapshots = [file.path for file in snapshots]
        self._snapshot_bytes = [0, *itertools.accumulate(map(store.size_of, snapshots))]
        reports = [store.folder / name for name in REPORTS if (store.folder / name).exists()]
        reports = [path for path in reports if not pages.is_record(path)]
        # A retraining writes TensorBoard's files afresh.
        events = filter(Path.exists, [store.folder / TENSORBOARD])
        files: dict[str, Iterable[File | None]] = {
            "model": [manifest.checkpoint],
            "guard": manifest.guards.values(),
            "history": [chunk.file for chunk in manifest.history],
            "shares": [chunk.file for chunk in manifest.shares],
            "metrics": [manifest.metrics],
            "references": manifest.references.values(),
            "partition": [manifest.partition],
            "hashes": [File(manifests.NAME, "")],
            "notes": [File(manifests.NAME, "")],
            "reports": self._as_files(reports),
            "reports and events": self._as_files([*reports, *events]),
            "leftovers": self._as_files(store.leftovers(manifest)),
            "foreign": self._as_files(x for x in store.foreign() if not pages.is_record(x)),
        }
        self._measured = {}
        for key, own in files.items():
            found = list(filter(None, own))
            self._measured[key] = [file.path for file in found], sum(map(store.size_of, found))

    def exact_from(self, request: int) -> int | None:
        """Finds the first retraining from a request on, if there has been one.

        Args:
            request: The request's number.
        """
        at = bisect.bisect_left(self._exact, request)
        return self._exact[at] if at < len(self._exact) else None

    def of_request(self, request: int) -> list[Item]:
        """Lists the files that derive from the clients of one request.

        Args:
            request: The request's number.
        """
        return [
            item | {"paths": _few(item["paths"])} for item in self._items(request, _MOST_PATHS + 1)
        ]

    def of_all(self) -> list[Item]:
        """What derives from the clients of any request, with every path."""
        # A later request's list of a kind holds an earlier one's.
        last = {
            item["kind"]: entry["request"]
            for entry in self._manifest.ledger
            for item in self._items(entry["request"], 1)
        }
        return [
            next(item for item in self._items(last[kind], None) if item["kind"] == kind)
            for kind in _WHAT
            if kind in last
        ]

    def _items(self, request: int, most_snapshots: int | None) -> Iterator[Item]:
        manifest = self._manifest
        exact_from = self.exact_from(request)
        entry = manifest.ledger[request - 1]
        count = bisect.bisect_right(self._numbers, exact_from or len(manifest.ledger))
        # An audit that reads a cleared request's rows again takes that mark away.
        is_open = not entry.get("cleared")
        has_classes = entry["classes"] and request > manifest.partition_as_of
        trained = ("model", "guard", "history", "shares", "metrics")
        applies = dict.fromkeys(trained, not exact_from) | {
            "references": is_open,
            "partition": entry["purged"] is None or has_classes,
            "hashes": request in self._hashed,
            "notes": ledger.has_notes(entry, manifest),
            "reports": is_open,
        }
        for kind, what in _WHAT.items():
            if kind == "snapshots":
                paths = self._snapshots[: min(count, most_snapshots or count)]
                size = self._snapshot_bytes[count]
            else:
                has_events = kind == "reports" and not exact_from
                paths, size = self._measured["reports and events" if has_events else kind]
            if kind == "model" and request > manifest.encoder_as_of:
                what += _WITH_ENCODER
            if paths and applies.get(kind, True):
                yield {"kind": kind, "what": what, "paths": paths, "bytes": size}

    def _as_files(self, paths: Iterable[Path]) -> list[File]:
        return [File(path.relative_to(self._store.folder).as_posix(), "") for path in paths]


def _few(paths: Sequence[str]) -> list[str]:
    """The paths or, if there are many, the folders that hold them."""
    if len(paths) <= _MOST_PATHS:
        return list(paths)
    return list(dict.fromkeys(path.partition("/")[0] for path in paths))


@contextlib.contextmanager
def dating(store: Store) -> Iterator[None]:
    """Surrounds a step that deletes files, and dates the requests of which nothing is left.

    Args:
        store: The run's folder.
    """
    manifest = store.manifest()
    before = Inventory(store, manifest)
    pending = [
        entry["request"]
        for entry in manifest.ledger
        if not entry.get("cleared") or before.of_request(entry["request"])
    ]
    yield
    manifest = store.manifest()
    after = Inventory(store, manifest)
    cleared = {"cleared": pages.now()}
    done = {request for request in pending if not after.of_request(request)}
    if done:
        entries = (one | cleared if one["request"] in done else one for one in manifest.ledger)
        store.commit(manifest.replace(ledger=tuple(entries)))


def status(manifest: Manifest) -> dict[str, Any]:
    """Returns the JSON of the `status` command.

    Args:
        manifest: The run as it is stored.
    """
    return {
        "round": manifest.round,
        "clients": in_order(manifest.membership.members),
        "unknown": in_order(manifest.membership.unknown),
        "forgotten": manifest.forgotten,
        "requests": len(manifest.ledger),
        "stored_rounds": sum(chunk.stop - chunk.start for chunk in manifest.history),
        "format": manifest.format,
        "machines": manifest.machines,
        "config": manifest.config.options(),
    } | ledger.privacy(manifest)


def receipt(store: Store, manifest: Manifest) -> dict[str, Any]:
    """Lists every request, with the retraining that has made it exact since, and what remains.

    Args:
        store: The run's folder.
        manifest: The run as it is stored.
    """
    inventory = Inventory(store, manifest)
    requests = list[dict[str, Any]]()
    for entry in manifest.ledger:
        made_exact_by = None if entry["exact"] else inventory.exact_from(entry["request"])
        facts = {"made_exact_by": made_exact_by, "remains": inventory.of_request(entry["request"])}
        if facts["remains"]:
            facts["cleared"] = None
        requests.append({"audits": {}, "cleared": None} | entry | facts)
    found = {"round": manifest.round, "requests": requests, "remains": inventory.of_all()}
    return found | training_facts(manifest)


def training_facts(manifest: Manifest) -> dict[str, Any]:
    """Gives what bears on any removal: the `privacy` spent, and whether it was `pretrained`.

    Args:
        manifest: The run as it is stored.
    """
    is_pretrained = manifest.start or manifest.config.train.pretrained
    return ledger.privacy(manifest) | ({"pretrained": True} if is_pretrained else {})


def personal_receipt(store: Store, manifest: Manifest, client: str) -> dict[str, Any]:
    """Gives what the ledger says of one client, and names no other client.

    Args:
        store: The run's folder.
        manifest: The run as it is stored.
        client: A client's id.
    """
    everyone = receipt(store, manifest)["requests"]
    found = pages.personal(everyone, client, manifest.membership.members, manifest.round)
    return found | training_facts(manifest)
