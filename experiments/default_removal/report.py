"""The recorded removals as a table and a plot."""

import collections
from typing import Any

import numpy as np
from matplotlib.figure import Figure

TITLES = {
    "fedavg": "MNIST, FedAvg",
    "server_adam": "MNIST, Adam on the server",
    "client_adam": "MNIST, Adam on the clients",
    "scheduled": "MNIST, clipped, on a cosine schedule",
    "adult_fedavg": "Adult, FedAvg",
    "adult_server_adam": "Adult, Adam on the server",
    "sampled": "MNIST, 50 of 200 a round",
    "rows": "MNIST, half a client",
    "bank": "Bank marketing, 12 jobs",
    "backdoor": "MNIST, a backdoor",
    "movielens": "MovieLens, 20 of 520",
}
_COLUMNS = {
    "gap_closed": ("Gap closed", "{:.0%}"),
    "distance_ratio": ("Distance ratio", "{:.2f}"),
    "later": ("20 rounds later", "{:.2f}"),
    "floor": ("Floor", "{:.2f}"),
    "cost": ("Gradients", "{:.0%}"),
}


def markdown(recorded: dict[str, Any]) -> str:
    """For each setting, what ran and each measure's range."""

    def span(found: list[dict[str, Any]], key: str, form: str) -> str:
        values = [one[key] for one in found if key in one]
        return (
            " to ".join(dict.fromkeys(map(form.format, (min(values), max(values)))))
            if values
            else ""
        )

    lines = [["Setting", "Ran", *(title for title, _ in _COLUMNS.values())], ["---"] * 7]
    for name in (name for name in TITLES if name in recorded):
        ran = collections.Counter(one["method"] for one in recorded[name])
        methods = ", ".join(f"{count} `{method}`" for method, count in ran.items())
        spans = [span(recorded[name], key, form) for key, (_, form) in _COLUMNS.items()]
        lines.append([TITLES[name], methods, *spans])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(recorded: dict[str, Any]) -> Figure:
    """Each removal's own estimate against the truth, and the distance over fifty requests."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    errors, drift = figure.subplots(1, 2)
    # MovieLens comes last and has no marker: `residual` gives no estimate.
    for (name, title), marker in zip(TITLES.items(), "os^>vDPX*<", strict=False):
        points = [(one["estimated_error"], one["distance_ratio"]) for one in recorded.get(name, ())]
        errors.scatter(
            *np.reshape(points, (-1, 2)).T, label=title, marker=marker, alpha=0.8, clip_on=False
        )
    errors.axline((0, 0), slope=1, color="0.7", linewidth=1, label="An estimate that is right")
    errors.set(xlabel="estimated_error", ylabel="Distance ratio", xlim=0, ylim=0)
    errors.set_title("The estimate, and the truth", loc="left")
    errors.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))

    requests = list(enumerate(recorded.get("fifty", {}).get("default", ()), 1))
    measured = [(n, one["distance_ratio"]) for n, one in requests if "distance_ratio" in one]
    drift.plot(*np.reshape(measured, (-1, 2)).T, "o-", label="The default")
    drift.axhline(1, color="0.4", linestyle=":", label="Doing nothing")
    exact = [number for number, one in requests if one["method"] == "retrain"]
    if exact:
        drift.plot(exact, np.zeros(len(exact)), "kx", clip_on=False, label="It chose to retrain")
    drift.set(
        xlabel="Requests", ylabel="Distance ratio, on all leavers so far", xlim=0, ylim=(0, 1.1)
    )
    drift.set_title("Fifty of 300 clients leave", loc="left")
    drift.legend(frameon=False, fontsize=8, loc="lower right")
    for axes in (errors, drift):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
