"""Finds the command that a user named, has absl parse its flags, and turns errors into messages.

Both `fedjax-unlearn` and `python -m launch` use this module. Each command gets its own
`absl.flags.FlagValues`, so absl reads all flags and flagfiles. `absl.app` and `argparse_flags` are
not used, because three promises rest on doing without them: importing defines no global flag, bad
flags exit with status 1, and a boolean flag takes a value (`--dry_run=false`), as a sweep needs.
"""

import collections
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from absl import flags

from fedjax_unlearn import __version__
from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.errors import InputError, printable
from fedjax_unlearn._internal.progress import Interrupted
from fedjax_unlearn.cli.options import NamesFlag

_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort"}


class Command(NamedTuple):
    """One command of a program.

    Attributes:
        doc: The text of `--help`. Its first line also stands in the list of commands.
        define_fn: `(values, args)`, which defines the command's flags in `values`. It gets the
            unparsed arguments, since those may name a plug-in that has flags of its own.
        run_fn: `(values) -> exit status`, called once the flags are parsed.
        hint: What to tell a user who passed something that is not a flag of this command.
    """

    doc: str
    define_fn: Callable[[flags.FlagValues, list[str]], None]
    run_fn: Callable[[flags.FlagValues], int]
    hint: str = ""


class Group(NamedTuple):
    """A command that is followed by an action, as in `forest fit`.

    Attributes:
        doc: One line for the list of commands.
        commands: The actions, by name.
    """

    doc: str
    commands: Mapping[str, Command]


def dispatch(
    program: str, usage: str, commands: Mapping[str, Command | Group], args: Sequence[str]
) -> int:
    """Runs the command that the first argument names, and returns the exit status.

    Args:
        program: What a user types before a command's name.
        usage: What follows `program` in the usage line.
        commands: The program's commands, by name.
        args: The command line, without `program`.
    """
    if not args or args[0] in {*_HELP, "help"}:
        ending = "COMMAND --help lists a command's flags, and --version gives the version."
        overview = f"Usage: {program} {usage}\n\n{_summaries(commands)}\n\n{ending}"
        print(overview, file=sys.stdout if args else sys.stderr)
        return 0 if args else 2
    name, *rest = args
    if name == "--version":
        print(f"fedjax-unlearn {__version__}")
        return 0
    if name not in commands:
        return fail(f"There is no command '{name}'. Use one of: {', '.join(commands)}.")
    try:
        return _run(program, name, commands[name], rest)
    except (InputError, flags.Error) as error:
        return fail(str(error))
    except OSError as error:
        return fail(f"{error}. Stored work is unharmed; fix the cause and repeat the command.")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return fail(
            f"The memory has run out ({str(error)[:200]}). Stored work is unharmed. Use a smaller "
            "model, --batch_size or --chunk_size, or fewer rows."
        )
    except KeyboardInterrupt as stop:
        if hosts.is_writer():
            fail(f"Interrupted. {stop}".strip())
        return 128 + (stop.number if isinstance(stop, Interrupted) else signal.SIGINT)


def fail(message: str) -> int:
    """Prints an error, and returns the exit status 1.

    Args:
        message: The cause and the way out. Control characters are shown as escapes.
    """
    print("Error:", printable(message, but="\n"), file=sys.stderr)
    return 1


def default_text(flag: flags.Flag[Any]) -> str | None:
    """A flag's default as a user would type it, or `None` if the flag has no default.

    Args:
        flag: Any absl flag.
    """
    return None if flag.default in (None, []) else str(flag.default_as_str).strip("'")


def _run(program: str, name: str, command: Command | Group, args: list[str]) -> int:
    wants_help = bool(_HELP & set(args))
    if isinstance(command, Group):
        if args and args[0] in command.commands:
            return _run(program, f"{name} {args[0]}", command.commands[args[0]], args[1:])
        if not wants_help:
            raise InputError(f"Follow '{name}' with one of: {', '.join(command.commands)}.")
        print(f"{program} {name} ACTION\n\n{command.doc}\n\n{_summaries(command.commands)}\n")
        print(f"{name} ACTION --help lists an action's flags.")
        return 0
    values = flags.FlagValues()
    command.define_fn(values, args)
    if wants_help:
        print(f"{program} {name}\n\n{command.doc}\n\n{_flags_help(values)}")
        return 0
    hint = command.hint or f"Write --name=value; see {name} --help."
    try:
        extra = values([name, *args])[1:]
    except flags.UnrecognizedFlagError as error:
        raise InputError(f"{str(error).rstrip('. ?')}. {hint}") from None
    if extra:
        raise InputError(f"'{extra[0]}' is not a flag. {hint}")
    _warn_of_repeats(values, args)
    return command.run_fn(values)


def _warn_of_repeats(values: flags.FlagValues, args: list[str]) -> None:
    """Only typed flags count: a flag that overrides a flagfile's value does so on purpose."""
    counts = collections.Counter(arg.partition("=")[0].lstrip("-") for arg in {*args} if "=" in arg)
    for name, count in counts.items():
        if (
            count > 1
            and name in values
            and not isinstance(values[name], flags.MultiFlag | NamesFlag)
        ):
            print(f"Warning: --{name} is given more than once; the last counts.", file=sys.stderr)


def _summaries(commands: Mapping[str, Command | Group]) -> str:
    first_lines = {name: command.doc.partition("\n")[0] for name, command in commands.items()}
    return "\n".join(f"  {name:<10} {line}" for name, line in first_lines.items())


def _flags_help(values: flags.FlagValues) -> str:
    """Lists the flags in the order of definition, where absl's own help would sort them."""
    entries = []
    for flag in (values[name] for name in values):
        default = "" if default_text(flag) is None else f"  (default: {flag.default_as_str})"
        text = flags.text_wrap(flag.help, length=96, indent=" " * 6, firstline_indent=" " * 6)
        entries.append(f"  --{flag.name}{default}\n{text}")
    return "\n".join(entries)
