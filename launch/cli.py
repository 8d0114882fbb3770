"""The launcher's actions, which `fedjax_unlearn.cli.dispatch` runs.

An action is a module with `define_flags(values)` and `execute(values, command) -> exit status`,
where `command` is whatever follows `--`. The module's docstring is the action's help.
"""

import inspect
import sys
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli.dispatch import Command, dispatch
from launch import copy, gather, job, local, point, slurm, status, tpu

ACTIONS = {
    "local": local,
    "slurm": slurm,
    "tpu": tpu,
    "status": status,
    "gather": gather,
    "copy": copy,
    "job": job,
    "point": point,
}
_USAGE = "COMMAND [--flag=value ...] [-- COMMAND_TO_LAUNCH --flag=value ...]"
_TAKE_A_COMMAND = ("local", "slurm", "tpu", "job")
_HINT = 'The command and its flags go after "--", as in: -- train --rounds=20'


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one action, and returns the exit status."""
    args = list(sys.argv[1:] if argv is None else argv)
    split = args.index("--") if "--" in args else len(args)
    commands = {name: _as_command(name, one, args[split + 1 :]) for name, one in ACTIONS.items()}
    return dispatch("python -m launch", _USAGE, commands, args[:split])


def _as_command(name: str, action: ModuleType, launched: list[str]) -> Command:
    """Wraps an action for the dispatcher. `launched` is the part of the command line after `--`."""

    def run(values: flags.FlagValues) -> int:
        if name in _TAKE_A_COMMAND and (not launched or launched[0].startswith("-")):
            raise InputError(_HINT)
        if name not in _TAKE_A_COMMAND and launched:
            raise InputError(f"'{launched[0]}' is not a flag. See {name} --help.")
        return action.execute(values, launched)

    hint = _HINT if name in _TAKE_A_COMMAND else ""
    doc = inspect.getdoc(action) or ""
    return Command(doc, lambda values, args: action.define_flags(values), run, hint)
