"""Runs one saved point of a sweep. Slurm jobs and TPU VMs call this action."""

import json
import shlex
import signal
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from launch import options, processes
from launch.processes import Share, Supervisor
from launch.sweep import Point

_CHECKOUT = Path(__file__).parents[1]
_MAIN = "main"
_WATCH_SECONDS = 0.5


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("folder", None, "The point's folder.", flag_values=values)
    flags.DEFINE_bool("srun", False, "Run the point as a Slurm job step.", flag_values=values)
    text = "This host's name, needed when every host of a pod runs the point."
    flags.DEFINE_string("worker", _MAIN, text, flag_values=values)


def execute(values: flags.FlagValues, command: Sequence[str]) -> int:
    if not values.folder:
        raise InputError("--folder is required: the folder of one point of a sweep.")
    point = Point.open(Path(values.folder).absolute())
    with processes.supervised() as supervisor:
        if values.worker != _MAIN:
            threading.Thread(target=_watch, args=(point, supervisor), daemon=True).start()
        status = run(point, supervisor, srun=values.srun, worker=values.worker)
    options.note(describe(point, status))
    return status


def _watch(point: Point, supervisor: Supervisor) -> None:
    """Treats the launcher's request to stop as one SIGTERM, unless a signal has come first."""
    while not supervisor.stopping.wait(_WATCH_SECONDS):
        if point.must_stop:
            supervisor.receive(signal.SIGTERM)


def shell_command(python: str) -> str:
    """The start of a shell command that calls this action on another machine."""
    path = f'PYTHONPATH={shlex.quote(str(_CHECKOUT))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    home, rest = ("~/", python[2:]) if python.startswith("~/") else ("", python)
    return f"{path} {home}{shlex.quote(rest)} -m launch point"


def run(
    point: Point,
    supervisor: Supervisor,
    shares: Sequence[Share] = (Share(),),
    *,
    srun: bool = False,
    worker: str = _MAIN,
) -> int:
    """Runs a point unless it is finished, with one process for each share. Returns the status."""
    with (
        point.locked(worker),
        (point.folder / f"{worker}.log").open("a", buffering=1) as log,
        tempfile.TemporaryFile() as output,
    ):
        if point.finished:
            return 0
        point.record_status(0)
        argv = ["srun", *point.argv()] if srun else point.argv()
        print(f"$ {shlex.join(argv)}", file=log)
        try:
            # Slurm signals the tasks itself, and srun would answer a SIGTERM by killing them.
            status = supervisor.run(
                processes.job_commands(argv, len(shares)),
                shares,
                forward=not srun,
                stdout=output,
                stderr=log,
                cwd=point.spec.directory,
            )
            output.seek(0)
            printed = output.read().decode(errors="replace")
            # Of a pod's hosts only one prints, and JAX decides which.
            if status == 0 and (printed.strip() or worker == _MAIN):
                point.record_result(_parse(printed))
        except (OSError, InputError) as error:
            print(f"Error: {error}", file=log)
            status = 1
        if status:
            point.record_status(status)
        return status


def describe(point: Point, status: int) -> str:
    """A line on how a point has just ended."""
    if status == 0:
        return f"{point.name}: finished."
    if point.state() != "failed":
        return f"{point.name}: interrupted."
    return f"{point.name}: failed with status {status}. {point.last_words()}"


def _parse(printed: str) -> dict[str, object]:
    """The JSON object that ends the output. A user's model may have printed lines before it."""
    lines = printed.splitlines()
    for start in (index for index, line in enumerate(lines) if line.startswith("{")):
        try:
            return json.loads("\n".join(lines[start:]))
        except ValueError:
            continue
    raise InputError(f"The command printed no JSON object, but {printed[-200:]!r}.")
