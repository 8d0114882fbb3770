"""The experiments of Farajtabar et al., "Orthogonal Gradient Descent for Continual Learning".

    python -m experiments.continual --flagfile=experiments/flags/continual.flags \\
        --data_dir=MNIST --workdir=MODELS

Runs that are already in the results file are skipped, and the model is saved after each task,
so the script can be stopped and started again.
"""

import dataclasses
import hashlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from jax.flatten_util import ravel_pytree

from experiments.continual import report
from experiments.continual.methods import Point, accuracy, remember, train_task
from experiments.continual.tasks import BENCHMARKS, Examples, init_mlp, load_mnist, make_task

STUDIES = ("table", "every_step", "gradients", "learning_rate", "rotation")
OGD_METHODS = ("ogd-all", "ogd-ave", "ogd-gtl")
EWC_STRENGTHS = (1, 10, 100, 1000)
# No reported run uses this seed.
TUNING_SEED = 100

# The mean final accuracy of a run, which is done first if need be.
ScoreFn = Callable[[Point], float]


def study_points(
    study: str, benchmarks: list[str], seeds: list[int], project_every: int, score_fn: ScoreFn
) -> Iterator[Point]:
    """The runs of one study. Only SGD and OGD-GTL in the main table use every seed."""

    def point(benchmark: str, method: str, seed: int = seeds[0], **options: Any) -> Point:
        every = project_every if method in OGD_METHODS else 1
        return dataclasses.replace(Point(benchmark, method, seed, project_every=every), **options)

    if study == "table":
        for seed, benchmark, method in itertools.product(seeds, benchmarks, ("sgd", "ogd-gtl")):
            yield point(benchmark, method, seed)
        for benchmark in benchmarks:
            yield from (point(benchmark, m) for m in ("multitask", "agem", "ogd-all", "ogd-ave"))
            trials = [
                Point(benchmark, "ewc", TUNING_SEED, ewc_strength=strength, tuning=True)
                for strength in EWC_STRENGTHS
            ]
            yield point(benchmark, "ewc", ewc_strength=max(trials, key=score_fn).ewc_strength)
    elif study == "every_step":
        for seed, benchmark in itertools.product(seeds, benchmarks):
            yield point(benchmark, "ogd-gtl", seed, project_every=1)
    elif study == "gradients":
        for benchmark in ("permuted", "rotated"):
            # The paper's angle for this sweep is not known to us; 40 is the widest of the five.
            yield point(benchmark, "sgd", num_tasks=2, degrees=40)
            for method, memory in itertools.product(OGD_METHODS, (20, 200, 2000)):
                yield point(benchmark, method, num_tasks=2, degrees=40, memory=memory)
    elif study == "learning_rate":
        for rate, method in itertools.product((1e-3, 1e-2, 1e-1), ("sgd", "ogd-gtl")):
            yield point("permuted", method, num_tasks=2, learning_rate=rate, project_every=1)
    elif study == "rotation":
        for degrees, method in itertools.product((20, 40, 60, 90, 120, 180), ("sgd", "ogd-gtl")):
            yield point("rotated", method, num_tasks=2, degrees=degrees)


def _checkpoint(workdir: Path, point: Point, index: int) -> Path:
    """Where the model after a task is kept. Runs that start alike share their first task."""
    if index == 0 and point.method != "multitask":
        benchmark = "split" if point.benchmark == "split" else "rotated"
        kept = {name: getattr(point, name) for name in ("seed", "epochs", "learning_rate")}
        point = Point(benchmark, "sgd", tuning=point.tuning, **kept)
    return workdir / f"{hashlib.sha256(repr(point).encode()).hexdigest()[:16]}-{index}.npy"


def run_point(
    point: Point, train: Examples, test: Examples, workdir: Path, deadline: float = np.inf
) -> list[list[float]]:
    """Learns the tasks in turn, and returns the accuracy on every task after each.

    Raises:
        TimeoutError: A task would start after `deadline`, a value of `time.monotonic`.
    """
    if point.tuning:
        cut = len(train.labels) * 5 // 6
        train, test = train.take(slice(cut)), train.take(slice(cut, None))

    def task(data: Examples, index: int) -> Examples:
        return make_task(data, point.benchmark, index, point.degrees, point.seed)

    indices = range(point.num_tasks)
    tests = [task(test, index) for index in indices]
    pool = None
    if point.method == "multitask":
        pool = jax.tree.map(lambda *x: jnp.concat(x), *(task(train, index) for index in indices))

    init_key, key = jax.random.split(jax.random.key(point.seed))
    params, memory, accuracies = init_mlp(init_key), None, []
    for index in indices:
        train_key, memory_key = jax.random.split(jax.random.fold_in(key, index))
        current, path = task(train, index), _checkpoint(workdir, point, index)
        if path.exists():
            params = ravel_pytree(params)[1](np.load(path))
        elif time.monotonic() > deadline:
            raise TimeoutError
        else:
            data = current if pool is None else pool
            params = train_task(point, params, memory, data, len(current.labels), train_key)
            np.save(path.with_suffix(".part.npy"), ravel_pytree(params)[0])
            path.with_suffix(".part.npy").replace(path)
        accuracies.append([round(float(accuracy(params, examples)), 2) for examples in tests])
        if index + 1 < point.num_tasks:
            memory = remember(point, memory, params, current, memory_key)
    return accuracies


def _define_flags() -> None:
    flags.DEFINE_string("data_dir", None, "The folder of MNIST's four files.", required=True)
    flags.DEFINE_multi_enum("study", STUDIES, STUDIES, "What to run; repeat for several.")
    flags.DEFINE_multi_enum("benchmark", BENCHMARKS, BENCHMARKS, "For the five-task studies.")
    flags.DEFINE_list("seeds", "0,1,2", "The seeds of SGD and OGD-GTL; others use the first.")
    flags.DEFINE_integer("project_every", 20, "Steps between projections.", lower_bound=1)
    flags.DEFINE_string("results", "experiments/results/continual.jsonl", "One line per run.")
    flags.DEFINE_string("figures", "docs/images", "The folder for plots.")
    flags.DEFINE_string("workdir", None, "A folder for the model after each task.", required=True)
    flags.DEFINE_float("max_seconds", np.inf, "Start no further task after this long.")


def main(argv: list[str]) -> None:
    """Runs what is missing from the results file, then prints its tables and draws its plots."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    options = flags.FLAGS
    deadline = time.monotonic() + options.max_seconds
    train, test = load_mnist(Path(options.data_dir))
    workdir, results = Path(options.workdir), Path(options.results)
    for folder in (workdir, results.parent):
        folder.mkdir(parents=True, exist_ok=True)
    done, seeds = report.read_results(results), [*map(int, options.seeds)]

    def score(point: Point) -> float:
        if point not in done:
            done[point] = np.array(run_point(point, train, test, workdir, deadline))
            record = dataclasses.asdict(point) | {"accuracies": done[point].tolist()}
            with results.open("a") as file:
                print(json.dumps(record), file=file)
            logging.info("%s: %s", point, done[point][-1])
        return done[point][-1].mean()

    try:
        for study in options.study:
            for point in study_points(
                study, options.benchmark, seeds, options.project_every, score
            ):
                score(point)
    except TimeoutError:
        print("Out of time. Run the same command again to go on.")
        return
    print(report.tables(done))
    report.draw(done, Path(options.figures))


if __name__ == "__main__":
    _define_flags()
    app.run(main)
