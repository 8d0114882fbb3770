"""Writes each training example's probability of being selected. The lowest are likeliest wrong."""

from typing import Any

from absl import flags

from fedjax_unlearn.cli import console, options
from fedjax_unlearn.runs import Run

_NUM_SHOWN = 10


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define(values, "output", str, None, "The .csv file to write: row, client and score.")
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    output = options.required(values, "output")
    scores = Run.open(options.workdir(values)).scores(**options.given(values))
    order = scores["score"].argsort(kind="stable")[:_NUM_SHOWN]
    lowest = [{key: column[at].item() for key, column in scores.items()} for at in order]
    return {"output": output, "rows": len(scores["row"]), "lowest": lowest}


def show(result: dict[str, Any]) -> None:
    print(f"Wrote {result['rows']:,} scores to {result['output']}. The lowest:\n")
    rows = [(one["row"], one["client"], f"{one['score']:.3f}") for one in result["lowest"]]
    console.table(("Row", "Client", "Score"), rows, text_columns=2)
