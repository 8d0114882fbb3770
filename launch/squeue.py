"""Remembers which Slurm array task runs a point, and asks whether Slurm still holds it."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from launch import tools

_FILE = "slurm_job"


def remember(folders: Sequence[Path], job: str) -> None:
    """Notes that these points, in order, are the tasks of an array."""
    for index, folder in enumerate(folders):
        (folder / _FILE).write_text(f"{job}_{index}\n")


def queued(sweep: Path) -> set[Path]:
    """The folders of a sweep's points whose tasks are waiting or running."""
    files = list(sweep.glob(f"*/{_FILE}"))
    if not files or shutil.which("squeue") is None:
        return set()
    squeue = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", "--format=%i"]
    tasks = set(tools.call(squeue).split())
    return {file.parent for file in files if file.read_text().strip() in tasks}
