"""From delimited text to records: finds the delimiter, and keeps each record's line number."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import TypeAlias

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables import spelling

# The line on which a record starts, and its fields.
Record: TypeAlias = tuple[int, list[str]]

# In order of preference: a comma may be a decimal mark, and a bar often joins a list in one cell.
DELIMITERS = {"\t": "tabs", "::": "'::'", ";": "semicolons", ",": "commas", "|": "bars"}
SPACES = " "
NAMES = DELIMITERS | {SPACES: "spaces"}
_SAMPLE_RECORDS = 200
_SAMPLE_BYTES = 2**22


def find_delimiter(content: bytes, spaces: bool = True) -> str:
    """The delimiter that splits most of the first records into the same number of fields.

    `csv.Sniffer`, which pandas uses too, is misled by titles, decimal commas and apostrophes.
    Any text has `spaces`, so those win only where they bring to light numbers that others do not.

    Examples:
        >>> find_delimiter(b"width;height\\n1,5;2,25\\n3,5;4,75\\n")
        ';'
    """

    def sample(delimiter: str) -> list[list[str]]:
        records = read_records("", content[:_SAMPLE_BYTES], delimiter, strict=False)
        filled = (fields for _, fields in records if "".join(fields).strip())
        found: list[list[str]] = []
        with contextlib.suppress(InputError):
            found.extend(itertools.islice(filled, _SAMPLE_RECORDS))
        return found

    samples = {delimiter: sample(delimiter) for delimiter in DELIMITERS}
    scores = {delimiter: _agreement(rows) for delimiter, rows in samples.items()}
    best = max(scores, key=scores.__getitem__) if any(scores.values()) else ","
    rows = samples[best]
    if not spaces or (scores[best] == len(rows) and _num_numbers(rows)):
        return best
    spaced = sample(SPACES)
    agree = _agreement(spaced) >= max(scores[best], 0.75 * len(spaced), 2)
    # A column of `1 234` or `May 5` has a header of one word.
    is_table = agree and (len(spaced[0]) > 1 or len(spaced[-1]) > 2)
    return SPACES if is_table and _num_numbers(spaced) > _num_numbers(rows) else best


def _agreement(rows: list[list[str]]) -> int:
    """How many rows have the commonest number of fields."""
    widths = collections.Counter(map(len, rows))
    single = widths.pop(1, 0)
    # A stray mark in a file of one column is no delimiter.
    return max(widths.values()) if widths and 4 * widths.total() > single else 0


def _num_numbers(rows: list[list[str]]) -> int:
    return sum(spelling.is_number(cell) for fields in rows[-20:] for cell in fields[:100])


def read_records(
    source: str, content: bytes, delimiter: str, strict: bool = True
) -> Iterator[Record]:
    """Splits UTF-8 text with any line ends. A `::` file has no quoting, as in MovieLens."""
    if delimiter == "::":
        content = content.replace(b"::", b"\x1f")
    elif delimiter == SPACES:
        content = re.sub(rb"(?<! ) +(?=[\r\n]|\Z)", b"", content.replace(b"\t", b" "))
    reader = csv.reader(
        # A sample may end in the middle of a character.
        io.TextIOWrapper(io.BytesIO(content), "utf-8", errors="ignore"),
        delimiter="\x1f" if delimiter == "::" else delimiter,
        quoting=csv.QUOTE_NONE if delimiter == "::" else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for fields in reader:
            yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: a quoted field is not closed properly, or is too long "
            f'({error}). Close the quote, and write a quote inside a field as "".'
        ) from error
