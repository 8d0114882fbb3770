"""The table of a study, and the metrics in it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fedjax_unlearn._internal.errors import name_some
from fedjax_unlearn.audit import columns
from fedjax_unlearn.cli import console

_NOTES = {"retrain": "the goal", "drop": "control", "noise": "control", "reset_rows": "control"}


def metrics_table(
    rows: Sequence[tuple[Sequence[str], Mapping[str, Any]] | None], *more: columns.Column
) -> None:
    """Prints rows of labels and metrics, with a column for each measure that any of them has."""
    filled = [row for row in rows if row is not None]
    shown, num_labels = columns.main_columns((row[1] for row in filled), *more), len(filled[0][0])
    cells = [row and [*row[0], *(_cell(one, row[1]) for one in shown)] for row in rows]
    console.table([""] * num_labels + [one.title for one in shown], cells, text_columns=num_labels)
    if (trivial := filled[-1][1].get("trivial_accuracy")) is not None:
        print(f"Always predicting the commonest class has a held-out accuracy of {trivial:.1%}.")
    if (trivial := filled[-1][1].get("trivial_rmse")) is not None:
        print(f"Always predicting the mean has a held-out RMSE of {trivial:.3f}.")


def show_study(study: Mapping[str, Any]) -> None:
    """Prints the result of `run` or `compare`, with how to read it."""
    targets = {
        f"client {name_some(study['clients'], 3)}": study["clients"],
        f"{study['num_rows']:,} rows": study["num_rows"],
        f"class {name_some(study['classes'])}": study["classes"],
    }
    seeds = ", ".join(map(str, study.get("seeds", [study["seed"]])))
    print(
        f"{study['dataset']}, seed{'s' * (',' in seeds)} {seeds}: forgetting "
        f"{' and '.join(text for text, given in targets.items() if given)} after "
        f"{study['rounds']} rounds; {study['num_retained']:,} clients stay, and "
        f"{study['num_unknown']:,} never trained.\n"
    )
    titles = {
        "trained": "Trained",
        "forgotten": "Removed",
        "continued": f"+{study['continue_rounds']} rounds",
    }
    rows: list[tuple[Sequence[str], Mapping[str, Any]] | None] = []
    stage = None
    for result, spread in zip(
        study["results"], study.get("spread", itertools.repeat(None)), strict=False
    ):
        if (first := result["stage"] != stage) and rows:
            rows.append(None)
        stage = result["stage"]
        metrics = spread["mean"] | {"std": spread["std"]} if spread else result["metrics"]
        rows.append(((titles[stage] if first else "", _label(result)), metrics))
    more = ["distance_ratio", "attack_auc", *["forgotten_accuracy"] * bool(study["classes"])]
    metrics_table(rows, *columns.details(*more))

    trained, notes = study["results"][0]["metrics"], ["A good removal looks like retrain."]
    if "backdoor_success" in trained:
        notes.append(
            "A backdoor was planted as evidence: while it succeeds, its client is not gone."
        )
    if "retained_rate_loss" in trained:
        notes.append(
            "UC stay, UF leave and UN never trained; UC and UF are scored on training ratings."
        )
        notes.append(
            "RateLoss sums true minus predicted over ten ratings of a user, so errors cancel."
        )
    if "gap_closed" in trained:
        notes.append(
            "Gap closed is on the leavers' loss: 0% is doing nothing, and 100% is retraining."
        )
        notes.append(
            "The distance ratio is on their predictions: 1 is doing nothing, and 0 is retraining."
        )
    if "spread" in study:
        notes.append("Cells are means ± standard deviations; labels are the first seed's.")
    notes += [
        f"{result['method']} adds noise of standard deviation {result['noise']['scale']:.2g}."
        for result in study["results"]
        if result.get("noise")
    ]
    if study.get("plot"):
        notes.append(f"The plot of the three stages is in {study['plot']}.")
    print("", *notes, sep="\n")


def _cell(column: columns.Column, metrics: Mapping[str, Any]) -> str:
    """A measure, with its spread if the metrics have a `std`."""
    spread = column.show(metrics.get("std", {})).lstrip("+")
    return column.show(metrics) + (spread and f" ± {spread}")


def _label(result: Mapping[str, Any]) -> str:
    method = result["method"]
    if result.get("ran", method) != method:
        return f"{method} (chose {result['ran']})"
    if result["stage"] == "continued":
        return method if result["guard"] == "none" else f"{method} + {result['guard']} guard"
    if scale := result.get("settings", {}).get("fedrecovery_scale"):
        return f"{method} (K = {scale:g})"
    return "" if method == "none" else method + (f" ({_NOTES[method]})" if method in _NOTES else "")
