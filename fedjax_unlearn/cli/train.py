"""Starts a run, or resumes or continues one, until it has --rounds in all.

A named data set brings its own defaults, in place of those shown here. On an existing run, flags
default to the stored ones.
"""

from typing import Any

from absl import flags

from fedjax_unlearn.audit.columns import Column
from fedjax_unlearn.cli import console, options, status
from fedjax_unlearn.runs import config
from fedjax_unlearn.runs.run import start_or_resume

_GROUPS = {
    "retained": "Training rows",
    "held_out": "Held-out rows",
    "unknown": "Unknown clients",
    "backdoor": "With the trigger",
}
_MEASURES = (
    Column("loss", "Loss", "{:.3f}".format),
    Column("accuracy", "Accuracy", "{:.1%}".format),
    Column("trivial_accuracy", "Always the\ncommonest class", "{:.1%}".format),
    Column("perplexity", "Perplexity", "{:.4g}".format),
    Column("trivial_perplexity", "By tokens'\nfrequency", "{:.4g}".format),
    Column("extraction_strength", "Extraction\nstrength", "{:.2f}".format),
    Column("rmse", "RMSE", "{:.3f}".format),
    Column("trivial_rmse", "Always\nthe mean", "{:.3f}".format),
)


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define_config(values, *config.PARTS)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    # It loads JAX, which --help does without.
    from fedjax_unlearn.runs.clients import enrolment

    workdir, given = options.workdir(values), options.given(values)
    with console.progress() as progress, enrolment.reading_once():
        return start_or_resume(workdir, progress, given)[1]


def show(result: dict[str, Any]) -> None:
    status.show(result)
    if scored := {
        title: result["metrics"][key] for key, title in _GROUPS.items() if key in result["metrics"]
    }:
        shown = [one for one in _MEASURES if any(map(one.show, scored.values()))]
        rows = [
            (title, *(one.show(measures) for one in shown)) for title, measures in scored.items()
        ]
        print()
        console.table(["", *(one.title for one in shown)], rows)
