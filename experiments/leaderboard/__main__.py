"""Our methods, their rivals and the controls beside retraining, on the same terms.

    python -m experiments.leaderboard --data_dir=FOLDER

The folder holds `mnist`, `qmnist` and `ml-1m`. Each try is recorded as it ends, and what the
results file already has is not run again, so the command goes on after a kill. It then prints the
tables as Markdown and draws the plot.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags, logging

from experiments import recording
from experiments.leaderboard import plot, tables
from experiments.leaderboard.federations import SETTINGS
from experiments.leaderboard.results import Results, standings

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of data sets.", required=True)
_SETTINGS = flags.DEFINE_multi_enum("setting", SETTINGS, SETTINGS, "Repeat for several.")
_RESULTS = flags.DEFINE_string(
    "results", str(recording.RESULTS / "leaderboard.jsonl"), "Name a new file to start afresh."
)
_IMAGES = flags.DEFINE_string("images", "docs/images", "The folder for the plot.")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    folder, results, boards = Path(_DATA_DIR.value), Results(Path(_RESULTS.value)), {}
    for name in _SETTINGS.value:
        boards[name] = standings(name, SETTINGS, folder, results)
        logging.info("Finished %s.", name)
    for title, table in (tables.measures(boards) | {"Tuning": tables.tuning(boards)}).items():
        print(f"## {title}\n\n{table}\n")
    Path(_IMAGES.value).mkdir(parents=True, exist_ok=True)
    plot.distance_against_cost(boards).savefig(Path(_IMAGES.value) / "leaderboard.png", dpi=100)


if __name__ == "__main__":
    app.run(main)
