"""Flags that several actions share, and the sweep that they describe."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from fedjax_unlearn._internal import files
from fedjax_unlearn._internal.errors import InputError
from launch import grid, squeue, sweep
from launch.sweep import Point


def define_folder(values: flags.FlagValues) -> None:
    """Defines `--sweep`."""
    flags.DEFINE_string("sweep", None, "The sweep's folder.", flag_values=values)


def define_program(values: flags.FlagValues) -> None:
    """Defines `--program` and `--dry_run`."""
    text = "A program to run in place of fedjax-unlearn, split into words as a shell would."
    flags.DEFINE_string("program", "", text, flag_values=values)
    flags.DEFINE_bool("dry_run", False, "Print the commands, and do nothing.", flag_values=values)


def define_sweep(values: flags.FlagValues) -> None:
    """Defines the flags that say what a sweep is, wherever it runs."""
    define_folder(values)
    text = "FLAG=A,B,... is one axis. Put a value with commas in double quotes."
    flags.DEFINE_multi_string("grid", [], text, flag_values=values)
    text = "The axis of --seed, such as 0,1,2 or 0-9."
    flags.DEFINE_list("seeds", [], text, flag_values=values)
    define_program(values)


def define_setup(values: flags.FlagValues, text: str, python: str) -> None:
    """Defines `--setup`, with `text` as its help, and `--python`, with its default."""
    flags.DEFINE_multi_string("setup", [], text, flag_values=values)
    text = "The interpreter on the remote machines, with the package's requirements."
    flags.DEFINE_string("python", python, text, flag_values=values)


def define_count(
    values: flags.FlagValues, name: str, default: int | None, text: str, least: int = 1
) -> None:
    """Defines a whole number with a lower bound."""
    flags.DEFINE_integer(name, default, text, lower_bound=least, flag_values=values)


def folder(values: flags.FlagValues) -> Path:
    """The value of `--sweep`, as an absolute path."""
    if not values.sweep:
        raise InputError("--sweep is required: the folder that holds the sweep's runs.")
    return files.local_path(values.sweep, "sweep").expanduser().absolute()


def program(values: flags.FlagValues) -> list[str]:
    """The words of `--program`. An empty list means `fedjax-unlearn`."""
    try:
        return shlex.split(values.program)
    except ValueError as error:
        raise InputError(f"--program is {values.program!r}: {error}.") from None


def plan(values: flags.FlagValues, command: Sequence[str]) -> tuple[list[Point], list[Point]]:
    """The points that the flags describe, and those that remain to be run. Nothing is written."""
    specs = grid.specify(program(values), command, grid.parse_axes(values.grid, values.seeds))
    queued = squeue.queued(folder(values))
    points = sweep.plan(folder(values), specs, queued)
    states = [point.state(queued) for point in points]
    todo = [one for one, state in zip(points, states, strict=True) if state not in sweep.TAKEN]
    counts = [f"{states.count(state):,} {state}" for state in sweep.TAKEN if state in states]
    note(f"Points: {', '.join([*counts, f'{len(todo):,} to run'])}.")
    return points, todo


def note(message: str) -> None:
    """Reports progress, in one write so that threads do not mix their lines."""
    print(message + "\n", end="", file=sys.stderr, flush=True)
