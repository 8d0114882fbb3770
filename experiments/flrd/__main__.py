"""The experiments of Nagalapatti, Mittal and Narayanam, "Is Your Data Relevant?", and harder ones.

    python -m experiments.flrd --data_dir=DATA

DATA holds the folders `mnist` and `adult`. Runs that are already in the results file are skipped,
so the script can be stopped and started again.
"""

import functools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging
from sklearn.metrics import roc_auc_score

from experiments.flrd import plots, tables
from experiments.flrd.data import make_federation
from experiments.flrd.studies import (
    ADULT,
    FINE_TUNED,
    STUDIES,
    Point,
    Result,
    best_rate,
    study_points,
)
from experiments.flrd.training import FineTuning, Outcome, train
from fedjax_unlearn import selection
from fedjax_unlearn.selection.registry import build_selector

_SCORE_BINS = np.linspace(0, 1, 21)


def run_point(point: Point, data_dir: Path, done: dict[Point, Result]) -> Result:
    """Trains one run. `random` needs its setting's `flrd` in `done`, and a control its tuning."""
    if point.method in FINE_TUNED:
        point = point._replace(method=f"{point.method}:{best_rate(point, done)}")
    outcome, clean = _train(point, data_dir, _drop_rates(point, done))
    result: dict[str, Any] = {
        "accuracies": np.round(outcome.accuracies, 2),
        "kept": outcome.kept.round(4),
    }
    if not clean.all():
        result["auroc"] = np.round(roc_auc_score(clean.ravel(), outcome.scores.ravel()), 4)
        result["loss_auroc"] = np.round(roc_auc_score(clean.ravel(), -outcome.losses.ravel()), 4)
    if (point.dataset, point.noise) == ADULT and point.method.startswith("flrd"):
        result["histograms"] = [
            [np.histogram(scores[own == right], _SCORE_BINS)[0] for right in (True, False)]
            for scores, own in zip(outcome.scores, clean, strict=True)
        ]
    return {name: np.asarray(value).tolist() for name, value in result.items()}


def _drop_rates(point: Point, done: dict[Point, Result]) -> tuple[float, ...]:
    """For `random`: what `flrd` dropped on each client, so that their subsets are of one size."""
    if point.method != "random":
        return ()
    return tuple(1 - kept for kept in done[point._replace(method="flrd")]["kept"])


@functools.lru_cache(maxsize=4)
def _train(point: Point, data_dir: Path, rates: tuple[float, ...]) -> tuple[Outcome, np.ndarray]:
    federation = make_federation(
        data_dir, point.dataset, point.noise, point.num_validation, point.seed
    )
    clean, keep = np.stack(list(federation.clean.values())), None
    name, _, rate = point.method.partition(":")
    tuning = FineTuning(name == "finetune_each", float(rate)) if name in FINE_TUNED else None
    if point.removed:
        # Plain FedAvg, without the examples that the method scored highest or lowest.
        scores = _train(point._replace(removed=0), data_dir, ())[0].scores
        ranks = np.argsort(np.argsort(-np.sign(point.removed) * scores, kind="stable"))
        selector, keep = None, ranks >= abs(point.removed) * scores.shape[1]
    elif tuning:
        selector = None
    elif point.method == "random":
        selector = selection.random(dict(enumerate(rates)))
    else:
        selector = build_selector(
            point.method, validation=federation.validation, clean=federation.clean
        )
    outcome = train(point.dataset, federation, selector, point.seed, point.rounds, keep, tuning)
    return outcome, clean


def read_results(path: Path) -> dict[Point, Result]:
    """The runs in a results file, which need not exist."""
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {Point(*map(record.pop, Point._fields)): record for record in records}


def main(argv: list[str]) -> None:
    """Runs what is missing from the results file, then prints its tables and draws its plots."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    options, start = flags.FLAGS, time.monotonic()
    path, seeds = Path(options.results), [int(seed) for seed in options.seeds]
    path.parent.mkdir(parents=True, exist_ok=True)
    done, needed = read_results(path), ("tuning", *options.study)
    for point in (point for study in needed for point in study_points(study, seeds)):
        if point in done:
            continue
        if time.monotonic() - start > options.max_seconds:
            print("Out of time. Run the same command again to go on.")
            return
        done[point] = run_point(point, Path(options.data_dir), done)
        with path.open("a") as file:
            print(json.dumps(point._asdict() | done[point], separators=(",", ":")), file=file)
        logging.info("%s: %.2f%%", point, done[point]["accuracies"][-1])
    for study in options.study:
        runs = {point: done[point] for point in study_points(study, seeds)}
        print(tables.table(study, runs), end="\n\n")
        plots.draw(study, runs, Path(options.figures))


if __name__ == "__main__":
    flags.DEFINE_string("data_dir", None, "Holds the folders mnist and adult.", required=True)
    flags.DEFINE_multi_enum("study", STUDIES, STUDIES, "What to run; repeat for several.")
    flags.DEFINE_list("seeds", "0,1,2", "For the table and Iris; other studies use the first.")
    flags.DEFINE_string("results", "experiments/results/flrd.jsonl", "One line per run.")
    flags.DEFINE_string("figures", "docs/images", "The folder for plots.")
    flags.DEFINE_float("max_seconds", np.inf, "Start no further run after this long.")
    app.run(main)
