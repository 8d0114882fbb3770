"""All that is there only to open the manifests of earlier releases. Loads no JAX.

A release that adds a key to `run.json` or to a ledger entry gives its old value here. Two kinds of
old rule live with their readers, since new runs use them or write them too: `FIRST_READING` in
`data`, and that of pretrained models in `_internal.hub`.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal import accounting
from fedjax_unlearn.runs.storage.ledger import rounds_spent
from fedjax_unlearn.runs.storage.manifest import Manifest

_OLD_VALUES: dict[str, Any] = {
    "reading": 1,
    "fits_task": False,
    "start": None,
    "partition_as_of": 0,
    "encoder_is_public": False,
    "extra_delta": 0.0,
    "shares": [],
    "lacking_shares": [],
}
# The only methods of release 220a45f that read no data.
_READ_NO_DATA = ("retrain", "drop", "noise")


def upgraded(stored: dict[str, Any], folder: Path) -> Manifest:
    """Parses a manifest of this release or of any earlier one.

    Args:
        stored: The content of `run.json`, without its format and its checksum.
        folder: The run's folder.
    """
    ledger = [_entry(entry) for entry in stored["ledger"]]
    # Only a retraining used to fit the encoder again.
    last_exact = max((entry["request"] for entry in ledger if entry["exact"]), default=0)
    old_values: dict[str, Any] = _OLD_VALUES | {"encoder_as_of": last_exact, "machines": []}
    manifest = Manifest.from_json(old_values | stored | {"ledger": ledger})
    if "extra_delta" in stored:
        return manifest
    return manifest.replace(extra_delta=_delta_of_cut_tails(manifest, folder))


def without_advice(manifest: Manifest) -> Manifest:
    """Takes out of each entry's `why` the advice of an error, which release 220a45f kept there.

    Args:
        manifest: The run that is being purged.
    """
    entries = [dict(entry) for entry in manifest.ledger]
    for entry in entries:
        if entry.get("why"):
            entry["why"] = re.sub(r"\. Point `dataset` .*|`", "", entry["why"]).rstrip(".") + "."
    return manifest.replace(ledger=tuple(entries))


def _entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A ledger entry with the keys that were added since it was written."""
    reads_data = entry["method"] not in _READ_NO_DATA or entry["guard"]["kind"] != "none"
    # An entry without a `first_round` may have changed any round.
    old_values: dict[str, Any] = {
        "reads_data": reads_data,
        "first_round": 0,
        "places": {},
        "refitted": [],
    }
    return dict(entry) | {key: value for key, value in old_values.items() if key not in entry}


def _delta_of_cut_tails(manifest: Manifest, folder: Path) -> float:
    """What the rounds of a run from release 220a45f add to δ, since their noise ended at 5.4σ."""
    noise = manifest.config.train.noise_multiplier
    if not noise:
        return 0.0
    # Noise cannot be compressed, so each parameter takes over two bytes of the checkpoint.
    size = sum(path.stat().st_size for path in (folder / manifest.checkpoint.path).rglob("*"))
    return accounting.cut_tail_delta(len(rounds_spent(manifest).populations), noise, size // 2)
