"""The leaderboard as Markdown: a table for each measure, with a column for each setting."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from experiments.leaderboard.entries import EQUAL_ROUNDS, RETRAIN, Entry, entries_of
from experiments.leaderboard.federations import SETTINGS
from experiments.leaderboard.results import Board, Row
from fedjax_unlearn.unlearning import Method

_BACKDOOR = {"at_once": "At once", "repaired": "After the repair rounds", "later": "Later"}
_HISTORIES = {"none": "", "last": "the last round", "joined": "history", "all": "history"} | {
    "full": "every update"
}
_REPLAYS = ("`auto`", "`secant`", EQUAL_ROUNDS)


def measures(boards: Mapping[str, Board]) -> dict[str, str]:
    """The tables of the manual, by their titles."""
    found = {
        "Distance and cost": _by_setting(boards, _distance),
        "Distance and rounds": _by_setting(
            boards, functools.partial(_distance, unit="rounds"), _REPLAYS
        ),
        "Attack": _by_setting(boards, _attack),
        "Accuracy": _by_setting(boards, _quality),
    }
    if "silos" in boards:
        found["Rounds and needs"] = _rounds_and_needs(boards["silos"])
    for name in (name for name in boards if SETTINGS[name].backdoor):
        rows = (
            [label, *(_spread(100 * row.values(f"backdoor_{when}"), "z.1f") for when in _BACKDOOR)]
            for label, row in boards[name].items()
        )
        found[SETTINGS[name].title] = _markdown(["Method", *_BACKDOOR.values()], rows)
    return found


def tuning(boards: Mapping[str, Board]) -> str:
    """What each search chose, in how many tries, and any knob whose values ran out."""

    def cell(row: Row, _: Row) -> str:
        settings, edges, tries = row.tuned
        chosen = (
            f"{key} {value}{' AT AN EDGE' * (key in edges)}" for key, value in settings.items()
        )
        return f"{', '.join(chosen)} ({tries})" if tries else ""

    return _by_setting(boards, cell)


def _rounds_and_needs(board: Board) -> str:
    entries = entries_of(SETTINGS["silos"])
    rows = (
        [
            label,
            _distance(row, row),
            f"{row.values('rounds').mean():.0%}",
            _needs(entries[label], row),
        ]
        for label, row in board.items()
    )
    return _markdown(["Method", "Distance and gradients", "Rounds", "Needs"], rows)


def _needs(entry: Entry, row: Row) -> str:
    """What a method needs beside the retained clients."""
    settings = {**entry.fixed, **row.tuned.settings}
    method = entry.make_fn(**{key: value for key, value in settings.items() if key != "guard"})
    if not isinstance(method, Method) or method.leaves == "rewritten":
        return "history with shares"
    replays = method.history != "none" and not method.rebuilds
    needs = [_HISTORIES[method.history], "the leaver's rows" * (method.needs_leavers or replays)]
    return ", ".join(filter(None, needs)) or "nothing"


def _distance(row: Row, _: Row, unit: str = "cost") -> str:
    ratios, cost = row.values("distance_ratio"), 100 * row.values(unit).mean()
    form = ".3f" if 0 < ratios.mean() < 0.05 else ".2f" if ratios.mean() < 3 else ".1f"
    return f"{_spread(ratios, form)} ({cost:{'.1g' if cost < 1 else '.0f'}}%)"


def _attack(row: Row, retrained: Row) -> str:
    aucs = row.values("attack_auc")
    if row is retrained:
        return _spread(100 * aucs, ".1f")
    return _spread(100 * (aucs - retrained.values("attack_auc")), "+z.1f")


def _quality(row: Row, retrained: Row) -> str:
    key, scale, digits = ("rmse", 1, 3) if "rmse" in row.seeds[0] else ("accuracy", 100, 1)
    own, goal = (scale * one.values(key).mean() for one in (row, retrained))
    return f"{own:.{digits}f}" if row is retrained else f"{own - goal:+z.{digits}f}"


def _spread(values: np.ndarray, form: str) -> str:
    """The mean, and the standard deviation unless there is none."""
    deviation = f" ± {values.std(ddof=1):{form.lstrip('+')}}" if np.ptp(values) else ""
    return f"{values.mean():{form}}{deviation}"


def _by_setting(
    boards: Mapping[str, Board], cell_fn: Callable[[Row, Row], str], only: Sequence[str] = ()
) -> str:
    """`cell_fn` takes a row and that of retraining. All rows are shown, or `only` some."""

    def cell(board: Board, label: str) -> str:
        if label not in board:
            return ""
        failures = board[label].failures
        if failures:
            return "n/a" if failures == len(board[label].seeds) else f"failed on {failures}"
        return cell_fn(board[label], board[RETRAIN])

    labels: list[str] = []
    for board in boards.values():  # A row that only some settings have follows its neighbour.
        for before, label in zip([None, *board], board, strict=False):
            if label not in labels:
                labels.insert(labels.index(before) + 1 if before else 0, label)
    rows = ([label, *(cell(board, label) for board in boards.values())] for label in only or labels)
    return _markdown(["Method", *(SETTINGS[name].title for name in boards)], rows)


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
