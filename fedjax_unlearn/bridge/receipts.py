"""A recorder's ledger, with its receipts and purges. It loads no JAX."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal import files, outputs
from fedjax_unlearn._internal.errors import InputError, in_order
from fedjax_unlearn.audit import receipts as pages
from fedjax_unlearn.bridge.folder import ARRAYS, Folder, Manifest, files_in

_WHAT = {
    "model": "the model, and the server optimizer's state",
    "guard": "gradients on the leavers' examples, or the direction of a removal",
    "history": "models and aggregates of past rounds",
    "shares": "means of the retained clients' own updates in past rounds",
    "leftovers": "files of a round or a request that was cut short",
    "foreign": "files that were put in the folder and may hold anything; move them out",
}
_TRAINED = ("model", "guard", "history", "shares")


def forgotten(manifest: Manifest) -> list[str]:
    """The ids of the leavers so far.

    Args:
        manifest: The recording as it is stored.
    """
    return in_order(name for one in manifest.get("ledger", ()) for name in one["clients"])


def entry(number: int, time: str, leavers: Sequence[str], removal: Any) -> dict[str, Any]:
    """A request's entry in the ledger, with the keys that a run's entry has.

    Args:
        number: Counts the requests, from 1.
        time: When it was served.
        leavers: Who went.
        removal: What `unlearning.forget` gives.
    """
    return {
        "request": number,
        "time": time,
        "clients": in_order(leavers),
        **{key: [] for key in ("rows", "classes", "trimmed")},
        "method": removal.method.name,
        "settings": dict(removal.method.settings),
        **removal.history.requests[-1]._asdict(),
        **{
            key: getattr(removal, key)
            for key in ("why", "estimated_error", "noise", "info", "cost")
        },
        "purged": None,
    }


def receipt(folder: Folder, client: object = None, output: Any = None) -> dict[str, Any]:
    """Lists every request with what remains of it, or gives one client's receipt.

    Args:
        folder: The recorder's folder.
        client: A client's id, or `None` for all requests.
        output: An `.html` file, to write that client's receipt as a page too.
    """
    manifest = _manifest(folder)
    items, requests = _items(folder, manifest), []
    for one in manifest["ledger"]:
        later = (x["request"] for x in manifest["ledger"][one["request"] - 1 :] if x["exact"])
        exact_from = next(later, None)
        remains = [item for item in items if not (exact_from and item["kind"] in _TRAINED)]
        since = None if remains or not exact_from else manifest["ledger"][exact_from - 1]["time"]
        facts = {"made_exact_by": None if one["exact"] else exact_from, "remains": remains}
        requests.append(one | facts | {"audits": {}, "cleared": since})
    if client is not None:
        members = list(map(str, manifest["clients"]))
        found = pages.personal(requests, str(client), members, manifest["round"])
        if output is not None:
            outputs.write_page(files.local_path(output, "output"), pages.page(found))
        return found
    if output is not None:
        raise InputError("A page is the receipt of one person. Name one with --client.")
    remains = requests[-1]["remains"] if requests else []
    return {"round": manifest["round"], "requests": requests, "remains": remains}


def purge(
    folder: Folder, drop_guard: bool = True, keep_history: bool = False, dry_run: bool = False
) -> dict[str, Any]:
    """Deletes what derives from the leavers, and says what went, what remains and what that costs.

    Args:
        folder: The recorder's folder.
        drop_guard: Whether the guard goes too.
        keep_history: Whether the history and the shares stay, as the last request left them.
        dry_run: Whether to delete nothing.
    """
    _manifest(folder)
    found = receipt(folder)["remains"]
    spared = {
        "model",
        "foreign",
        *["guard"] * (not drop_guard),
        *["history", "shares"] * keep_history,
    }
    deleted = {item["kind"]: item for item in found if item["kind"] not in spared}
    if not dry_run:
        with folder.writing() as manifest:
            if deleted.keys() & {"history", "shares"}:
                history: dict[str, Any] = {"models": {}, "means": {}}
                manifest |= {"history": history, "shares": [], "start": manifest["round"]}
            if "guard" in deleted:
                manifest["guard"] = None
            time = pages.now()
            ledger = [one | {"purged": one["purged"] or time} for one in manifest["ledger"]]
            folder.commit(manifest | {"ledger": ledger})
            if ledger:
                folder.drop_replies()
    consequences = {
        "history": "secant and fedrecovery for any client so far, so the next request retrains. "
        "--keep_history keeps them.",
        "guard": "Protection of the removals so far: later rounds may bring the leavers back.",
    }
    return {
        "dry_run": dry_run,
        "deleted": list(deleted.values()),
        "remains": [item for item in found if item["kind"] in spared],
        "rules_out": [text for kind, text in consequences.items() if kind in deleted],
    }


def _manifest(folder: Folder) -> Manifest:
    manifest = folder.manifest()
    if not manifest:
        raise InputError(f"No round has been recorded in {folder.path}.")
    return manifest


def _items(folder: Folder, manifest: Manifest) -> list[dict[str, Any]]:
    """All that may derive from a leaver. The first model and the cohorts hold nothing of one."""

    def named(*keys: str) -> list[Path]:
        return [folder.path / ARRAYS / one["file"] for one in files_in([manifest[k] for k in keys])]

    paths = {kind: named(kind) for kind in _TRAINED} | {
        "model": named("model", "opt_state"),
        "leftovers": folder.leftovers(manifest),
        "foreign": [path for path in folder.foreign() if not pages.is_record(path)],
    }
    return [
        {
            "kind": kind,
            "what": what,
            "paths": [path.relative_to(folder.path).as_posix() for path in paths[kind]],
            "bytes": _size(paths[kind]),
        }
        for kind, what in _WHAT.items()
        if paths[kind]
    ]


def _size(paths: Iterable[Path]) -> int:
    everything = (one for path in paths for one in (path, *path.rglob("*")))
    return sum(path.stat().st_size for path in everything if path.is_file())
