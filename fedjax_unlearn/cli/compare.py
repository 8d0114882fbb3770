"""Tries removal methods side by side, with more rounds after each, and leaves the run as it was."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.cli import console, methods, options, results
from fedjax_unlearn.runs import Run

show = results.show_study
define_late_flags = methods.define_flags


def define_comparison(values: flags.FlagValues, continue_rounds: int | None) -> None:
    """The flags that `run` shares."""
    options.define(values, "clients", tuple, None, "The ids of the clients that leave.")
    text = "By default retrain, the controls, fedrecovery, residual and auto."
    options.define(values, "methods", tuple, None, text)
    options.define(values, "continue_rounds", int, continue_rounds, "Rounds after each removal.")
    options.define(values, "seeds", tuple, None, "Repeat it with each, and show the spread.")
    options.define_config(values, RemovalConfig)


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    define_comparison(values, continue_rounds=0)
    options.define_parts(values)
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    with console.progress() as progress:
        return Run.open(options.workdir(values), progress=progress).compare(**options.given(values))
