"""The record of each request, and what on disk still derives from its clients. Loads no JAX."""

import datetime
from typing import Any

from fedjax_unlearn.runs.storage import manifest as manifests
from fedjax_unlearn.runs.storage.manifest import File, Manifest
from fedjax_unlearn.runs.storage.store import Store

# Written beside a run for people to look at, from models that the leavers helped to train.
REPORTS = ("stages.png", "report.html", "report.json", "report.csv", "report.tex")
TENSORBOARD = "tensorboard"


def now() -> str:
    """The time for a ledger entry."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def approximate_requests(manifest: Manifest) -> list[dict[str, Any]]:
    """The requests since the last retraining, whose clients the model may still hold in part."""
    last_exact = max((entry["request"] for entry in manifest.ledger if entry["exact"]), default=0)
    return list(manifest.ledger[last_exact:])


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
    kept["references"] = "models that an audit trained", [*manifest.references.values()]
    if manifest.partition and entry["purged"] is None:
        kept["partition"] = "hashes of the synthetic clients' rows", [manifest.partition]
    if any(erasure.rows for erasure in manifest.roster.erasures if erasure.request == request):
        text = 'hashes of the forgotten rows, until they are erased and "update" has seen that'
        kept["hashes"] = text, [File(manifests.NAME, "")]
    # A retraining writes TensorBoard's files afresh.
    names = (*REPORTS, TENSORBOARD) if exact_from is None else REPORTS
    found = [File(name, "") for name in names if (store.folder / name).exists()]
    kept["reports"] = "plots and measures of past models", found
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
    requests = []
    for entry in manifest.ledger:
        later = (one["request"] for one in manifest.ledger[entry["request"] :] if one["exact"])
        made_exact_by = None if entry["exact"] else next(later, None)
        on_disk = remains(store, manifest, entry["request"])
        requests.append(entry | {"made_exact_by": made_exact_by, "remains": on_disk})
    return {"round": manifest.round, "requests": requests}
