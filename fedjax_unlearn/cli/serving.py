"""The commands that use a trained model: `export`, `predict`, `generate`, `recommend`, `scores`."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.errors import InputError, printable
from fedjax_unlearn.cli import console, options
from fedjax_unlearn.cli.commands import Result, command
from fedjax_unlearn.cli.options import MOVED_DATA, WORKDIR, Flag
from fedjax_unlearn.runs import Run

_NUM_SCORES_SHOWN = 10
_AT = Flag("at", str, None, "Use an earlier model: a round, or before:N for that before request N.")
_EXPORTED = Flag("exported", str, None, 'A folder from "export", to use in place of --workdir.')


def _show_export(result: Result) -> None:
    print(f"Wrote {len(result['shapes'])} arrays to {result['output']}.")


@command(
    [
        WORKDIR,
        Flag("output", str, None, "An .npz file, or a folder, whose name has no suffix."),
        _AT,
        *MOVED_DATA,
    ],
    _show_export,
)
def export(values: flags.FlagValues) -> Result:
    """Writes a run's model as a folder that predicts, or as an .npz file.

    "predict --exported" reads the folder, and needs nothing of the run. The .npz file has one array
    for each parameter, keyed by the parameter's path.
    """
    output = options.required(values, "output")
    arrays = Run.open(options.path(values)).export(**options.given(values))
    return {"output": output, "shapes": {path: array.shape for path, array in arrays.items()}}


def _show_predictions(result: Result) -> None:
    print(f"Wrote {result['shape'][0]:,} predictions to {result['output']}.")


@command(
    [
        WORKDIR,
        _EXPORTED,
        Flag(
            "input",
            str,
            None,
            "A table, an .npy file, an .npz file with x, or images. A recommender needs user and "
            "item instead.",
        ),
        Flag("output", str, None, "The .npy or .csv file to write."),
        _AT,
        *MOVED_DATA,
    ],
    _show_predictions,
)
def predict(values: flags.FlagValues) -> Result:
    """Writes a model's predictions for a file of inputs.

    The predictions are class probabilities [n, classes] or values [n], in the order of the input.
    """
    inputs = options.required(values, "input")
    output = options.required(values, "output")
    model = _run_or_export(values)
    predictions = model.predict(inputs, **options.given(values, ["input", "exported"]))
    return {"output": output, "shape": predictions.shape}


def _show_text(result: Result) -> None:
    print(printable(result["text"], but="\n\t"))


@command(
    [
        WORKDIR,
        Flag("prompt", str, None, "The text to continue; after chats, the user's turn."),
        Flag("max_new_tokens", int, 64, "The most tokens to add."),
        _AT,
    ],
    _show_text,
)
def generate(values: flags.FlagValues) -> Result:
    """Continues a prompt with a language model's likeliest tokens."""
    options.required(values, "prompt")
    return {"text": Run.open(options.path(values)).generate(**options.given(values))}


def _show_recommendations(result: Result) -> None:
    rows = [(item["item"], item["title"], f"{item['rating']:.2f}") for item in result["items"]]
    console.table(("Item", "Title", "Predicted"), rows, text_columns=2)


@command(
    [
        WORKDIR,
        _EXPORTED,
        Flag("user", str, None, "The user's id."),
        Flag("top", int, 10, "How many items to list."),
        Flag("seen", tuple, None, "With --exported, the items to leave out."),
        _AT,
        *MOVED_DATA,
    ],
    _show_recommendations,
)
def recommend(values: flags.FlagValues) -> Result:
    """Lists the unrated items with the highest predicted ratings for a user."""
    user = options.required(values, "user")
    if values.seen and values.exported is None:
        raise InputError("--seen is for --exported. A run knows what the user has rated.")
    items = _run_or_export(values).recommend(**options.given(values, ["exported"]))
    return {"user": user, "items": items}


def _show_scores(result: Result) -> None:
    print(f"Wrote {result['rows']:,} scores to {result['output']}. The lowest:\n")
    rows = [(row["row"], row["client"], f"{row['score']:.3f}") for row in result["lowest"]]
    console.table(("Row", "Client", "Score"), rows, text_columns=2)


@command(
    [
        WORKDIR,
        Flag("output", str, None, "The .csv file to write: row, client and score."),
        *MOVED_DATA,
    ],
    _show_scores,
)
def scores(values: flags.FlagValues) -> Result:
    """Writes the probability with which the selector picks each training example.

    The examples with the lowest scores are the likeliest to be wrong.
    """
    output = options.required(values, "output")
    table = Run.open(options.path(values)).scores(**options.given(values))
    order = table["score"].argsort(kind="stable")[:_NUM_SCORES_SHOWN]
    lowest = [{key: column[row].item() for key, column in table.items()} for row in order]
    return {"output": output, "rows": len(table["row"]), "lowest": lowest}


def _run_or_export(values: flags.FlagValues) -> Any:
    """The `Exported` model that `--exported` names, or else the `Run` in `--workdir`."""
    if values.exported is None:
        return Run.open(options.path(values))
    for name in ("workdir", "at", "dataset", "data_dir"):
        if values[name].present:
            raise InputError(f"--{name} is for a run, and --exported stands in place of one.")
    from fedjax_unlearn.serving import Exported

    return Exported(values.exported)
