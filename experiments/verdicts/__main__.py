"""The audit's verdicts on removals whose truth is known.

    python -m experiments.verdicts --data_dir=FOLDER

The folder holds `adult`, `mnist`, `mnist-writers` and `ml-100k`. The rules were chosen on seeds 100
and 101. Each setting is recorded as it ends, and `--settings=` only prints what is recorded.
"""

import collections
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from experiments import recording
from experiments.verdicts import removals
from fedjax_unlearn.audit import paired, verdict
from fedjax_unlearn.audit.result import VERDICTS

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of data sets.", required=True)
_SETTINGS = flags.DEFINE_list("settings", list(removals.SETTINGS), "What to measure again.")

SEEDS = (0, 1, 2)
_TITLES = {
    "drop": "Dropping",
    "half": "Half a removal",
    "noise": "Tuned noise",
    "default": "The default removal",
    "retrain": "Retraining",
}


def judged(case: removals.Case, seed: int) -> dict[str, Any]:
    """Each removal's verdict, from outputs alone: the audit is not told which one is exact."""
    row = {"seed": seed} | {key: getattr(case, key) for key in ("kind", "client", "size", "ran")}
    references = [case.outputs[name] for name in ("drop", "retrain", "shaken")]
    for name in _TITLES:
        groups = paired.by_group(case.outputs[name], *references)  # type: ignore[arg-type]
        owners = {
            group: np.full(len(groups[group].model.labels), case.client)
            for group in groups
            if group.startswith("forgotten")
        }
        planters = [case.client] * (case.kind == "backdoor")
        found = verdict.judge_models(groups, owners, planters=planters).per_client[case.client]
        row[name] = {key: found[key] for key in ("verdict", "gap_closed", "distance_ratio")}
    return row | {"floor": found["floor"]}


def markdown(rows: Iterable[dict[str, Any]]) -> str:
    """How often each removal got each verdict."""
    rows = list(rows)
    lines = [["Removal", *(f"`{one}`" for one in reversed(VERDICTS))], ["---", *["---:"] * 5]]
    for name, title in _TITLES.items():
        counts = collections.Counter(row[name]["verdict"] for row in rows)
        lines.append([title, *(str(counts[one] or "") for one in reversed(VERDICTS))])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(_: Sequence[str]) -> None:
    for setting in _SETTINGS.value:
        folder = Path(_DATA_DIR.value)
        rows = [
            judged(one, seed) for seed in SEEDS for one in removals.cases(setting, folder, seed)
        ]
        recording.record("verdicts", setting, rows)
    recorded = json.loads((recording.RESULTS / "verdicts.json").read_text())
    rows = [row for own in recorded.values() for row in own]
    print(f"All {len(rows)} leavers:\n\n{markdown(rows)}")
    noisy = [row for row in rows if row["floor"] >= verdict.NEAR]
    if noisy:
        print(f"\nThe {len(noisy)} of them whose floor is 0.5 or more:\n\n{markdown(noisy)}")


if __name__ == "__main__":
    app.run(main)
