"""Finds where a table starts among its first records, and names its columns."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePath

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables import spelling
from fedjax_unlearn.tables.spelling import Record

ADULT = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)
IRIS = ("sepal_length", "sepal_width", "petal_length", "petal_width", "species")
# Well-known files whose header is published apart from them.
_PUBLISHED = {"adult.data": ADULT, "adult.test": ADULT, "iris.data": IRIS, "bezdekIris.data": IRIS}


def key(name: str) -> str:
    """Normalises a column's name, so that neither letter case nor stray spaces matter.

    Args:
        name: As a file or a user writes it.

    Examples:
        >>> key("  Client  ID ")
        'client id'
    """
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def count_titles(sample: Sequence[Record]) -> int:
    """Counts the records that stand above the table, such as a title and a date.

    Args:
        sample: The file's first records that are not empty.
    """
    reaches = [_reach(fields) for _, fields in sample]
    counts = collections.Counter(reaches)
    width = max(counts, key=lambda reach: (counts[reach], reach))
    for at, ((line, fields), (next_line, next_fields)) in enumerate(itertools.pairwise(sample)):
        filled = sum(bool(field.strip()) for field in fields)
        # An empty last column makes the rows look narrower than their header.
        if next_line > line + 1 and reaches[at + 1] > len(fields):
            continue
        # In doubt this is the header: a wrong guess then ends in an error, and drops no row.
        if reaches[at] >= width and (filled > 1 or width <= 2):
            return at
        below = [fields for _, fields in sample[at + 2 :]]
        if not (2 * filled <= width or next_line > line + 1 or _heads(next_fields, below)):
            return at
    return len(sample) - 1


def is_header(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether the first record names the columns, and is not a row of data.

    Args:
        first: Its fields.
        below: The fields of some records after it.
    """
    if _heads(first, below):
        return True
    cells = [cell.strip() for cell in first]
    numbers = [cell for cell in cells if spelling.is_number(cell)]
    texts = {at: cell for at, cell in enumerate(cells) if cell and cell not in numbers}
    recur = [any(cell == one.strip() for one in _column(below, at)) for at, cell in texts.items()]
    if not numbers:
        return not all(recur)
    if any(recur):
        return False
    # Data frames number their columns, and wide tables have one for each year.
    whole = [int(cell) for cell in numbers if re.fullmatch(r"[0-9]{1,4}", cell)]
    counted = len(whole) == len(numbers) > 1 and whole == [*range(whole[0], whole[0] + len(whole))]
    return counted or (not below and bool(texts))


def name_columns(place: str, header: Sequence[str]) -> list[str]:
    """Tidies a header. A column without a name is called `column_N`, counting from 1.

    Args:
        place: The file and the line, for the error about a repeated name.
        header: The header's fields.
    """
    names = [" ".join(name.split()) or f"column_{at + 1}" for at, name in enumerate(header)]
    seen: dict[str, int] = {}
    for at, name in enumerate(names):
        first = seen.setdefault(key(name), at)
        if first != at:
            raise InputError(
                f"{place}: columns {first + 1} and {at + 1} are both called '{name}'. "
                "Rename one of them."
            )
    return names


def implied_header(source: str, width: int) -> Sequence[str]:
    """Returns the header of a file that has none: its published header, or blanks.

    Args:
        source: The file's name, by which well-known data sets are recognised.
        width: The number of columns.
    """
    names = _PUBLISHED.get(PurePath(source).name.removesuffix(".gz"), ())
    return names if len(names) == width else [""] * width


def _reach(fields: Sequence[str]) -> int:
    """The number of fields up to the last that is filled."""
    return max(at + 1 for at, field in enumerate(fields) if field.strip())


def _column(rows: Sequence[Sequence[str]], at: int) -> list[str]:
    return [fields[at] for fields in rows if at < len(fields)]


def _heads(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether a text cell of this record stands over a column of numbers."""
    for at, cell in enumerate(first):
        if not spelling.is_missing(cell) and not spelling.is_number(cell):
            cells = [one for one in _column(below, at) if not spelling.is_missing(one)]
            if 2 * sum(map(spelling.is_number, cells)) > len(cells):
                return True
    return False
