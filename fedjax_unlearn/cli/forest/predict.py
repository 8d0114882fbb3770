"""Writes class probabilities [n, classes], in the order of the input."""

from pathlib import Path
from typing import Any

from absl import flags

from fedjax_unlearn._internal import outputs
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli import options
from fedjax_unlearn.cli.forest import shared
from fedjax_unlearn.data import arrays
from fedjax_unlearn.tables import read_table


def define_flags(values: flags.FlagValues) -> None:
    shared.define_forest(values)
    text = "A table, whose columns are matched by name; or an .npz file with x."
    options.define(values, "input", str, None, text)
    options.define(values, "output", str, None, "The .npy or .csv file to write.")


def execute(values: flags.FlagValues) -> dict[str, Any]:
    source = Path(options.required(values, "input")).expanduser()
    output = outputs.apart_from(
        options.required(values, "output"), source, shared.forest_path(values)
    )
    outputs.require_suffix(output, ".npy", ".csv")
    forest = shared.load(values)
    if source.suffix.lower() == ".npz":
        x = arrays.read_npz_inputs(source)
        if hasattr(forest, "feature_names_in_") or x.shape[1:] != (forest.n_features_in_,):
            raise InputError(
                f"x in {source} has shape {x.shape}, and the forest takes {forest.n_features_in_} "
                "columns. If it was fitted to a table, give it a table, with the same names."
            )
    else:
        tabular = shared.tabular()
        x = tabular.features_for(forest, read_table(source, reading=tabular.reading_of(forest)))
    probabilities = forest.predict_proba(x)
    outputs.write_predictions(output, probabilities, forest.classes_.tolist())
    return shared.summary(values, forest) | {"output": values.output, "shape": probabilities.shape}


def show(result: dict[str, Any]) -> None:
    print(f"Wrote {result['shape'][0]:,} predictions to {result['output']}.")
    print(f"Classes, in order: {', '.join(result['classes'])}")
