"""Calls the command-line clients of Slurm and Google Cloud."""

import shutil
import subprocess
from collections.abc import Sequence

from fedjax_unlearn._internal.errors import InputError


class Unanswered(InputError):
    """A client ran out of time, so its request may or may not have been carried out."""


def require(name: str, remedy: str) -> None:
    """Raises `InputError`, with the remedy, if the client `name` is not on PATH."""
    if shutil.which(name) is None:
        raise InputError(f"There is no {name} on PATH. {remedy}, or look with --dry_run.")


def call(argv: Sequence[str], stdin: str = "", seconds: float | None = None) -> str:
    """Runs a client to its end, and returns its output. A failure quotes the client's error."""
    # The client gets a session of its own, so that Ctrl-C does not cut a request off halfway.
    try:
        done = subprocess.run(
            argv,
            input=stdin,
            capture_output=True,
            text=True,
            start_new_session=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{argv[0]} did not answer in {seconds:g} seconds.") from None
    if done.returncode:
        raise InputError(f"{argv[0]} failed with status {done.returncode}: {done.stderr.strip()}")
    return done.stdout
