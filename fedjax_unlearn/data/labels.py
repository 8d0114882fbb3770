"""A table's column of labels, as classes or as values. Which it holds is fitted to some rows."""

import re

import numpy as np

from fedjax_unlearn._internal import limits
from fedjax_unlearn.tables import TextTable, spelling

# Whole numbers with more values than this are quantities, unless `--task` says otherwise.
MAX_NUMBERED_CLASSES = 30
_PLAIN = re.compile(r"[+-]?[0-9][0-9.,]*")


def guess_task(table: TextTable, name: str) -> str:
    """Regression for fractions, or for many whole numbers that are not codes such as `0150`."""
    numbers = table.parse(name)[0]
    if np.isnan(numbers).any():
        return "classification"
    if (numbers % 1).any():
        return "regression"
    if len(np.unique(numbers)) <= MAX_NUMBERED_CLASSES:
        return "classification"
    has_codes = any(map(spelling.is_padded, table.categories(name)[0]))
    return "classification" if has_codes else "regression"


def values(table: TextTable, name: str, convention: str | None = None) -> np.ndarray:
    """`[rows]` float64."""
    return table.numbers(
        name, "Regression needs numbers; or use --task=classification.", convention
    )


def class_names(table: TextTable, name: str, convention: str | None = None) -> np.ndarray:
    """`[rows]` of text, in which `1.0` and `1` are both `1`, and `01` is another class."""
    vocabulary, codes = table.cells(name)
    used, positions = np.unique(codes, return_inverse=True)
    numbers = vocabulary.numbers(table.decimal_mark(name, convention))[used].tolist()
    names = [_class_name(*cell) for cell in zip(vocabulary.texts[used], numbers, strict=True)]
    longest = max(map(len, names), default=0)
    what = f"{table.source}: column '{name}', which has a label of {longest:,} characters,"
    limits.require_memory(16 * longest * len(table), what, "Shorten it.")
    return np.array(names, str)[positions]


def _class_name(text: str, number: float) -> str:
    if not abs(number) < 2**53 or spelling.is_padded(text) or not _PLAIN.fullmatch(text):
        return text
    return str(int(number) if number.is_integer() else number)
