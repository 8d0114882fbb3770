"""What the benchmarks of federated runs share: timing rounds, and keeping their figures."""

import concurrent.futures
import json
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn._internal.progress import silent
from fedjax_unlearn.runs import Run
from fedjax_unlearn.runs.storage.store import Store

RESULTS = Path(__file__).parent / "results"
WARM_UP_ROUNDS = 2


def round_seconds(run: Run, rounds: int) -> float:
    """A round's mean seconds, with its history and evaluation.

    Rounds overlap and are reported in blocks, so only whole calls can be timed. The first call
    compiles. The second tells what opening and saving the run take, which is subtracted.
    """
    seconds = []
    for count in (rounds, WARM_UP_ROUNDS, WARM_UP_ROUNDS + rounds):
        until, started = run.status()["round"] + count, time.perf_counter()
        Run.open(run.workdir, progress=silent).train(until)
        seconds.append(time.perf_counter() - started)
    return (seconds[2] - seconds[1]) / rounds


def in_turns(runs: dict[str, Run], rounds: int) -> dict[str, list[float]]:
    """Each round's seconds in several runs, which take turns, so a busy moment slows all alike."""
    names = list(runs)
    batons = [threading.Semaphore(index == 0) for index in range(len(names))]
    seconds: dict[str, list[float]] = {name: [] for name in names}

    def train(index: int) -> None:
        run, following = runs[names[index]], batons[(index + 1) % len(names)]
        started = 0.0

        def pass_on(*_: Any) -> None:
            nonlocal started
            seconds[names[index]].append(time.perf_counter() - started)
            following.release()
            batons[index].acquire(timeout=600)
            started = time.perf_counter()

        batons[index].acquire()
        started = time.perf_counter()
        try:
            # Waiting for a turn would otherwise make checkpoints fall due, and no round
            # may run ahead into another's turn.
            until = run.status()["round"] + rounds
            timed = Run.open(run.workdir, progress=pass_on)
            timed.train(until, checkpoint_every=until, rounds_per_dispatch=1)
        finally:
            following.release()

    with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(train, range(len(names))))
    return seconds


def steady(seconds: list[float]) -> float:
    """The mean seconds of a round, once compiling is over."""
    return float(np.mean(seconds[WARM_UP_ROUNDS:]))


def record(name: str, part: str, figures: Any) -> None:
    """Prints one part's figures, and puts them in place of the last in `results/NAME.json`."""
    path = RESULTS / f"{name}.json"
    figures = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    parts = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(parts | {part: figures}, indent=1) + "\n")
    print(json.dumps({part: figures}), flush=True)


def comparison(workdir: Path, leavers: Sequence[str], curve_groups: Sequence[str] = ()) -> Any:
    """The `Comparison` of a stored run without these clients."""
    from fedjax_unlearn.evaluation.comparison import Comparison
    from fedjax_unlearn.runs import requests
    from fedjax_unlearn.runs.session import Session

    run = Session(Store(workdir), silent, {}, {})
    target = requests.resolve(run, leavers)
    return Comparison(target.forget_set, run.state, run.history, target.scoreboard(curve_groups))
