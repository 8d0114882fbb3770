"""Calls the command-line clients of Slurm and Google Cloud."""

import shutil
import subprocess
from collections.abc import Sequence

from fedjax_unlearn.errors import InputError


def require(name: str, remedy: str) -> None:
    """Refuses to go on without a client."""
    if shutil.which(name) is None:
        raise InputError(f"There is no {name} on PATH. {remedy}, or look with --dry_run.")


def call(argv: Sequence[str], stdin: str = "") -> str:
    """Runs a client to its end, and returns its output. A failure carries the client's words."""
    # In a session of its own, Ctrl-C does not cut it off halfway through a request.
    done = subprocess.run(argv, input=stdin, capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        raise InputError(f"{argv[0]} failed with status {done.returncode}: {done.stderr.strip()}")
    return done.stdout
