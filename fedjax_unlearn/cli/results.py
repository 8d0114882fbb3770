"""The table of a study, and the metrics in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedjax_unlearn.cli import console
from fedjax_unlearn.errors import name_some

_PERCENT, _NUMBER = "{:.1%}".format, "{:.3f}".format
Columns = dict[str, tuple[str, Callable[[float], str]]]

_CLASSIFIER: Columns = {
    "accuracy": ("Held-out\naccuracy", _PERCENT),
    "backdoor_success": ("Backdoor\nsuccess", _PERCENT),
    "rmse": ("Held-out\nRMSE", _NUMBER),
    "retained_loss": ("Loss on\nretained", _NUMBER),
    "forgotten_loss": ("Loss on\nleavers", _NUMBER),
    "unknown_loss": ("Loss on\nunknown", _NUMBER),
}
_RECOMMENDER: Columns = {
    "rmse": ("Held-out\nRMSE UC", _NUMBER),
    **{
        f"{group}_{measure}": (f"{title}\n{short}", formatter)
        for measure, title, formatter in (
            ("rmse", "RMSE", _NUMBER),
            ("rate_loss", "RateLoss", "{:+.2f}".format),
            ("abs_rate_loss", "|RateLoss|", "{:.2f}".format),
        )
        for group, short in (("retained", "UC"), ("forgotten", "UF"), ("unknown", "UN"))
    },
}
_GAP: Columns = {"gap_closed": ("Gap\nclosed", lambda value: f"{round(100 * value)}%")}
_NOTES = {"retrain": "the goal", "drop": "control", "noise": "control", "reset_rows": "control"}


def metrics_table(rows: Sequence[tuple[Sequence[str], Mapping[str, Any]] | None]) -> None:
    """Prints rows of labels and metrics, with a column for each measure that any of them has."""
    filled = [row for row in rows if row is not None]
    columns = (_RECOMMENDER if "retained_rate_loss" in filled[0][1] else _CLASSIFIER) | _GAP
    keys = [key for key in columns if any(row[1].get(key) is not None for row in filled)]

    def cells(labels: Sequence[str], metrics: Mapping[str, Any]) -> list[str]:
        return [
            *labels,
            *("" if metrics.get(k) is None else columns[k][1](metrics[k]) for k in keys),
        ]

    num_labels = len(filled[0][0])
    header = [""] * num_labels + [columns[key][0] for key in keys]
    console.table(header, [row and cells(*row) for row in rows], text_columns=num_labels)


def show_study(study: Mapping[str, Any]) -> None:
    """Prints the result of `run` or `compare`, with how to read it."""
    print(
        f"{study['dataset']}, seed {study['seed']}: client {name_some(study['clients'], 3)} leaves "
        f"after {study['rounds']} rounds; {study['num_retained']:,} stay, and "
        f"{study['num_unknown']:,} never trained.\n"
    )
    titles = {
        "trained": "Trained",
        "forgotten": "Removed",
        "continued": f"+{study['continue_rounds']} rounds",
    }
    rows: list[tuple[Sequence[str], Mapping[str, Any]] | None] = []
    stage = None
    for result in study["results"]:
        if (first := result["stage"] != stage) and rows:
            rows.append(None)
        stage = result["stage"]
        rows.append(((titles[stage] if first else "", _label(result)), result["metrics"]))
    metrics_table(rows)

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
    notes += [
        f"{result['method']} adds noise of standard deviation {result['noise']['scale']:.2g}."
        for result in study["results"]
        if result.get("noise")
    ]
    if study.get("plot"):
        notes.append(f"The plot of the three stages is in {study['plot']}.")
    print("", *notes, sep="\n")


def _label(result: Mapping[str, Any]) -> str:
    method = result["method"]
    if result["stage"] == "continued":
        return method if result["guard"] == "none" else f"{method} + {result['guard']} guard"
    if scale := result.get("settings", {}).get("fedrecovery_scale"):
        return f"{method} (K = {scale:g})"
    return "" if method == "none" else method + (f" ({_NOTES[method]})" if method in _NOTES else "")
