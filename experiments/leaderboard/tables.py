"""The leaderboard's figures as Markdown."""

from typing import Any

import numpy as np

COLUMNS = {
    "accuracy": ("Accuracy", "{:.1%}"),
    "rmse": ("Held-out RMSE", "{:.4f}"),
    "backdoor_success": ("Backdoor", "{:.1%}"),
    "gap_closed": ("Gap closed", "{:.0%}"),
    "distance": ("Distance", "{:.3f}"),
    "later_accuracy": ("Accuracy later", "{:.1%}"),
    "later_backdoor_success": ("Backdoor later", "{:.1%}"),
    "example_gradients": ("Gradients", "{:,.0f}"),
    "seconds": ("Seconds", "{:.1f}"),
}


def markdown(methods: dict[str, Any], kind: str) -> str:
    """Means over the seeds, with the range of the gap. Seconds are the median, which is warm."""
    keys = [
        key
        for key in COLUMNS
        if key in methods["retrain"] and (kind == "backdoor" or "backdoor" not in key)
    ]

    def cell(key: str, values: list[float] | None) -> str:
        if not values:
            return ""
        show = COLUMNS[key][1].format
        spread = (
            f" ({100 * min(values):z.0f} to {100 * max(values):z.0f})"
            if key == "gap_closed" and np.ptp(values)
            else ""
        )
        return show(np.median(values) if key == "seconds" else np.mean(values)) + spread

    rows = [["Method", *(COLUMNS[key][0] for key in keys)], ["---", *["---:"] * len(keys)]]
    for method, own in methods.items():
        settings = ", ".join(f"{key} {value}" for key, value in own["settings"].items())
        name, _, repair = method.partition(" ")
        rows.append(
            [
                " ".join(filter(None, (f"`{name}`", settings, repair))),
                *(cell(key, own.get(key)) for key in keys),
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
