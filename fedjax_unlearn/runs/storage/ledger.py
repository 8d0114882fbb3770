"""The record of each request, and what on disk still derives from its clients. Loads no JAX."""

import contextlib
import datetime
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fedjax_unlearn import __version__
from fedjax_unlearn.audit import Audit
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.runs.storage import manifest as manifests
from fedjax_unlearn.runs.storage import spending
from fedjax_unlearn.runs.storage.manifest import File, Manifest
from fedjax_unlearn.runs.storage.store import TENSORBOARD, Store

# Written beside a run for people to look at, from models that the leavers helped to train.
REPORTS = ("stages.png", "report.html", "report.json", "report.csv", "report.tex")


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


def audited(manifest: Manifest, audit: Audit) -> Manifest:
    """The manifest whose requests have their clients' verdicts, which outlast a purge."""
    facts = {"time": audit.time, "round": audit.round, "model_hash": audit.model_hash}
    facts["requests"] = len(manifest.ledger)
    entries = []
    for entry in reopened(manifest, audit.clients).ledger:
        judged = (name for name in clients_of(entry) if name in audit.per_client)
        verdicts = {name: {"verdict": audit.per_client[name]["verdict"]} | facts for name in judged}
        entries.append(entry | {"audits": entry.get("audits", {}) | verdicts})
    return manifest.replace(ledger=tuple(entries))


@contextlib.contextmanager
def dating(store: Store) -> Iterator[None]:
    """Around a writer's step that deletes: notes the time for requests of which nothing is left."""
    manifest = store.manifest()
    pending = [
        entry["request"]
        for entry in manifest.ledger
        if not entry.get("cleared") or remains(store, manifest, entry["request"])
    ]
    yield
    manifest = store.manifest()
    if done := {request for request in pending if not remains(store, manifest, request)}:
        entries = (e | {"cleared": now()} if e["request"] in done else e for e in manifest.ledger)
        store.commit(manifest.replace(ledger=tuple(entries)))


def remains(store: Store, manifest: Manifest, request: int) -> list[dict[str, Any]]:
    """What in the run's folder derives from the clients of one request.

    An approximate removal leaves a model that still derives from them, so all that was trained
    from that model does too, until a retraining.
    """
    entry = manifest.ledger[request - 1]
    exact_from = next((e["request"] for e in manifest.ledger[request - 1 :] if e["exact"]), None)
    kept: dict[str, tuple[str, list[File]]] = {}
    if exact_from is None:
        kept["model"] = (
            "the training state, with its lists of classes and items",
            [manifest.checkpoint],
        )
        kept["guard"] = (
            "gradients on the leavers' examples, or the examples",
            [*manifest.guards.values()],
        )
        kept["history"] = "models and aggregates of past rounds", [c.file for c in manifest.history]
        kept["metrics"] = "losses of past rounds", [manifest.metrics] if manifest.metrics else []
    snapshots = [
        f for n, f in manifest.snapshots.items() if exact_from is None or int(n) <= exact_from
    ]
    kept["snapshots"] = "models from just before requests", snapshots
    # An audit that reads a cleared request's rows again takes that mark away.
    if not entry.get("cleared"):
        kept["references"] = "models that an audit trained", [*manifest.references.values()]
    if manifest.partition and entry["purged"] is None:
        kept["partition"] = "hashes of the synthetic clients' rows", [manifest.partition]
    if any(erasure.rows for erasure in manifest.roster.erasures if erasure.request == request):
        text = 'hashes of the forgotten rows, until they are erased and "update" has seen that'
        kept["hashes"] = text, [File(manifests.NAME, "")]
    # A retraining writes TensorBoard's files afresh.
    names = (*REPORTS, TENSORBOARD) if exact_from is None else REPORTS
    found = [File(name, "") for name in names if (store.folder / name).exists()]
    if not entry.get("cleared"):
        kept["reports"] = "plots, measures and any texts of past models", found
    paths = (path.relative_to(store.folder).as_posix() for path in store.leftovers(manifest))
    kept["leftovers"] = "files of a command that was cut short", [File(one, "") for one in paths]
    return [
        {
            "kind": kind,
            "what": what,
            "paths": [f.path for f in files],
            "bytes": sum(map(store.size_of, files)),
        }
        for kind, (what, files) in kept.items()
        if files
    ]


def receipt(store: Store, manifest: Manifest) -> dict[str, Any]:
    """Every request, with the retraining that has made it exact since, and what remains."""
    requests: list[dict[str, Any]] = []
    for entry in manifest.ledger:
        later = (one["request"] for one in manifest.ledger[entry["request"] :] if one["exact"])
        made_exact_by = None if entry["exact"] else next(later, None)
        on_disk = remains(store, manifest, entry["request"])
        facts = {"made_exact_by": made_exact_by, "remains": on_disk}
        requests.append({"audits": {}, "cleared": None} | entry | facts)
    return {"round": manifest.round, "requests": requests} | training_facts(manifest)


def training_facts(manifest: Manifest) -> dict[str, Any]:
    """What bears on any removal: the `privacy` spent, and whether the model was `pretrained`."""
    is_pretrained = manifest.start or manifest.config.train.pretrained
    return spending.privacy(manifest) | ({"pretrained": True} if is_pretrained else {})


def personal_receipt(store: Store, manifest: Manifest, client: str) -> dict[str, Any]:
    """What the ledger says of one client. It names no other."""
    requests = [one for one in receipt(store, manifest)["requests"] if client in clients_of(one)]
    if not requests:
        cause = "is still in training" if client in manifest.roster.members else "is in no request"
        raise InputError(f'Client {client!r} {cause}. "receipt" alone lists the requests.')
    last, keys = requests[-1], ("request", "time", "round", "method", "exact")
    exact_by = last["request"] if last["exact"] else last["made_exact_by"]
    audit = last["audits"].get(client)
    if audit is not None:
        audit = dict(audit)
        audit["is_current"] = (audit.pop("requests"), audit["round"]) == (
            len(manifest.ledger),
            manifest.round,
        )
    # A later request's list of a kind holds an earlier one's.
    left = {item["kind"]: item for one in requests for item in one["remains"]}
    times = [one["cleared"] for one in requests]
    return {
        "client": client,
        "time": now(),
        "version": __version__,
        "requests": [
            {key: one[key] for key in keys} | {"whole": client in one["clients"]}
            for one in requests
        ],
        "exact_since": exact_by and manifest.ledger[exact_by - 1]["time"],
        "repeats": bool(exact_by) and repeats(manifest.ledger[exact_by - 1]),
        "verdict": audit["verdict"] if audit else "not audited",
        "audit": audit,
        "remains": [{key: item[key] for key in ("kind", "what")} for item in left.values()],
        "cleared": max(times) if all(times) and not left else None,
    } | training_facts(manifest)
