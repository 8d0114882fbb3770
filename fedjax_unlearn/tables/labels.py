"""Refuses labels that may not be what they seem: placeholders, lists, and twins of other labels."""

import re
from collections.abc import Sequence

import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.tables import spelling

_LOW_MARKS = (-1, -9, -99, -100, -999, -9999)
_HIGH_MARKS = (99, 255, 999, 9999)
_PLACEHOLDER = re.compile(
    r"unlabell?ed|(no|not|missing)[ _]label(l?ed)?|missing|undefined|tb[ad]|\?+"
    r"|#(div/0|value|ref|num|null)!|#name\?",
    re.IGNORECASE,
)
_LIST = re.compile(r"\[.*\]|\{.*\}|\(\s*['\"].*\)")
_INTERVAL = re.compile(r"\[\s*[\d.]+\s*[-–]\s*[\d.]+\s*\]")
# With this many letters in both cases, as in EMNIST, the labels are the characters of an alphabet.
_ALPHABET = 10


def require_values(values: np.ndarray, where: str, remedy: str) -> None:
    """Refuses a number such as -1 or 999 that lies apart from the other labels.

    Args:
        values: The labels, as numbers.
        where: What holds them, as the subject of the error's sentence.
        remedy: A sentence on how to say that the number is a label.
    """
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) < 3:
        return
    low, high = distinct[0], distinct[-1]
    # From -1 to 1 is a scale of its own.
    is_low = low in _LOW_MARKS and distinct[1] >= 0 and high != -low
    is_high = high in _HIGH_MARKS and 4 * distinct[-2] < high
    if is_low or is_high:
        _refuse_placeholder(f"{low if is_low else high:g}", where, remedy)


def require_classes(classes: Sequence[object], where: str, remedy: str) -> None:
    """Refuses a placeholder for no label, a list of labels, and one class in two spellings.

    Args:
        classes: The distinct labels.
        where: What holds them, as the subject of the error's sentence.
        remedy: A sentence on how to say that each of them is a class.
    """
    names = [str(one) for one in classes]
    numbers = np.array([spelling.to_number(one, ".") for one in names])
    known = set(names)
    if not np.isnan(numbers).any():
        require_values(numbers, where, remedy)
        return
    for name in names:
        if _PLACEHOLDER.fullmatch(name) or (name == "-1" and np.sum(~np.isnan(numbers)) == 1):
            _refuse_placeholder(name, where, remedy)
        parts = re.split(r"\s*[|;,]\s*", name)
        is_joined = len(parts) > 1 and known.issuperset(parts)
        if is_joined or (_LIST.fullmatch(name) and not _INTERVAL.fullmatch(name)):
            raise InputError(
                f"{where} has lists of labels, such as {name[:60]!r}, and a model predicts one "
                f"label for each row. Keep one of each list. {remedy}"
            )
    letters = {one for one in names if len(one) == 1 and one != one.swapcase() in known}
    twins = spelling.alike(sorted(known - letters if len(letters) >= 2 * _ALPHABET else known))
    if twins:
        raise InputError(
            f"{where} has the labels {name_some(twins, 3)}, which differ only in letter case, "
            f"width or a full stop. If they are one class, spell them alike. {remedy}"
        )


def doubts(classes: Sequence[object]) -> list[str]:
    """Gives a warning on a class that is usual as a class, and also as the mark of no label.

    Args:
        classes: The distinct labels.
    """
    names = [str(one) for one in classes]
    found = ["-1"] if set(names) == {"-1", "0", "1"} else []
    found += [one for one in names if one.lower() == "unknown"]
    return [f"'{one}' is a class. If it marks unlabelled rows, delete those." for one in found]


def _refuse_placeholder(label: str, where: str, remedy: str) -> None:
    raise InputError(
        f"{where} has the label {label}, which often marks a row without a label. If it does, "
        f"delete those rows. {remedy}"
    )
