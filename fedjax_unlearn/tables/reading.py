"""From a file of any supported format to a `TextTable`, without titles, units and totals."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables import files, formats, headers, objects, spelling
from fedjax_unlearn.tables.spelling import Collector, Record
from fedjax_unlearn.tables.table import FIRST_READING, READING, SECOND_READING, TextTable

MAX_COLUMNS = 20_000
_SAMPLE_RECORDS = 100
# Short-lived blocks stay in cache, and out of the garbage collector's older generations.
_BLOCK_RECORDS = 256
SUMS = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|sum|summe|gesamt|average|mean)\s*:?", re.IGNORECASE
)
_MOST_SUMS = 3
_ROWS_COMPARED = 200
_UNIT = re.compile(
    r"[(\[].*[)\]]|in \S+|[%$€£¥]|°[CF]?|[kmcµ]?[gmlsW]|[^\d\s/]+/[^\d\s]\S*"
    r"|years?|days?|hours?|min|EUR|USD|GBP|CHF"
)


class NoRowsError(InputError):
    """A file is empty, or has only a header."""


def read_table(
    path: str | os.PathLike[str],
    *,
    member: str | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    reading: int = READING,
    every_row: bool = False,
) -> TextTable:
    """Reads delimited text, JSON, xlsx or Parquet, plain or packed. Content decides which.

    Empty rows, titles above the header, units under it and totals at the foot are passed over, and
    `TextTable.notes` says so. Any other line that does not fit the header is an error. Without a
    header, the columns are called `column_1`, `column_2` and so on.

    Args:
        path: The file or, with `member`, a folder or a zip.
        member: The name of the file to read in that folder or, at any depth, in that zip.
        names: The columns of a file that is known to have neither a header nor a title.
        delimiter: The delimiter, if it is known: one character, or `::`.
        reading: The version of the rules to read by. Stored runs and forests keep their own.
        every_row: Whether rows of empty cells and rows of totals are kept, so that predictions
            line up with the file's rows.

    Returns:
        `[rows, columns]` cells of text, with each row's line.

    Raises:
        InputError: With the file, the line and the cause.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = Path(folder, "shop.csv").write_text("May\\n\\ncity;spend\\nBern;1,5\\nOslo;2")
        ...     table = read_table(folder, member="shop.csv")
        >>> table.names, table.numbers("spend").tolist(), table.lines.tolist()
        (('city', 'spend'), [1.5, 2.0], [4, 5])
    """
    source, content = files.read_bytes(Path(path).expanduser(), member)
    records: Iterable[Record]
    if content.startswith(b"PAR1") and (content.endswith(b"PAR1") or b"\0" in content):
        names, records = formats.read_parquet(source, content, reading)
        form, delimiter, line_word = "Parquet", "", "row"
    elif files.is_workbook(source, content):
        sheet, records = formats.read_workbook(source, content)
        form, delimiter, line_word = f"sheet '{sheet}'", "", "row"
    else:
        encoding, content = files.to_utf8(source, content)
        line_word = "line"
        if reading > FIRST_READING and objects.holds_objects(source, content):
            names, records, line_word = objects.read_objects(source, content, reading)
            form, delimiter = "JSON Lines" if line_word == "line" else "JSON", ""
        else:
            delimiter = delimiter or formats.find_delimiter(content, reading > FIRST_READING)
            records = formats.read_records(source, content, delimiter)
            form = f"{encoding}, {formats.NAMES.get(delimiter, delimiter)}"

    notes = [form]
    where = f"{source}, {line_word}"
    empty: list[tuple[int, int]] = []
    rows = _filled(records, empty)
    sample = list(itertools.islice(rows, _SAMPLE_RECORDS))
    if not sample:
        raise NoRowsError(f"{source} is empty.")
    width = max(len(fields) for _, fields in sample)
    if width > MAX_COLUMNS:
        raise InputError(f"{source} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    first_line, header_line = sample[0][0], 0
    if names is None:
        first_line, names, sample = _split_header(source, sample, notes, line_word)
        header_line = 0 if sample and sample[0][0] == first_line else first_line
    tidy = headers.name_columns(f"{where} {first_line}", names)
    lines, collectors = _collect(itertools.chain(sample, rows), len(names), where)
    if not len(lines):
        raise NoRowsError(f"{source} has a header and no rows.")
    gaps = [line for line, _ in empty if lines[0] < line < lines[-1]]
    if every_row:
        # In a sheet or a single column, a row of empty cells has no delimiter to show for it.
        is_bare = form.startswith("sheet") or (delimiter and len(names) == 1)
        blanks = [
            line
            for line, count in empty
            if line > header_line and (count >= len(names) or (is_bare and line < lines[-1]))
        ]
        lines = np.concatenate([lines, np.array(blanks, np.int64)])
        for collector in collectors:
            collector.extend([""] * len(blanks))
    elif gaps:
        notes.append(f"{len(gaps):,} empty {'row' if len(gaps) == 1 else 'rows'} passed over")

    columns = {}
    for name, written, collector in zip(tidy, names, collectors, strict=True):
        vocabulary, codes = collector.finish()
        # Spreadsheets leave delimiters around the table.
        if written.strip() or any(vocabulary.texts):
            columns[name] = vocabulary, codes
    table = TextTable(source, lines, tuple(notes), columns, delimiter, line_word, reading=reading)
    return only_data(table.take(np.argsort(lines)) if every_row else table, every_row)


def _filled(records: Iterable[Record], empty: list[tuple[int, int]]) -> Iterator[Record]:
    """Yields the records that hold something, and notes the others' lines and widths."""
    for record in records:
        fields = record[1]
        if fields and (fields[0].strip() or any(map(str.strip, fields))):
            yield record
        else:
            empty.append((record[0], len(fields)))


def _split_header(
    source: str, sample: list[Record], notes: list[str], line_word: str
) -> tuple[int, Sequence[str], list[Record]]:
    """The table's first line, its header, and the sample's rows. Adds what it finds to `notes`."""
    num_titles = headers.count_titles(sample)
    (line, first), *below = sample[num_titles:]
    if num_titles:
        notes.append(f"a title above {line_word} {line} passed over")
    if headers.is_header(first, [fields for _, fields in below]):
        return line, first, below
    notes.append("no header")
    return line, headers.implied_header(source, len(first)), sample[num_titles:]


def _collect(rows: Iterator[Record], width: int, where: str) -> tuple[np.ndarray, list[Collector]]:
    """Turns rows into columns, and returns them with the rows' lines."""
    collectors = [Collector() for _ in range(width)]
    lines = [np.empty(0, np.int64)]
    for block in iter(lambda: list(itertools.islice(rows, _BLOCK_RECORDS)), []):
        starts, cells = zip(*block, strict=True)
        if set(map(len, cells)) != {width}:
            cells = tuple(_fit(fields, width, f"{where} {line}") for line, fields in block)
        lines.append(np.array(starts))
        for collector, column in zip(collectors, zip(*cells, strict=True), strict=True):
            collector.extend(column)
    return np.concatenate(lines), collectors


def _fit(fields: list[str], width: int, place: str) -> list[str]:
    """Drops delimiters that trail a row. Nothing shows which fields a short row lacks."""
    if len(fields) < width or "".join(fields[width:]).strip():
        raise InputError(
            f"{place}: expected {width} fields and found {len(fields)}, starting with "
            f"{fields[0][:40]!r}. Give each row one field for each column, quote any field that "
            "holds the delimiter, and delete lines that are not rows."
        )
    return fields[:width]


def only_data(table: TextTable, keep_totals: bool = False) -> TextTable:
    """Drops repeated headers, a row of units and final rows of totals, with a note on each.

    Args:
        table: All the rows of a file, in order.
        keep_totals: Whether final rows stay, even if they look like totals.
    """
    if table.reading == FIRST_READING:
        return table
    if table.reading > SECOND_READING:
        table = _without_repeated_headers(table)
    start, stop, notes = 0, len(table), []
    least = stop if keep_totals else max(1, stop - _MOST_SUMS)
    while stop > least and _is_sums(table, stop - 1):
        stop -= 1
        notes.append(f"a row of totals on {table.line(stop)} passed over")
    if stop > 2 and _is_units(table.take(slice(min(stop, _ROWS_COMPARED)))):
        start = 1
        notes.append(f"a row of units on {table.line(0)} passed over")
    return table.take(slice(start, stop)).noting(*reversed(notes)) if notes else table


def _without_repeated_headers(table: TextTable) -> TextTable:
    """Files that were joined end to end leave their headers among the rows."""
    rows = np.arange(len(table))
    for name in table.names:
        vocabulary, codes = table.cells(name)
        rows = rows[(vocabulary.texts == name)[codes[rows]]]
        if not len(rows):
            return table
    if len(table.names) == 1 or len(rows) == len(table):
        return table
    note = f"a repeated header on {table.line(rows[0])} passed over"
    return table.take(np.delete(np.arange(len(table)), rows)).noting(note)


def _is_sums(table: TextTable, row: int) -> bool:
    """Whether a row has a word such as "total", which no row above has, and otherwise numbers."""
    own = table.take([row])
    cells = [(name, own.text(name)[0]) for name in table.names]
    (name, first), *rest = [one for one in cells if not spelling.is_missing(one[1])] or cells
    if not SUMS.fullmatch(first) or not rest or first in table.text(name)[:row]:
        return False
    return all(spelling.is_number(cell) or SUMS.fullmatch(cell) for _, cell in rest)


def _is_units(table: TextTable) -> bool:
    """Whether the first row has no number, and words over the columns of numbers."""
    if {table.text(name)[0] for name in table.names} == {"", "-"}:  # No column has a unit.
        return True
    over_numbers, over_text = list[str](), list[str]()
    for name in table.names:
        first, *below = table.text(name).tolist()
        if spelling.is_missing(first):
            continue
        if spelling.is_number(first) or first in below:
            return False
        filled = [cell for cell in below if not spelling.is_missing(cell)]
        is_numbers = filled and np.mean([*map(spelling.is_number, filled)]) > 0.9
        (over_numbers if is_numbers else over_text).append(first)
    if not over_numbers or any(word[0].isdigit() for word in over_numbers):
        return False
    return any(map(_UNIT.fullmatch, over_numbers)) or (len(over_numbers) > 1 and not over_text)
