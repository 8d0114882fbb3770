"""How dates are written. A date is a number of days since 1970, with its time as a fraction."""

import re
from collections.abc import Sequence

import numpy as np

ORDERS = ("day first", "month first")

_MONTH = r"[A-Za-z]{3,9}\.?"
_DATE = re.compile(
    r"(?P<day>\d{4}([-/.])\d\d?\2\d\d?|\d{4}-\d\d|\d\d?([-/])\d\d?\3(?:\d\d){1,2}"
    r"|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ](?:\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}})"
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    r" ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)
_ENDS = ("%Y", "%y")
_PLAIN = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%d.%m.%Y", "%d.%m.%y"),
    *(f"%d{gap}{month}{gap}{end}" for gap in "- " for month in ("%b", "%B") for end in _ENDS),
    *(f"{month} %d{gap} %Y" for month in ("%b", "%b.", "%B") for gap in (",", "")),
)
_FORMATS = {
    order: (*_PLAIN, *(gap.join([*pair, end]) for gap in "/-" for end in _ENDS))
    for order, pair in zip(ORDERS, (("%d", "%m"), ("%m", "%d")), strict=True)
}


def to_days(texts: Sequence[str]) -> np.ndarray:
    """`[2, n]` days under each of the `ORDERS`, or NaN. A time is the clock's, whatever its zone.

    Examples:
        >>> to_days(["1970-01-03 12:00", "01/02/1970", "31.01.1970", "soon"]).tolist()
        [[2.5, 31.0, 30.0, nan], [2.5, 1.0, 30.0, nan]]
    """
    distinct: dict[str, int] = {}
    codes, times = np.full(len(texts), -1), np.zeros(len(texts))
    for at, match in enumerate(map(_DATE.fullmatch, texts)):
        if match:
            codes[at] = distinct.setdefault(match["day"], len(distinct))
            times[at] = _time_of_day(match) if match["hour"] else 0
    days = np.full((2, len(distinct) + 1), np.nan)
    if distinct:
        days[:, :-1] = [_parse(list(distinct), _FORMATS[order]) for order in ORDERS]
    return days[:, codes] + times


def _time_of_day(match: re.Match[str]) -> float:
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    return (3600 * hour + 60 * int(match["minute"]) + float(match["second"] or 0)) / 86_400


def _parse(texts: list[str], formats: Sequence[str]) -> np.ndarray:
    """Left to infer a format, pandas would read `13/02` and `01/02` in different orders."""
    import pandas as pd  # Slow to import, and most tables have no dates.

    days, cells = np.full(len(texts), np.nan), np.array(texts, object)
    for form in formats:
        if (left := np.isnan(days)).any():
            found = pd.to_datetime(cells[left], format=form, errors="coerce").to_numpy("M8[D]")
            days[left] = np.where(np.isnat(found), np.nan, found.astype(np.int64))
    return days
