"""From delimited text to records: finds the delimiter, and keeps each record's line number."""

import collections
import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from typing import TypeAlias

from fedjax_unlearn.errors import InputError

# The line on which a record starts, and its fields.
Record: TypeAlias = tuple[int, list[str]]

# In order of preference: a comma may be a decimal mark, and a bar often joins a list in one cell.
DELIMITERS = {"\t": "tabs", "::": "'::'", ";": "semicolons", ",": "commas", "|": "bars"}
_SAMPLE_RECORDS = 200
_SAMPLE_BYTES = 2**22


def find_delimiter(content: bytes) -> str:
    """The delimiter that splits most of the first records into the same number of fields.

    `csv.Sniffer`, which pandas uses too, is misled by titles, decimal commas and apostrophes.

    Examples:
        >>> find_delimiter(b"width;height\\n1,5;2,25\\n3,5;4,75\\n")
        ';'
    """

    def agreement(delimiter: str) -> int:
        widths: collections.Counter[int] = collections.Counter()
        records = read_records("", content[:_SAMPLE_BYTES], delimiter, strict=False)
        filled = (fields for _, fields in records if "".join(fields).strip())
        with contextlib.suppress(InputError):
            for fields in itertools.islice(filled, _SAMPLE_RECORDS):
                widths[len(fields)] += 1
        single = widths.pop(1, 0)
        # A stray mark in a file of one column is no delimiter.
        return max(widths.values()) if widths and 4 * widths.total() > single else 0

    scores = {delimiter: agreement(delimiter) for delimiter in DELIMITERS}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def read_records(
    source: str, content: bytes, delimiter: str, strict: bool = True
) -> Iterator[Record]:
    """Splits UTF-8 text with any line ends. A `::` file has no quoting, as in MovieLens."""
    if delimiter == "::":
        content = content.replace(b"::", b"\x1f")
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
