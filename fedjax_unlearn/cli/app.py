"""The list of commands, and the entry point that runs one of them."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from fedjax_unlearn._internal import hosts
from fedjax_unlearn.cli import (
    dispatch,
    forest,
    forgetting,
    process,
    serving,
    study,
    tracing,
    training,
)
from fedjax_unlearn.cli.dispatch import Command, Group

COMMANDS: dict[str, Command | Group] = {
    "run": study.run,
    "train": training.train,
    "trace": tracing.trace,
    "forget": forgetting.forget,
    "audit": forgetting.audit,
    "verify": forgetting.verify,
    "compare": study.compare,
    "update": training.update,
    "status": training.status,
    "export": serving.export,
    "predict": serving.predict,
    "generate": serving.generate,
    "recommend": serving.recommend,
    "scores": serving.scores,
    "receipt": forgetting.receipt,
    "purge": forgetting.purge,
    "selftest": training.selftest,
    "forest": forest.ACTIONS,
}
_USAGE = "COMMAND [--flag=value ...] [--flagfile=FILE]"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command of `fedjax-unlearn`.

    Args:
        argv: The command's name and its flags. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 1 for bad input or a failed check, 2 if no command is
        named, and 128 plus the number of a signal that stopped the command.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     main(["train", f"--workdir={folder}", "--dataset=iris", "--rounds=0", "--json"])
        ... # doctest: +ELLIPSIS
        {...
          "round": 0,
        ...}
        0
    """
    args = sys.argv[1:] if argv is None else argv
    status = 1
    try:
        with process.configured():
            status = dispatch.dispatch("fedjax-unlearn", _USAGE, COMMANDS, args)
        return status
    except Exception as error:
        if not hosts.are_several():
            raise
        return dispatch.fail(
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
    for name, command in _all_commands():
        values = flags.FlagValues()
        command.define_fn(values, [])
        own_flags = [
            {"name": key, "default": dispatch.default_text(values[key]), "help": values[key].help}
            for key in values
        ]
        described.append({"name": name, "doc": command.doc, "flags": own_flags})
    return described


def _all_commands() -> Iterator[tuple[str, Command]]:
    for name, entry in COMMANDS.items():
        if isinstance(entry, Group):
            yield from ((f"{name} {action}", one) for action, one in entry.commands.items())
        else:
            yield name, entry
