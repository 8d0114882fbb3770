"""How measures are named and shown, in the terminal and in reports. Loads no JAX."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from rich import filesize

from fedjax_unlearn.audit.result import VERDICTS


class Column(NamedTuple):
    """A measure's key, its heading with a line break in it, and its format."""

    key: str
    title: str
    format_fn: Callable[[Any], str]

    def show(self, values: Mapping[str, Any]) -> str:
        """Formats this measure, or returns an empty string if it is absent.

        Args:
            values: Measures by key.
        """
        return "" if values.get(self.key) is None else self.format_fn(values[self.key])


_PERCENT, _NUMBER = "{:.1%}".format, "{:.3f}".format
_GROUPS = {"retained": "UC", "forgotten": "UF", "unknown": "UN"}

_GENERAL = (
    Column("accuracy", "Held-out\naccuracy", _PERCENT),
    Column("backdoor_success", "Backdoor\nsuccess", _PERCENT),
    Column("rmse", "Held-out\nRMSE", _NUMBER),
    Column("perplexity", "Held-out\nperplexity", "{:.4g}".format),
    Column("retained_loss", "Loss on\nretained", _NUMBER),
    Column("forgotten_loss", "Loss on\nleavers", _NUMBER),
    Column("unknown_loss", "Loss on\nunknown", _NUMBER),
    Column("forgotten_extraction_strength", "Extraction\nof leavers", "{:.2f}".format),
)
_RATINGS = (
    Column("rmse", "Held-out\nRMSE UC", _NUMBER),
    *(Column(f"{group}_rmse", f"RMSE\n{short}", _NUMBER) for group, short in _GROUPS.items()),
    *(
        Column(f"{group}_rate_loss", f"RateLoss\n{short}", "{:+.2f}".format)
        for group, short in _GROUPS.items()
    ),
    Column("forgotten_abs_rate_loss", "|RateLoss|\nUF", "{:.2f}".format),
)
_GAP = Column("gap_closed", "Gap\nclosed", lambda value: f"{round(100 * value)}%")
_RATIO = Column("distance_ratio", "Distance\nratio", "{:.2f}".format)
PER_CLIENT = (
    Column("examples", "Examples", "{:,}".format),
    _GAP,
    _RATIO,
    Column("trace", "Trace", "{:z.2f}".format),
    Column("floor", "Floor", "{:.2f}".format),
)
DETAILS = (
    *(
        Column(f"{group}_accuracy", f"Accuracy on\n{name}", _PERCENT)
        for group, name in zip(_GROUPS, ("retained", "leavers", "unknown"), strict=True)
    ),
    Column("forgotten_exact_memorisation", "Exact memorisation\nof leavers", _NUMBER),
    Column("retained_extraction_strength", "Extraction\nof retained", _NUMBER),
    Column("forgotten_min_k", "Min-K%\nof leavers", _NUMBER),
    Column("min_k_auc", "Min-K%\nAUC", _NUMBER),
    Column("relearnt_loss", "Loss after\nrelearning", _NUMBER),
    Column("distance", "Distance to\nretraining", _NUMBER),
    _RATIO,
    Column("attack_auc", "Attack's\nAUC", _NUMBER),
    Column("tpr", "Attack's hits at\n1% false alarms", _PERCENT),
)
COST = (
    Column("seconds", "Seconds", "{:.1f}".format),
    Column("rounds", "Rounds", "{:,}".format),
    Column("example_gradients", "Example\ngradients", "{:,}".format),
    Column("bytes_sent", "Bytes\nsent", filesize.decimal),
    Column("bytes_stored", "Bytes\nstored", filesize.decimal),
)
STRONG = (
    Column("auc", "U-LiRA\nAUC", _NUMBER),
    Column("tpr", "U-LiRA hits at\n1% false alarms", _PERCENT),
    Column("klom", "KLoM,\nmean", _NUMBER),
    Column("klom_p95", "KLoM, 95th\npercentile", _NUMBER),
    Column("forgetting_quality", "Forgetting\nquality", _NUMBER),
    Column("score", "NeurIPS 2023\nscore", _NUMBER),
)
MODELS = {"nothing": "Doing nothing", "model": "This model", "retrained": "Retraining"}


def details(*keys: str) -> list[Column]:
    """Picks columns from `DETAILS`.

    Args:
        *keys: The keys of the measures.
    """
    return [one for one in DETAILS if one.key in keys]


def main_columns(rows: Iterable[Mapping[str, Any]], *more: Column) -> list[Column]:
    """Lists the columns of a table of results, leaving out those that no row has.

    Args:
        rows: Each row's measures by key.
        *more: Columns to show after the main ones.
    """
    rows = list(rows)
    columns = _RATINGS if any("retained_rate_loss" in row for row in rows) else _GENERAL
    return [one for one in (*columns, _GAP, *more) if any(one.show(row) for row in rows)]


def worst_first(per_client: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Sorts an audit's leavers by verdict, into pairs of an id and its figures.

    Args:
        per_client: As in `Judgement`.
    """
    return sorted(per_client.items(), key=lambda item: VERDICTS.index(item[1]["verdict"]))


def text_cell(text: str) -> str:
    """Escapes a cell of a CSV file, so that a spreadsheet cannot take it for a formula.

    Args:
        text: Text that came from a user, such as an id.

    Examples:
        >>> [text_cell(text) for text in ("=1+1", "C17", "-1")]
        ["'=1+1", 'C17', '-1']
    """
    return f"'{text}" if re.match(r"[\t\r]|\s*(?![+-]\d*\.?\d*$)[=+@-]", text) else text
