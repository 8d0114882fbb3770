"""Writes a run's parameters to an .npz file: one array for each leaf, keyed by path."""

from typing import Any

from absl import flags

from fedjax_unlearn.cli import options
from fedjax_unlearn.runs import Run


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define(values, "output", str, None, "The .npz file to write.")
    options.define_at(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    output = options.required(values, "output")
    arrays = Run.open(options.workdir(values)).export(output, at=values.at)
    return {"output": output, "shapes": {path: array.shape for path, array in arrays.items()}}


def show(result: dict[str, Any]) -> None:
    print(f"Wrote {len(result['shapes'])} arrays to {result['output']}.")
