"""What all commands of `fedjax-unlearn` do alike: `--json`, logging, and jobs on several hosts."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from fedjax_unlearn._internal import hosts
from fedjax_unlearn.cli import cluster, console, options
from fedjax_unlearn.cli.dispatch import Command
from fedjax_unlearn.cli.options import Flag

Result = dict[str, Any]
"""What a command returns, and `--json` prints."""

_JSON = Flag("json", bool, False, "Print the result as one JSON object.")


def command(
    own_flags: Sequence[Flag] | Callable[[list[str]], Sequence[Flag]],
    show_fn: Callable[[Result], None],
    *,
    distributed: bool = False,
    passed_fn: Callable[[Result], bool] = lambda result: True,
) -> Callable[[Callable[[flags.FlagValues], Result]], Command]:
    """A decorator that makes a command of a function from parsed flags to a result.

    The function's docstring becomes the command's help, so it is written for users.

    Args:
        own_flags: The command's flags, or a function that finds them from the unparsed arguments.
        show_fn: Prints a result for people, when `--json` is not given.
        distributed: Whether the command may run as several processes of one job.
        passed_fn: Whether a result counts as a success. If not, the exit status is 1.
    """

    def define(values: flags.FlagValues, args: list[str]) -> None:
        listed = own_flags(args) if callable(own_flags) else own_flags
        options.define(values, [*listed, _JSON, *(options.CLUSTER if distributed else ())])

    def decorate(execute_fn: Callable[[flags.FlagValues], Result]) -> Command:
        def run(values: flags.FlagValues) -> int:
            if distributed:
                cluster.join(values)
            with console.logging_to_stderr(), cluster.clean_stdout():
                result = execute_fn(values)
            if hosts.is_writer():
                if values.json:
                    print(json.dumps(result, indent=2, allow_nan=False))
                else:
                    show_fn(console.escaped(result))
            return 0 if passed_fn(result) else 1

        return Command(inspect.getdoc(execute_fn) or "", define, run)

    return decorate
