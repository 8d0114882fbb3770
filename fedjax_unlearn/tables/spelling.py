"""How numbers and missing values are written."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

MISSING = frozenset(
    {"", "?", ".", "-", "--", "–", "—", "na", "n/a", "n.a.", "#n/a", "#na", "<na>"}
    | {"nan", "-nan", "null", "(null)", "none", "\\n"}
)
_NOT_PLAIN = re.compile(r"[^0-9.eE+-]")
_CODE = re.compile(r"[A-Za-z]{1,3}[-.]?[0-9]+([.-][0-9]+)?[A-Z]?|[0-9]{2,}[A-Z]{1,2}")
_SPACES = " \u00a0\u202f\u2009"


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
    """Whether this is one of the usual spellings of a missing value."""
    return text.strip().lower() in MISSING


def is_number(text: str) -> bool:
    """Whether this is a finite number under either decimal mark."""
    return any(not math.isnan(to_number(text.strip(), mark)) for mark in ".,")


def is_code(text: str) -> bool:
    """Whether this is digits with a letter or two, such as `V57`, `E909.1` or `85123A`."""
    return bool(_CODE.fullmatch(text))


def is_padded(text: str) -> bool:
    """Whether this starts with a zero that a number would not need, as `0150` does."""
    return text[:1] == "0" and text[1:2].isdigit()


def to_number(text: str, mark: str) -> float:
    """The finite number that a cell holds under this decimal mark, or NaN.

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


def to_numbers(texts: Sequence[str], mark: str) -> np.ndarray:
    """`to_number` for many cells, at the speed of `float` where all are plain."""
    if mark == "." and not _NOT_PLAIN.search("".join(texts)):
        with contextlib.suppress(ValueError):
            numbers = np.fromiter(map(float, texts), float, len(texts))
            return np.where(np.isfinite(numbers), numbers, np.nan)
    return np.fromiter((to_number(text, mark) for text in texts), float, len(texts))


def folded(text: str) -> str:
    """What its spellings share that differ in letter case, width or a full stop."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")
