"""Finds a command, parses its flags, and turns its result or its error into output.

A command is a module with `define_flags(values)`, `execute(values) -> dict` and `show(result)`,
or a package that lists such modules in `ACTIONS`. If its flags depend on its arguments, it also
has `define_late_flags(values, args)`, which gets them unparsed. If a result can fail, it has
`exit_status(result)`.

`dispatch` serves the launcher too, so what only `fedjax-unlearn` needs is imported when used.
"""

import collections
import importlib
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from absl import flags

from fedjax_unlearn import __version__
from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.errors import InputError, printable
from fedjax_unlearn._internal.progress import Interrupted
from fedjax_unlearn.cli import options

COMMANDS = {
    "run": "The whole study: train, forget, train on, and compare with retraining.",
    "train": "Start, resume or continue a run.",
    "forget": "Remove clients from a run.",
    "audit": "Judge the forgetting so far, and write a report.",
    "verify": "Check the stored files, and a retraining against a fresh one.",
    "compare": "Try removal methods side by side, and leave the run as it was.",
    "update": "Take the new clients and rows of a newer copy of the data.",
    "status": "Show a run's round and clients.",
    "export": "Write a run's model as a folder that predicts, or as an .npz file.",
    "predict": "Write a run's predictions for a file of inputs.",
    "generate": "Continue a prompt with a language model.",
    "recommend": "List the best unrated items for a user.",
    "scores": "Write how likely each training example is to be selected.",
    "receipt": "Show the record of each request.",
    "purge": "Delete what still derives from forgotten clients.",
    "selftest": "Check the promises on these devices, and time a round.",
    "forest": "Random forests with exact deletion: fit, delete, add, predict, verify.",
}
_DISTRIBUTED = {"run", "train", "forget", "audit", "verify", "compare", "update", "selftest"}
_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort"}


class Program(NamedTuple):
    """A set of commands, and what is particular to them.

    Attributes:
        name: What a user types before a command.
        usage: What follows that.
        package: The package that has a module for each command.
        commands: A line on each command, by its name.
        execute_fn: `(name, module, values) -> exit status`, once the flags are parsed.
        define_fn: `(name, values)`, which defines the flags that a module leaves to the program.
        hints: By command, what to tell a user who passed something that is not one of its flags.
    """

    name: str
    usage: str
    package: str
    commands: Mapping[str, str]
    execute_fn: Callable[[str, ModuleType, flags.FlagValues], int]
    define_fn: Callable[[str, flags.FlagValues], None] = lambda name, values: None
    hints: Mapping[str, str] = {}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command of `fedjax-unlearn`, and returns the exit status."""
    from fedjax_unlearn.cli import process

    usage = "COMMAND [--flag=value ...] [--flagfile=FILE]"
    program = Program("fedjax-unlearn", usage, __package__, COMMANDS, _execute, _define_shared)
    status = 1
    try:
        with process.configured():
            status = dispatch(program, sys.argv[1:] if argv is None else argv)
        return status
    except Exception as error:
        if not hosts.are_several():
            raise
        return _fail(
            f"This process or another of the job has failed: {error!r}. Repeat the command."
        )
    finally:
        if status and hosts.are_several():
            # An orderly exit would wait for processes that may be dead, or waiting for this one.
            sys.stderr.flush()
            os._exit(status)


def describe_commands() -> list[dict[str, Any]]:
    """Describes every command and its flags as plain data, for the manual.

    Returns:
        For each command, and for each action of `forest`, a dictionary with its `name`, its `doc`
        and its `flags`. Each flag has a `name`, a `default` and a `help`. The default is the text
        that a user would type, or `None` if the flag has no default.

    Examples:
        >>> commands = {command["name"]: command for command in describe_commands()}
        >>> {flag["name"]: flag["default"] for flag in commands["forest fit"]["flags"]}["max_depth"]
        '20'
    """
    described = []
    for name in COMMANDS:
        module = importlib.import_module(f"{__package__}.{name}")
        actions = [f"{name} {action}" for action in getattr(module, "ACTIONS", ())]
        for full_name in actions or [name]:
            command = importlib.import_module(f"{__package__}.{full_name.replace(' ', '.')}")
            values = flags.FlagValues()
            define_own_flags(command, values, [])
            _define_shared(full_name, values)
            own = [
                {"name": flag.name, "default": _default_text(flag), "help": flag.help}
                for flag in (values[key] for key in values)
            ]
            described.append({"name": full_name, "doc": inspect.getdoc(command), "flags": own})
    return described


def _default_text(flag: flags.Flag[Any]) -> str | None:
    return None if flag.default in (None, []) else str(flag.default_as_str).strip("'")


def dispatch(program: Program, args: Sequence[str]) -> int:
    """Runs the command that `args` start with, and returns the exit status."""
    if not args or args[0] in {*_HELP, "help"}:
        print(_overview(program), file=sys.stdout if args else sys.stderr)
        return 0 if args else 2
    name, *rest = args
    if name == "--version":
        print(f"fedjax-unlearn {__version__}")
        return 0
    if name not in program.commands:
        return _fail(f"There is no command '{name}'. Use one of: {', '.join(program.commands)}.")
    try:
        return _run(program, name, importlib.import_module(f"{program.package}.{name}"), rest)
    except (InputError, flags.Error) as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error}. Stored work is unharmed; fix the cause and repeat the command.")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _fail(
            f"The memory has run out ({str(error)[:200]}). Stored work is unharmed. Use a smaller "
            "model, --batch_size or --chunk_size, or fewer rows."
        )
    except KeyboardInterrupt as stop:
        if hosts.is_writer():
            _fail(f"Interrupted. {stop}".strip())
        return 128 + (stop.number if isinstance(stop, Interrupted) else signal.SIGINT)


def define_own_flags(command: ModuleType, values: flags.FlagValues, args: list[str]) -> None:
    """Defines a command's flags, and then those that depend on its arguments."""
    command.define_flags(values)
    if hasattr(command, "define_late_flags"):
        command.define_late_flags(values, args)


def _run(program: Program, name: str, command: ModuleType, args: list[str]) -> int:
    if actions := getattr(command, "ACTIONS", ()):
        if args and args[0] in actions:
            action = importlib.import_module(f"{command.__name__}.{args[0]}")
            return _run(program, f"{name} {args[0]}", action, args[1:])
        if not _HELP & set(args):
            raise InputError(f"Follow '{name}' with one of: {', '.join(actions)}.")
        print(f"{program.name} {name} ACTION\n\n{inspect.getdoc(command)}")
        return 0
    values = flags.FlagValues()
    define_own_flags(command, values, args)
    program.define_fn(name, values)
    if _HELP & set(args):
        print(f"{program.name} {name}\n\n{inspect.getdoc(command)}\n\n{_describe(values)}")
        return 0
    hint = program.hints.get(name, f"Write --name=value; see {name} --help.")
    try:
        extra = values([name, *args])[1:]
    except flags.UnrecognizedFlagError as error:
        raise InputError(f"{str(error).rstrip('. ?')}. {hint}") from None
    if extra:
        raise InputError(f"'{extra[0]}' is not a flag. {hint}")
    # A flag that overrides one in a --flagfile is meant to.
    typed = collections.Counter(arg.partition("=")[0].lstrip("-") for arg in {*args} if "=" in arg)
    for flag in (one for one, count in typed.items() if count > 1 and one in values):
        if not isinstance(values[flag], flags.MultiFlag | options.NamesFlag):
            print(f"Warning: --{flag} is given more than once; the last counts.", file=sys.stderr)
    return program.execute_fn(name, command, values)


def _define_shared(name: str, values: flags.FlagValues) -> None:
    from fedjax_unlearn.cli import cluster

    flags.DEFINE_bool("json", False, "Print the result as one JSON object.", flag_values=values)
    if name in _DISTRIBUTED:
        cluster.define_flags(values)


def _execute(name: str, command: ModuleType, values: flags.FlagValues) -> int:
    from fedjax_unlearn.cli import cluster, console

    if name in _DISTRIBUTED:
        cluster.join(values)
    with console.logging_to_stderr(), cluster.clean_stdout():
        result: dict[str, Any] = command.execute(values)
    if hosts.is_writer():
        if values.json:
            print(json.dumps(result, indent=2, allow_nan=False))
        else:
            command.show(console.harmless(result))
    return command.exit_status(result) if hasattr(command, "exit_status") else 0


def _fail(message: str) -> int:
    print("Error:", printable(message, but="\n"), file=sys.stderr)
    return 1


def _overview(program: Program) -> str:
    lines = [f"  {name:<10} {summary}" for name, summary in program.commands.items()]
    ending = "COMMAND --help lists a command's flags, and --version gives the version."
    return "\n".join([f"Usage: {program.name} {program.usage}", "", *lines, "", ending])


def _describe(values: flags.FlagValues) -> str:
    """Each flag with its default and its help, in the order of definition."""
    entries = []
    for flag in (values[name] for name in values):
        default = "" if flag.default in (None, []) else f"  (default: {flag.default_as_str})"
        text = flags.text_wrap(flag.help, length=96, indent=" " * 6, firstline_indent=" " * 6)
        entries.append(f"  --{flag.name}{default}\n{text}")
    return "\n".join(entries)
