"""How numbers, dates and missing values are written, and a column stored as its distinct cells.

A date is a number of days since 1970, with its time of day as a fraction. A column keeps each
distinct cell once, so that each is parsed only once.
"""

import collections
import contextlib
import decimal
import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

# The line on which a record of a file starts, and its fields.
Record: TypeAlias = tuple[int, list[str]]

MISSING = frozenset(
    {"", "?", ".", "-", "--", "–", "—", "na", "n/a", "n.a.", "#n/a", "#na", "<na>"}
    | {"nan", "-nan", "null", "(null)", "none", "\\n"}
)
_NOT_PLAIN = re.compile(r"[^0-9.eE+-]")
_CODE = re.compile(r"[A-Za-z]{1,3}[-.]?[0-9]+([.-][0-9]+)?[A-Z]?|[0-9]{2,}[A-Z]{1,2}")
_SPACES = " \u00a0\u202f\u2009"
# NUL, soft hyphens, spaces without width, marks of direction and byte order marks.
_INVISIBLE = dict.fromkeys(map(ord, "\0\u00ad\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"))
# Three zeros are left out, because `1.000` may be a thousand.
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)[.,](00?|0{4,})")
SCIENTIFIC = re.compile(r"-?[0-9]([.,][0-9]+)?[eE]\+[0-9]{2}")
_WHOLE_SECOND = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:\.0+)?")
_BOOLEANS = {"true": "True", "false": "False"}
# Spreadsheets count days from the end of 1899. These numbers are the years 1927 to 2119.
_SERIAL_DAYS = (10_000, 80_000)
_SERIAL_1970 = 25_569
DATE_ORDERS = ("day first", "month first")
_MONTH = r"[A-Za-z]{3,9}\.?"
_DATE = re.compile(
    r"(?P<day>\d{4}([-/.])\d\d?\2\d\d?|\d{4}-\d\d|\d\d?([-/])\d\d?\3(?:\d\d){1,2}"
    r"|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ](?:\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}})"
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    r" ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)
_YEARS = ("%Y", "%y")
_UNAMBIGUOUS_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%d.%m.%Y", "%d.%m.%y"),
    *(f"%d{gap}{month}{gap}{end}" for gap in "- " for month in ("%b", "%B") for end in _YEARS),
    *(f"{month} %d{gap} %Y" for month in ("%b", "%b.", "%B") for gap in (",", "")),
)
_DATE_FORMATS = {
    order: (*_UNAMBIGUOUS_DATES, *(gap.join([*pair, end]) for gap in "/-" for end in _YEARS))
    for order, pair in zip(DATE_ORDERS, (("%d", "%m"), ("%m", "%d")), strict=True)
}


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    groups = f"[{grouping}{_SPACES}'’]"
    return re.compile(
        rf"(?P<sign>[+-]?)(?:[$€£¥][{_SPACES}]?(?P<late_sign>-?))?(?={re.escape(mark)}?[0-9])"
        rf"(?P<whole>[0-9]*|[1-9][0-9]{{0,2}}(?:{groups}[0-9]{{3}})+)"
        rf"(?:{re.escape(mark)}(?P<fraction>[0-9]*))?(?:[eE](?P<power>[+-]?[0-9]{{1,3}}))?"
        rf"(?:[{_SPACES}]?(?P<unit>[%$€£¥]))?"
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_missing(text: str) -> bool:
    """Whether a cell is one of the usual spellings of a missing value.

    Args:
        text: A cell, as it is written.
    """
    return text.strip().lower() in MISSING


def is_number(text: str) -> bool:
    """Whether a cell is a finite number under either decimal mark.

    Args:
        text: A cell, as it is written.
    """
    return any(not math.isnan(to_number(text.strip(), mark)) for mark in ".,")


def is_code(text: str) -> bool:
    """Whether a cell is digits with a letter or two, such as `V57`, `E909.1` or `85123A`.

    Args:
        text: A cell, as it is written.
    """
    return bool(_CODE.fullmatch(text))


def is_padded(text: str) -> bool:
    """Whether a cell starts with a zero that a number would not need, as `0150` does.

    Args:
        text: A cell, as it is written.
    """
    return text[:1] == "0" and text[1:2].isdigit()


def to_number(text: str, mark: str) -> float:
    """Returns the finite number that a cell holds, or NaN.

    Args:
        text: A cell, as it is written.
        mark: The decimal mark, "." or ",".

    Examples:
        >>> to_number("1.234,5 €", ","), to_number("12.5%", "."), to_number("1,5", ".")
        (1234.5, 0.125, nan)
    """
    if text.startswith("(") and text.endswith(")"):  # As accountants write a loss.
        text = f"-{text[1:-1]}"
    match = _PATTERNS[mark].fullmatch(text.replace("−", "-"))
    if match is None:
        return math.nan
    sign = "-" if "-" in (match["sign"], match["late_sign"]) else ""
    whole = "".join(filter(str.isdigit, match["whole"]))
    power = int(match["power"] or 0) - 2 * (match["unit"] == "%")
    number = float(f"{sign}0{whole}.{match['fraction'] or ''}e{power}")
    return number if math.isfinite(number) else math.nan


def _to_numbers(texts: Sequence[str], mark: str) -> np.ndarray:
    """`to_number` for many cells, at the speed of `float` where all are plain."""
    if mark == "." and not _NOT_PLAIN.search("".join(texts)):
        with contextlib.suppress(ValueError):
            numbers = np.fromiter(map(float, texts), float, len(texts))
            return np.where(np.isfinite(numbers), numbers, np.nan)
    return np.fromiter((to_number(text, mark) for text in texts), float, len(texts))


def folded(text: str) -> str:
    """Normalises a cell, so that spellings which differ in case, width or a full stop are equal.

    Args:
        text: A cell, as it is written.
    """
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def alike(values: Sequence[str]) -> list[str]:
    """Finds the spellings of one value that is written in several ways, if there is one.

    Args:
        values: Distinct cells, which are compared once they are `folded`.
    """
    spellings: dict[str, list[str]] = {}
    for one in values:
        spellings.setdefault(folded(one), []).append(one)
    return next((own for own in spellings.values() if len(own) > 1), [])


def tidied(text: str) -> str:
    r"""Drops invisible characters from a cell, and makes each run of spaces one ordinary space.

    Args:
        text: A cell, as it is written.

    Examples:
        >>> tidied("New\u00a0 York\u200b")
        'New York'
    """
    return " ".join(text.translate(_INVISIBLE).split())


def plain_id(text: str) -> str:
    """Restores an id that has been through a column of floats.

    Args:
        text: A cell. If an exponent stands in place of some of its digits, it is left as it is.

    Examples:
        >>> [plain_id(one) for one in ("7.0", "1.20e+01", "007", "7.10", "1.2E+11")]
        ['7', '12', '007', '7.10', '1.2E+11']
    """
    match = _WHOLE_FLOAT.fullmatch(text)
    if match:
        return match[1]
    if SCIENTIFIC.fullmatch(text):
        number = decimal.Decimal(text.replace(",", "."))
        if int(number.as_tuple().exponent) <= 0 and number == int(number):
            return str(int(number))
    return text


def plain_category(text: str) -> str:
    """Gives one spelling to a value that CSV, JSON, Parquet and spreadsheets write differently.

    Args:
        text: A cell.

    Examples:
        >>> [plain_category(one) for one in ("TRUE", "2.0", "2024-12-31T00:00:00.000", "Web")]
        ['True', '2', '2024-12-31', 'Web']
    """
    match = _WHOLE_SECOND.fullmatch(text)
    if match:
        return f"{match[1]} {match[2]}".removesuffix(" 00:00:00")
    return _BOOLEANS.get(text.lower()) or plain_id(text)


def to_days(texts: Sequence[str]) -> np.ndarray:
    """Parses dates under each of the `DATE_ORDERS`, into `[2, n]` days or NaN.

    Args:
        texts: `n` cells. A time is taken as the clock shows it, whatever its zone.

    Examples:
        >>> to_days(["1970-01-03 12:00", "01/02/1970", "31.01.1970", "soon"]).tolist()
        [[2.5, 31.0, 30.0, nan], [2.5, 1.0, 30.0, nan]]
    """
    distinct: dict[str, int] = {}
    codes = np.full(len(texts), -1)
    times = np.zeros(len(texts))
    for at, match in enumerate(map(_DATE.fullmatch, texts)):
        if match:
            codes[at] = distinct.setdefault(match["day"], len(distinct))
            times[at] = _time_of_day(match) if match["hour"] else 0
    days = np.full((2, len(distinct) + 1), np.nan)
    if distinct:
        days[:, :-1] = [_parse_dates(list(distinct), _DATE_FORMATS[order]) for order in DATE_ORDERS]
    return days[:, codes] + times


def _time_of_day(match: re.Match[str]) -> float:
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    return (3600 * hour + 60 * int(match["minute"]) + float(match["second"] or 0)) / 86_400


def _parse_dates(texts: list[str], formats: Sequence[str]) -> np.ndarray:
    """Left to infer a format, pandas would read `13/02` and `01/02` in different orders."""
    import pandas as pd  # Slow to import, and most tables have no dates.

    days = np.full(len(texts), np.nan)
    cells = np.array(texts, object)
    for form in formats:
        left = np.isnan(days)
        if left.any():
            found = pd.to_datetime(cells[left], format=form, errors="coerce").to_numpy("M8[D]")
            days[left] = np.where(np.isnat(found), np.nan, found.astype(np.int64))
    return days


class Vocabulary:
    """The distinct cells of a column of a file, and what each would be as a number."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = np.array(texts, dtype=object)
        self._numbers: dict[str, np.ndarray] = {}

    @functools.cached_property
    def tidy(self) -> "Vocabulary":
        """The same cells, each `tidied`. Some of them may then be equal."""
        joined = "|".join(self.texts)
        if joined.isprintable() and "  " not in joined:
            return self
        return Vocabulary([tidied(text) for text in self.texts])

    @functools.cached_property
    def missing(self) -> np.ndarray:
        """Which cells spell a missing value."""
        return np.array([text.lower() in MISSING for text in self.texts], bool)

    @functools.cached_property
    def has_commas(self) -> bool:
        """Whether any cell has a comma in it."""
        return "," in "".join(self.texts)

    @functools.cached_property
    def commas(self) -> np.ndarray:
        """Which cells have a comma in them."""
        return np.array(["," in text for text in self.texts] if self.has_commas else False, bool)

    @functools.cached_property
    def days(self) -> np.ndarray:
        """`[2, cells]`, each as a date with the day first and with the month first, or NaN."""
        days = np.full((2, len(self.texts)), np.nan)
        is_text = np.isnan(self.numbers("."))
        days[:, is_text] = to_days(self.texts[is_text])
        return days

    @property
    def serial_days(self) -> np.ndarray:
        """`[cells]`, each as a date that a spreadsheet has left as its day's number, or NaN."""
        numbers = self.numbers(".")
        if self.has_commas:
            numbers = np.where(np.isnan(numbers), self.numbers(","), numbers)
        is_day = (_SERIAL_DAYS[0] <= numbers) & (numbers < _SERIAL_DAYS[1])
        return np.where(is_day, numbers - _SERIAL_1970, np.nan)

    @property
    def ambiguous(self) -> np.ndarray:
        """Which cells are one number with a decimal point, and another with a comma."""
        return np.abs(self.numbers(".") - self.numbers(",")) > 0

    def numbers(self, mark: str) -> np.ndarray:
        """Returns each distinct cell's value, or NaN.

        Args:
            mark: The decimal mark, "." or ",".
        """
        if mark not in self._numbers:
            numbers = np.full(len(self.texts), np.nan)
            numbers[~self.missing] = _to_numbers(self.texts[~self.missing].tolist(), mark)
            self._numbers[mark] = numbers + 0.0  # Minus zero is zero.
        return self._numbers[mark]

    def comma_votes(self, counts: np.ndarray | int = 1) -> int:
        """Counts the cells that need a decimal comma to be numbers, minus those that need a point.

        Args:
            counts: How many times each distinct cell counts.
        """
        comma, point = (~np.isnan(self.numbers(mark)) for mark in ",.")
        return int(np.sum(counts * (comma.astype(int) - point)))


class Collector:
    """Gathers a column, a block of rows at a time."""

    def __init__(self) -> None:
        self._index: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        self._blocks = [np.empty(0, np.int32)]

    def extend(self, cells: Sequence[str]) -> None:
        """Appends rows to the column.

        Args:
            cells: One for each row, as it stands in the file.
        """
        self._blocks.append(np.fromiter(map(self._index.__getitem__, cells), np.int32, len(cells)))

    def finish(self) -> tuple[Vocabulary, np.ndarray]:
        """The distinct cells without their stray spaces, and each row's position among them."""
        tidy: dict[str, int] = {}
        texts = (unicodedata.normalize("NFC", text.strip()) for text in self._index)
        merged = np.fromiter((tidy.setdefault(text, len(tidy)) for text in texts), np.int32)
        return Vocabulary(list(tidy)), merged[np.concatenate(self._blocks)]
