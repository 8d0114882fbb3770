"""The study of `fedjax-unlearn run` over several seeds, as a Markdown table.

python -m experiments.study
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from experiments import recording
from fedjax_unlearn.cli import process

_SEEDS = flags.DEFINE_list("seeds", list("0123456789"), "The seeds.")

ROWS = {
    "Backdoor, trained": ("none", "trained", "none", "backdoor_success"),
    "Backdoor, after `residual`": ("residual", "forgotten", "none", "backdoor_success"),
    "Accuracy, after `residual`": ("residual", "forgotten", "none", "accuracy"),
    "Accuracy, retrained": ("retrain", "forgotten", "none", "accuracy"),
    "Backdoor, after `fedrecovery`": ("fedrecovery", "forgotten", "none", "backdoor_success"),
    "Backdoor, later, under SGD": ("fedrecovery", "continued", "none", "backdoor_success"),
    "Backdoor, later, under OGD": ("fedrecovery", "continued", "ogd", "backdoor_success"),
    "Accuracy, later, under SGD": ("fedrecovery", "continued", "none", "accuracy"),
    "Accuracy, later, under OGD": ("fedrecovery", "continued", "ogd", "accuracy"),
}


def main(_: Sequence[str]) -> None:
    process.use_all_cores()
    from fedjax_unlearn.runs.study import study

    table: dict[str, list[float]] = {title: [] for title in ROWS}
    for seed in _SEEDS.value:
        with tempfile.TemporaryDirectory() as folder:
            results = study(Path(folder), seed=int(seed), methods=["fedrecovery", "residual"])[
                "results"
            ]
        found = {(one["method"], one["stage"], one["guard"]): one["metrics"] for one in results}
        for title, (method, stage, guard, measure) in ROWS.items():
            table[title].append(100 * found[method, stage, guard][measure])
    recording.record("study", "digits", {"seeds": _SEEDS.value} | table)
    print(
        f"| Per cent, for seed | {' | '.join(_SEEDS.value)} |\n|---|{'---:|' * len(_SEEDS.value)}"
    )
    for title, values in table.items():
        print(f"| {title} | {' | '.join(f'{value:.1f}' for value in values)} |")


if __name__ == "__main__":
    app.run(main)
