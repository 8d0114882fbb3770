"""Writes a run's model: a folder that predicts without the run, or an .npz file of parameters.

The file has one array for each leaf, keyed by path. "predict --exported" reads the folder.
"""

from typing import Any

from absl import flags

from fedjax_unlearn.cli import options
from fedjax_unlearn.runs import Run


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define(values, "output", str, None, "A folder, which has no suffix, or an .npz file.")
    options.define_at(values)
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    output = options.required(values, "output")
    arrays = Run.open(options.workdir(values)).export(**options.given(values))
    return {"output": output, "shapes": {path: array.shape for path, array in arrays.items()}}


def show(result: dict[str, Any]) -> None:
    print(f"Wrote {len(result['shapes'])} arrays to {result['output']}.")
