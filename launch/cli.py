"""The launcher's actions, for the dispatcher of `fedjax-unlearn`.

An action is a module with `define_flags(values)` and `execute(values, command) -> exit status`,
where `command` is whatever follows `--`.
"""

import sys
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli.dispatch import Program, dispatch

ACTIONS = {
    "local": "Run a sweep on this machine.",
    "slurm": "Submit a sweep as a Slurm job array.",
    "tpu": "Run a sweep on Cloud TPU VMs.",
    "status": "List the points of a sweep, each with its state.",
    "gather": "Print a sweep's results as a table of means and spreads.",
    "copy": "Copy a run to a bucket, or back.",
    "job": "Run one command as several processes on this machine.",
    "point": "Run one saved point of a sweep. Slurm jobs and TPU VMs call this.",
}
_USAGE = "COMMAND [--flag=value ...] [-- COMMAND_TO_LAUNCH --flag=value ...]"
_TAKE_A_COMMAND = ("local", "slurm", "tpu", "job")
_HINT = 'The command and its flags go after "--", as in: -- train --rounds=20'


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one action, and returns the exit status."""
    args = list(sys.argv[1:] if argv is None else argv)
    split = args.index("--") if "--" in args else len(args)
    command = args[split + 1 :]

    def execute(name: str, action: ModuleType, values: flags.FlagValues) -> int:
        if name in _TAKE_A_COMMAND and (not command or command[0].startswith("-")):
            raise InputError(_HINT)
        if name not in _TAKE_A_COMMAND and command:
            raise InputError(f"'{command[0]}' is not a flag. See {name} --help.")
        return action.execute(values, command)

    hints = dict.fromkeys(_TAKE_A_COMMAND, _HINT)
    program = Program("python -m launch", _USAGE, __package__, ACTIONS, execute, hints=hints)
    return dispatch(program, args[:split])
