"""Starts a run, or resumes or continues one, until it has --rounds in all.

A named data set brings its own defaults, in place of those shown here. On an existing run, flags
default to the stored ones.
"""

from typing import Any

from absl import flags

from fedjax_unlearn.cli import console, options, status
from fedjax_unlearn.runs import Run, config
from fedjax_unlearn.runs.store import Store

show = status.show


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define_config(values, *config.PARTS)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    from fedjax_unlearn.runs import enrolment  # It loads JAX, which --help does without.

    workdir, given = options.workdir(values), options.given(values)
    with console.progress() as progress, enrolment.reading_once():
        if Store(workdir).holds_run():
            return Run.open(workdir, progress=progress).train(**given)
        return Run.create(workdir, progress=progress, **given).train()
