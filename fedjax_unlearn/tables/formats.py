"""Splits delimited text, xlsx and Parquet into records, each with its line."""

import collections
import contextlib
import csv
import datetime
import importlib
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedjax_unlearn._internal import imports, limits
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables import files, objects, spelling
from fedjax_unlearn.tables.spelling import Record
from fedjax_unlearn.tables.table import SECOND_READING

# In order of preference: a comma may be a decimal mark, and a bar often joins a list in one cell.
DELIMITERS = {"\t": "tabs", "::": "'::'", ";": "semicolons", ",": "commas", "|": "bars"}
SPACES = " "
NAMES = DELIMITERS | {SPACES: "spaces"}
_SAMPLE_RECORDS = 200
_SAMPLE_BYTES = 2**22
MAX_PARQUET_CELLS = 2**30
# A sheet of more cells than this must have something in one of a hundred.
MAX_SPARSE_CELLS = 2**20
_BATCH_ROWS = 2**12


def find_delimiter(content: bytes, spaces: bool = True) -> str:
    r"""Finds the delimiter that splits most of the first records into equally many fields.

    `csv.Sniffer`, which pandas uses too, is misled by titles, decimal commas and apostrophes.

    Args:
        content: The file's text, in UTF-8.
        spaces: Whether runs of spaces may be the delimiter. Any text has spaces, so they win only
            if they reveal numbers that no other delimiter does.

    Examples:
        >>> find_delimiter(b"width;height\n1,5;2,25\n3,5;4,75\n")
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
    """Splits delimited text into records. It may have any line ends.

    Args:
        source: The file's name, for messages.
        content: The file's text, in UTF-8.
        delimiter: One character, or `::`, which allows no quoting, as in MovieLens.
        strict: Whether a quote that is not closed properly is an error.
    """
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


def read_workbook(source: str, content: bytes) -> tuple[str, Iterator[Record]]:
    """Returns the name and the rows of the first visible sheet that holds a table.

    Args:
        source: The file's name, for messages.
        content: The bytes of an xlsx file. A formula gives its stored value.
    """
    openpyxl = imports.optional("openpyxl", "xlsx", f"Reading {source}", "Or save it as CSV.")
    title, chosen = "", dict[int, dict[int, str]]()
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            for sheet in (one for one in book.worksheets if one.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs declare a wrong size.
                rows = _filled_cells(sheet)
                # A cover sheet has a few lines of text, and seldom two that fill several cells.
                is_table = sum(len(row) > 1 for row in rows.values()) > 1
                if is_table or (rows and not chosen):
                    title, chosen = sheet.title, rows
                if is_table:
                    break
    except Exception as error:  # openpyxl lets the errors of its XML and zip parsers through.
        raise InputError(f"{source} is not a sound xlsx file ({error}).") from error
    width, farthest = max(((max(row) + 1, at) for at, row in chosen.items()), default=(0, 0))
    if len(chosen) * width > max(MAX_SPARSE_CELLS, 100 * sum(map(len, chosen.values()))):
        raise InputError(
            f"{source}: cell {openpyxl.utils.get_column_letter(width)}{farthest} lies far outside "
            f"the table, and makes a sheet that is nearly empty and over the limit of "
            f"{MAX_SPARSE_CELLS:,} cells. Delete it."
        )
    return title, (
        (line, [chosen[line].get(at, "") for at in range(width)] if line in chosen else [])
        for line in range(1, max(chosen, default=0) + 1)
    )


def read_parquet(source: str, content: bytes, reading: int) -> tuple[list[str], Iterator[Record]]:
    """Returns the names of a Parquet file's columns, and its rows, counted from 1.

    Args:
        source: The file's name, for messages.
        content: The file's bytes.
        reading: The version of the rules to read by.
    """
    parquet = imports.optional(
        "pyarrow.parquet", "parquet", f"Reading {source}", "Or save it as CSV."
    )
    arrow = importlib.import_module("pyarrow")

    @contextlib.contextmanager
    def parsing() -> Iterator[None]:
        try:
            yield
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(f"{source} is not a sound Parquet file ({error}).") from error

    def cells(column: Any) -> list[str]:
        """A column as text. A string that is stored once for many rows is not copied."""
        is_boolean = arrow.types.is_boolean(column.type) and reading > SECOND_READING
        is_other = arrow.types.is_nested(column.type) or hasattr(column.type, "storage_type")
        if is_boolean or is_other:
            return [objects.as_cell(value, reading) for value in column.to_pylist()]
        if "binary" in str(column.type) and not arrow.types.is_dictionary(column.type):
            return [(one or b"").decode(errors="backslashreplace") for one in column.to_pylist()]
        if not arrow.types.is_dictionary(column.type):
            return column.cast(arrow.string()).fill_null("").to_pylist()
        used, codes = np.unique(column.indices.fill_null(-1).to_numpy(), return_inverse=True)
        texts = [""] * int(used[0] < 0) + cells(column.dictionary.take(used[used >= 0]))
        return np.array(texts, object)[codes].tolist()

    def rows() -> Iterator[list[str]]:
        size = 0
        with parsing():
            for batch in file.iter_batches(_BATCH_ROWS, columns=names):
                size += sum(
                    x.nbytes for x in batch.columns if not arrow.types.is_dictionary(x.type)
                )
                limits.require_modest_expansion(source, len(content), size)
                yield from map(list, zip(*map(cells, batch.columns), strict=True))

    with parsing():
        about = parquet.read_metadata(arrow.BufferReader(content))
        groups = [about.row_group(at) for at in range(about.num_row_groups)]
        num_cells = about.num_rows * about.num_columns
        if num_cells > MAX_PARQUET_CELLS:
            raise InputError(
                f"{source} holds more than the limit of {MAX_PARQUET_CELLS:,} cells. Keep fewer "
                "rows or columns."
            )
        size = sum(group.total_byte_size for group in groups)
        files.require_small(source, len(content), max(size, 2 * num_cells))
        limits.require_modest_expansion(source, len(content), 8 * num_cells)
        shared = [
            at
            for at in range(about.num_columns)
            if all(group.column(at).has_dictionary_page for group in groups)
        ]
        file = parquet.ParquetFile(arrow.BufferReader(content), read_dictionary=shared)
        # pandas stores a shuffled index under such a name.
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    return names, enumerate(rows(), 1)


def _filled_cells(sheet: Any) -> dict[int, dict[int, str]]:
    """The cells that hold something, by row from 1 and column from 0."""
    rows = (
        {at: _spell(cell) for at, cell in enumerate(row) if cell is not None and cell != ""}
        for row in sheet.values
    )
    return {line: row for line, row in enumerate(rows, 1) if row}


def _spell(cell: Any) -> str:
    """A cell as a CSV export would hold it."""
    if isinstance(cell, float):
        return np.format_float_positional(cell, trim="-")
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)
