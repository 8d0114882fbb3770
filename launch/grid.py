"""Turns a command and a grid of flags into the arguments of each point."""

import csv
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.options import RemovalConfig, take_options
from fedjax_unlearn.cli import app, options
from fedjax_unlearn.cli.dispatch import Command
from fedjax_unlearn.runs import config

MAX_POINTS = 100_000
_RESERVED = ("json", "coordinator_address", "num_processes", "process_id")
_START_A_RUN = ("train", "run")


class Spec(NamedTuple):
    """What one point runs. Flagfiles are expanded, so editing one later changes no queued job.

    Attributes:
        program: The words that start the program; an empty list means `fedjax-unlearn`.
        command: The command and the flags that all points share.
        values: This point's value on each axis.
        flags: Those values as arguments.
        directory: Where relative paths start.
    """

    program: list[str]
    command: list[str]
    values: dict[str, str]
    flags: list[str]
    directory: str


def parse_axes(entries: Sequence[str], seeds: Sequence[str]) -> dict[str, list[str]]:
    """Reads `--grid` and `--seeds`.

    Examples:
        >>> parse_axes(['hidden=50,"100,100"'], ["0-2"])
        {'hidden': ['50', '100,100'], 'seed': ['0', '1', '2']}
    """
    pairs = [_axis(entry) for entry in entries]
    if seeds:
        pairs.append(("seed", [str(seed) for span in seeds for seed in _span(span)]))
    axes: dict[str, list[str]] = {}
    for name, choices in pairs:
        if name in axes:
            raise InputError(f"The grid has '{name}' twice. List its values in one place.")
        if len(set(choices)) < len(choices):
            raise InputError(
                f"The grid repeats a value of '{name}'. If commas are part of a value, quote it: "
                "--grid='hidden=50,\"100,100\"'."
            )
        axes[name] = choices
    size = math.prod(map(len, axes.values()))
    if size > MAX_POINTS:
        raise InputError(f"The grid has {size:,} points. Split it into sweeps of {MAX_POINTS:,}.")
    return axes


def specify(
    program: list[str], command: Sequence[str], axes: Mapping[str, Sequence[str]]
) -> list[Spec]:
    """One spec for each combination, in which the grid's values override the command's."""
    shared = _spell_out(command)
    specs = []
    for choice in itertools.product(*axes.values()):
        values = dict(zip(axes, choice, strict=True))
        own = _spell_out([f"--{name}={value}" for name, value in sorted(values.items())])
        specs.append(Spec(program, shared, values, own, str(Path.cwd())))
        refuse_reserved([*shared, *own])
    if shared[0] in _START_A_RUN and has_flag(shared, "workdir"):
        raise InputError("Leave --workdir out: each point trains in its own, under --sweep.")
    if not program:
        _check_flags(shared[0], [[*shared[1:], *spec.flags] for spec in specs])
    return specs


def has_flag(arguments: Sequence[str], name: str) -> bool:
    """Whether the arguments set this flag."""
    return any(word.partition("=")[0] in (f"--{name}", f"-{name}") for word in arguments)


def refuse_reserved(arguments: Sequence[str], names: Sequence[str] = _RESERVED) -> None:
    """Refuses flags that the launcher sets itself."""
    for name in names:
        if has_flag(arguments, name):
            raise InputError(f"Leave --{name} out: the launcher sets it.")


def _axis(entry: str) -> tuple[str, list[str]]:
    name, _, text = entry.removeprefix("--").partition("=")
    try:
        choices = next(csv.reader([text], skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise InputError(f"--grid is '{entry}', whose quotes do not pair up ({error}).") from None
    if not name.isidentifier() or not choices:
        raise InputError(f"--grid is '{entry}'. Write FLAG=A,B, as in --grid=client_lr=0.05,0.1.")
    return name, choices


def _span(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not 0 < span.stop - span.start <= MAX_POINTS:
        raise InputError(f"--seeds has '{text}'. Write numbers or ranges, such as 0,1,2 or 0-9.")
    return span


def _spell_out(arguments: Sequence[str]) -> list[str]:
    try:
        return flags.FlagValues().read_flags_from_files(list(arguments))
    except UnicodeDecodeError as error:
        raise InputError(f"A --flagfile is not UTF-8 text: {error}.") from None


def _check_flags(name: str, argument_lists: Sequence[Sequence[str]]) -> None:
    """Parses each point's flags as the command will, so that a typo does not wait in a queue."""
    command = app.COMMANDS.get(name)
    if not isinstance(command, Command):
        raise InputError(f"'{name}' is not a command to sweep. Use train, run, compare or audit.")
    values = flags.FlagValues()
    command.define_fn(values, [*itertools.chain(*argument_lists)])
    if "workdir" not in values:
        raise InputError(f"'{name}' has no --workdir, so it cannot be swept.")
    for arguments in argument_lists:
        values.unparse_flags()
        extra = values([name, *arguments])[1:]
        if extra:
            raise InputError(f"{name_some(extra)} is not a flag of {name}. Write --name=value.")
        if name not in _START_A_RUN and not values.workdir:
            raise InputError(f"'{name}' needs runs: give it --workdir, or --grid=workdir=A,B.")
        given = options.given(values)
        for part in (*config.PARTS, RemovalConfig, config.AuditConfig):
            take_options(part, given)
