"""Finds an action, parses its flags, and turns its errors into messages.

An action is a module with `define_flags(values)` and `execute(values, command) -> exit status`,
where `command` is whatever follows `--`.
"""

import inspect
import signal
import sys
from collections.abc import Sequence

from absl import flags

from fedjax_unlearn.errors import InputError
from launch import gather, job, local, point, slurm, status, tpu

ACTIONS = {
    "local": local,
    "slurm": slurm,
    "tpu": tpu,
    "status": status,
    "gather": gather,
    "job": job,
    "point": point,
}
_TAKE_A_COMMAND = {"local", "slurm", "tpu", "job"}
_HELP = {"-h", "--help", "help"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one action, and returns the exit status."""
    args = list(sys.argv[1:] if argv is None else argv)
    if not args or args[0] in _HELP:
        print(_overview(), file=sys.stdout if args else sys.stderr)
        return 0 if args else 2
    try:
        return _run(args[0], args[1:])
    except (InputError, flags.Error, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(name: str, args: list[str]) -> int:
    if name not in ACTIONS:
        raise InputError(f"There is no action '{name}'. Use one of: {', '.join(ACTIONS)}.")
    split = args.index("--") if "--" in args else len(args)
    own, command = args[:split], args[split + 1 :]
    action, values = ACTIONS[name], flags.FlagValues()
    action.define_flags(values)
    if _HELP & set(own):
        print(f"python -m launch {name}\n\n{inspect.getdoc(action)}\n")
        for flag in (values[key] for key in values):
            default = f" Default: {flag.default}." if flag.default else ""
            text = f"--{flag.name}: {flag.help.splitlines()[0].rstrip(';')}{default}"
            print(flags.text_wrap(text, 96, indent=" " * 6, firstline_indent="  "))
        return 0
    hint = 'The command and its flags go after "--", as in: -- train --rounds=20'
    try:
        extra = values([name, *own])[1:]
    except flags.UnrecognizedFlagError as error:
        more = hint if name in _TAKE_A_COMMAND else f"See {name} --help."
        raise InputError(f"{str(error).rstrip('.')}. {more}") from None
    if name in _TAKE_A_COMMAND:
        if extra or not command or command[0].startswith("-"):
            raise InputError(hint)
    elif extra or command:
        raise InputError(f"'{(extra or command)[0]}' is not a flag. See {name} --help.")
    return action.execute(values, command)


def _overview() -> str:
    lines = [f"  {name:<7} {str(one.__doc__).splitlines()[0]}" for name, one in ACTIONS.items()]
    usage = "Usage: python -m launch ACTION [--flag=value ...] [-- COMMAND --flag=value ...]"
    return "\n".join([usage, "", *lines, "", "ACTION --help lists an action's flags."])
