"""Writes class probabilities [n, classes] or values [n], in the order of the input."""

from typing import Any

from absl import flags

from fedjax_unlearn.cli import options
from fedjax_unlearn.runs import Run


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define_exported(values)
    text = "An .npz file with x, or a table; for a recommender, one with user and item."
    options.define(values, "input", str, None, text)
    options.define(values, "output", str, None, "The .npy or .csv file to write.")
    options.define_at(values)
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    inputs, output = options.required(values, "input"), options.required(values, "output")
    model = options.exported(values) or Run.open(options.workdir(values))
    predictions = model.predict(inputs, **options.given(values, ["input", "exported"]))
    return {"output": output, "shape": predictions.shape}


def show(result: dict[str, Any]) -> None:
    print(f"Wrote {result['shape'][0]:,} predictions to {result['output']}.")
