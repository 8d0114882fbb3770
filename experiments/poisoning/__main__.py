"""Which aggregator stops which attack, and how often `trace` names the right clients.

    python -m experiments.poisoning --data_dir=FOLDER

The folder holds `adult` and `mnist`. `trace` was tuned on MNIST, but for one limit, which was
chosen on other seeds of Adult.
"""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from experiments import recording
from experiments.poisoning import attacks, tracing

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of data sets.", required=True)
_PARTS = flags.DEFINE_list("parts", None, "What to measure again; all if not given.")

PARTS: dict[str, Callable[[Path], Any]] = {
    "attacks": lambda _: attacks.study(),
    **{name: functools.partial(tracing.study, name) for name in tracing.DATA_SETS},
    "time": tracing.time_in_rounds,
}


def attack_table(found: dict[str, dict[str, list[dict[str, Any]]]]) -> str:
    """Means over the seeds, and counts over all of them."""
    titles = (
        "Attack",
        "Aggregator",
        "Success",
        "Attackers named",
        "Honest named",
        "Removed",
        "Retrained",
    )
    lines = [[*titles, "The default ran"], ["---"] * 8]
    for attack, by_rule in found.items():
        for rule, seeds in by_rule.items():
            means = [
                f"{np.mean([one[key] for one in seeds]):.0%}"
                for key in ("trained", "removed", "retrained")
            ]
            named, attackers, honest = (
                sum(one[key] for one in seeds) for key in ("named", "attackers", "honest")
            )
            ran = [one["method"] for one in seeds]
            methods = ", ".join(f"{ran.count(name)} `{name}`" for name in dict.fromkeys(ran))
            cells = [f"{named} of {attackers}", str(honest), *means[1:], methods]
            lines.append([attack, f"`{rule}`", means[0], *cells])
    return _markdown(lines)


def trace_table(recorded: dict[str, Any]) -> str:
    """For each setting, the trials with each outcome."""
    titles = (
        "Data",
        "Clients",
        "Poisoners",
        "They rank first",
        "All are suspects",
        "No honest suspect",
    )
    lines = [[*titles], ["---"] * 6]
    for name in filter(recorded.__contains__, tracing.DATA_SETS):
        for one in recorded[name]:
            counts = [
                f"{one[key]} of {one['trials']}" for key in ("first", "all_named", "none_accused")
            ]
            counts = counts if one["poisoners"] else ["", "", counts[-1]]
            lines.append([name, str(one["clients"]), str(one["poisoners"]), *counts])
    return _markdown(lines)


def _markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main(_: Sequence[str]) -> None:
    for name in PARTS if _PARTS.value is None else _PARTS.value:
        recording.record("poisoning", name, PARTS[name](Path(_DATA_DIR.value)))
    recorded = json.loads((recording.RESULTS / "poisoning.json").read_text())
    print(attack_table(recorded.get("attacks", {})), trace_table(recorded), sep="\n\n")


if __name__ == "__main__":
    app.run(main)
