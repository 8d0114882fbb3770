"""Stands in for `fedjax-unlearn`, and starts in milliseconds.

Each start leaves a file in the folder $CALLS. While the file $HOLD exists, it "trains". Like
`train`, it saves on SIGTERM and exits 143. What it saves is the number of signals that it got.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path


def train(saved, signals):
    deadline = time.monotonic() + 120
    while Path(os.environ["HOLD"]).exists() and not saved.exists() and not signals:
        time.sleep(0.01)
        if time.monotonic() > deadline:
            sys.exit("Held for too long.")
    if signals:
        time.sleep(float(os.environ.get("SAVE_SECONDS", 0.1)))
        saved.write_text(str(len(signals)))
        sys.exit(143)


def meet(folder, rank):
    """As on a real pod, neither of two hosts can finish before the other has started."""
    (folder / f"started.{rank}").touch()
    deadline = time.monotonic() + 120
    while len(list(folder.glob("started.*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)


def main():
    flags = dict(word.removeprefix("--").partition("=")[::2] for word in sys.argv[2:])
    rank = flags.get("process_id") or os.environ.get("SLURM_PROCID") or os.environ.get("RANK", "0")
    saved = Path(flags.get("workdir", ".")) / f"saved.{rank}"
    signals = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    call = {
        "argv": sys.argv[1:],
        "flags": flags,
        "rank": rank,
        "cwd": str(Path.cwd()),
        "cores": sorted(os.sched_getaffinity(0)),
        "environ": {key: os.environ.get(key) for key in ("CUDA_VISIBLE_DEVICES", "FROM_SETUP")},
    }
    staged = Path(os.environ["CALLS"]) / f"{time.time_ns()}-{os.getpid()}"
    staged.write_text(json.dumps(call))
    staged.rename(staged.with_suffix(".json"))
    if flags.get("fail") == "all":
        sys.exit("Error: told to fail.")
    saved.parent.mkdir(exist_ok=True)
    if "RANK" in os.environ or "process_id" in flags:
        meet(saved.parent, rank)
    if flags.get("fail") == rank:
        sys.exit("Error: told to fail.")
    resumed = saved.exists()
    train(saved, signals)
    if rank == "0":
        print(flags.get("print", json.dumps({"flags": flags, "resumed": resumed}, indent=2)))


if __name__ == "__main__":
    main()
