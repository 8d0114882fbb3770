"""Finds a command, parses its flags, and turns its result or its error into output.

A command is a module with `define_flags(values)`, `execute(values) -> dict` and `show(result)`,
or a package that lists such modules in `ACTIONS`.
"""

import importlib
import inspect
import json
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from absl import flags

from fedjax_unlearn import hosts
from fedjax_unlearn.cli import cluster, console, process
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.interrupts import Interrupted

COMMANDS = {
    "run": "The whole study: train, forget, train on, and compare with retraining.",
    "train": "Start, resume or continue a run.",
    "forget": "Remove clients from a run.",
    "audit": "Judge the forgetting so far, and write a report.",
    "compare": "Try removal methods side by side, and leave the run as it was.",
    "update": "Let the new clients of a newer copy of the data join.",
    "status": "Show a run's round and clients.",
    "export": "Write a run's parameters to an .npz file.",
    "predict": "Write a run's predictions for a file of inputs.",
    "recommend": "List the best unrated items for a user.",
    "scores": "Write how likely each training example is to be selected.",
    "receipt": "Show the record of each request.",
    "purge": "Delete what still derives from forgotten clients.",
    "forest": "Random forests with exact deletion: fit, delete, add, predict, verify.",
}
_DISTRIBUTED = {"run", "train", "forget", "audit", "compare"}
_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    status = 1
    try:
        status = _main(list(sys.argv[1:] if argv is None else argv))
        return status
    except Exception as error:
        if not hosts.are_several():
            raise
        console.error(
            f"This process or another of the job has failed: {error!r}. Repeat the command."
        )
        return status
    finally:
        if status and hosts.are_several():
            # An orderly exit would wait for processes that may be dead, or waiting for this one.
            sys.stderr.flush()
            os._exit(status)


def _main(args: list[str]) -> int:
    try:
        if not args or args[0] in {*_HELP, "help"}:
            print(_overview(), file=sys.stdout if args else sys.stderr)
            return 0 if args else 2
        if args[0] not in COMMANDS:
            raise InputError(f"There is no command '{args[0]}'. Use one of: {', '.join(COMMANDS)}.")
        with process.configured():
            _run(args[0], importlib.import_module(f"{__package__}.{args[0]}"), args[1:])
        return 0
    except (InputError, flags.Error) as error:
        console.error(str(error))
    except OSError as error:
        console.error(f"{error}. Stored work is unharmed; mend the cause and repeat the command.")
    except KeyboardInterrupt as stop:
        if hosts.is_writer():
            console.error(f"Interrupted. {stop}".strip())
        return 128 + (stop.number if isinstance(stop, Interrupted) else signal.SIGINT)
    return 1


def _run(name: str, command: ModuleType, args: list[str]) -> None:
    if actions := getattr(command, "ACTIONS", ()):
        if args and args[0] in actions:
            action = importlib.import_module(f"{command.__name__}.{args[0]}")
            _run(f"{name} {args[0]}", action, args[1:])
        elif _HELP & set(args):
            print(f"fedjax-unlearn {name} ACTION\n\n{inspect.getdoc(command)}")
        else:
            raise InputError(f"Follow '{name}' with one of: {', '.join(actions)}.")
        return
    values = flags.FlagValues()
    flags.DEFINE_bool("json", False, "Print the result as one JSON object.", flag_values=values)
    command.define_flags(values)
    if name in _DISTRIBUTED:
        cluster.define_flags(values)
    if _HELP & set(args):
        print(f"fedjax-unlearn {name}\n\n{inspect.getdoc(command)}\n\n{_describe(values)}")
        return
    if extra := values([name, *args])[1:]:
        raise InputError(f"'{extra[0]}' is not a flag. Write --name=value; see {name} --help.")
    if name in _DISTRIBUTED:
        cluster.join(values)
    with console.logging_to_stderr(), cluster.clean_stdout():
        result: dict[str, Any] = command.execute(values)
    if not hosts.is_writer():
        return
    if values.json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        command.show(result)


def _overview() -> str:
    lines = [f"  {name:<10} {summary}" for name, summary in COMMANDS.items()]
    usage = "Usage: fedjax-unlearn COMMAND [--flag=value ...] [--flagfile=FILE]"
    return "\n".join([usage, "", *lines, "", "COMMAND --help lists a command's flags."])


def _describe(values: flags.FlagValues) -> str:
    """Each flag with its default and its help, in the order of definition."""
    entries = []
    for flag in (values[name] for name in values):
        default = "" if flag.default in (None, []) else f"  (default: {flag.default_as_str})"
        text = flags.text_wrap(flag.help, length=96, indent=" " * 6, firstline_indent=" " * 6)
        entries.append(f"  --{flag.name}{default}\n{text}")
    return "\n".join(entries)
