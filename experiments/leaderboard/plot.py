"""The leaderboard's plot: distance from retraining against cost, with a panel for each setting."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.leaderboard.entries import FEWER_ROUNDS, FLOOR
from experiments.leaderboard.federations import SETTINGS
from experiments.leaderboard.results import Board

_COLUMNS = 4
_OURS = {"color": "#0072B2", "zorder": 4}
# A method's variants share its style. Colours of Okabe and Ito.
_STYLES: dict[str, dict[str, Any]] = {
    "auto": _OURS | {"marker": "o", "markersize": 15, "markerfacecolor": "none"},
    "secant": _OURS | {"marker": "^", "markersize": 8},
    "coupled": _OURS | {"marker": "o"},
    "residual": _OURS | {"marker": "s"},
    "fedrecover": {"color": "#D55E00", "marker": "D"},
    "federaser": {"color": "#D55E00", "marker": "X"},
    "fedrecovery": {"color": "#E69F00", "marker": "p", "markersize": 8},
    "fedosd": {"color": "#CC79A7", "marker": "P"},
    "ascent": {"color": "#009E73", "marker": "^"},
    "neggrad_plus": {"color": "#009E73", "marker": "v"},
    "puf": {"color": "#000000", "marker": "*", "markersize": 10},
    "fedquit": {"color": "#56B4E9", "marker": "<"},
    "negate": {"color": "#CC79A7", "marker": ">"},
    "finetune": {"color": "#E69F00", "marker": "d"},
}


def distance_against_cost(boards: Mapping[str, Board]) -> Figure:
    """Means over the seeds, with bars for their range. The last panel holds the legend."""
    num_rows = len(boards) // _COLUMNS + 1
    figure = Figure(figsize=(13, 3.7 * num_rows), layout="constrained")
    panels = list(figure.subplots(num_rows, _COLUMNS, squeeze=False).flat)
    entries: dict[str, Any] = {}
    for axes, (name, board) in zip(panels, boards.items(), strict=False):
        _draw(axes, board)
        axes.set_title(SETTINGS[name].title, loc="left")
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    for axes in panels[::_COLUMNS]:
        axes.set_ylabel("Distance ratio (lower is better)")
    for axes in panels[len(boards) :]:
        axes.set_axis_off()
    panels[len(boards)].legend(entries.values(), entries, loc="center", frameon=False, fontsize=9)
    return figure


def _draw(axes: Axes, board: Board) -> None:
    def means(label: str) -> list[float]:
        return [board[label].values(key).mean() for key in ("cost", "distance_ratio")]

    for label, row in board.items():
        name = label.split(",")[0].strip("`")
        if name in _STYLES and not row.failures:
            (cost, mean), ratios = means(label), row.values("distance_ratio")
            style: dict[str, Any] = {"markersize": 6.5, "linestyle": "", "label": name}
            style |= _STYLES[name]
            axes.vlines(cost, ratios.min(), ratios.max(), style["color"], linewidth=0.8, alpha=0.6)
            axes.plot(cost, mean, clip_on=False, **style)
    curve = np.transpose([means(label) for label in FEWER_ROUNDS])
    axes.plot(*curve, ".-", color="0.45", label="Retraining for fewer rounds")
    axes.axhline(1, color="0.45", linestyle="--", linewidth=1, label="Doing nothing")
    axes.axhline(means(FLOOR)[1], color="0.45", linestyle=":", linewidth=1, label="The floor")
    # The scale is linear at the bottom, so that an exact retraining has a place.
    axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)
    highest = max(row.values("distance_ratio").max(initial=0) for row in board.values())
    axes.set(xscale="log", xlim=(1.5e-4, 3), ylim=(0, 1.3 * highest))
    axes.set_xlabel("Gradients, as a share of retraining's")
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
