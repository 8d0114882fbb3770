"""Gives back what a `TextTable` leaves out of a column: the spaces around cells, and their lists.

The table says which records of a file are rows. The column is then taken from those records again.
"""

import csv
import importlib
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn.tables import TextTable, files, formats, headers, objects
from fedjax_unlearn.tables.spelling import Record


def column(table: TextTable, origin: Any, name: str) -> list[Any]:
    """Gives each row's text as it is written, or its lists and dictionaries.

    Args:
        table: The table as it was read.
        origin: The path or the DataFrame that the table was read from.
        name: The column.
    """
    cells = table.text(name).tolist()
    if not table.entries and not isinstance(origin, Path):
        values = origin.iloc[table.lines, table.names.index(table.find(name))]
        pairs = zip(map(_plain, values), cells, strict=True)
        return [value if isinstance(value, str | list | dict) else cell for value, cell in pairs]
    paths = [entry.path for entry in table.entries] or [origin]
    written = [_read(path, name, table.reading) for path in paths]
    origins = [0] * len(table) if table.origins is None else table.origins
    places = zip(origins, table.lines.tolist(), cells, strict=True)
    return [written[file].get(line, cell) for file, line, cell in places]


def _plain(value: Any) -> Any:
    """pandas holds the lists of a Parquet file as arrays."""
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items()}
    return [*map(_plain, value)] if isinstance(value, list | tuple | np.ndarray) else value


def _read(path: Path, name: str, reading: int) -> dict[int, Any]:
    """One file's cells by line. A cell that is left out is right in the table already."""
    source, content = files.read_bytes(path.expanduser())
    records: Iterable[Record]
    if content.startswith(b"PAR1") and b"\0" in content:
        names, records = formats.read_parquet(source, content, reading)
        schema = importlib.import_module("pyarrow.parquet").read_schema(io.BytesIO(content))
        nested = [field.name for field in schema if field.type.num_fields]
    elif files.is_workbook(source, content):
        return _under_header(list(formats.read_workbook(source, content)[1]), name)[1]
    else:
        content = files.to_utf8(source, content)[1]
        if not objects.holds_objects(source, content):
            return _delimited(source, content, name)
        names, records, _ = objects.read_objects(source, content, reading)
        keys = re.findall(rb'("(?:[^"\\]|\\.)*+")(\s*:\s*[\[{])?', content)
        nested = [json.loads(key) for key in {key for key, opens in keys if opens}]
    at = _position(names, name)
    if at is None:
        return {}
    read_fn = _decoded if names[at] in nested else str
    return {line: read_fn(fields[at]) for line, fields in records}


def _decoded(cell: str) -> Any:
    """The readers of JSON and Parquet write a list or an object as its JSON."""
    try:
        return json.loads(cell) if cell.startswith(("[", "{")) else cell
    except ValueError:
        return cell


def _delimited(source: str, content: bytes, name: str) -> dict[int, str]:
    """Spaces around a cell belong to it, unless they pad the column's name too."""
    delimiter = formats.find_delimiter(content)
    _, found = _under_header(list(formats.read_records(source, content, delimiter)), name)
    if delimiter in (formats.SPACES, "::"):
        return found
    # pandas puts no quotes around a cell that starts with spaces, and `read_records` skips those.
    reader = csv.reader(io.TextIOWrapper(io.BytesIO(content), "utf-8"), delimiter=delimiter)
    records = []
    line = 1
    for fields in reader:
        records.append((line, fields))
        line = reader.line_num + 1
    header, spaced = _under_header(records, name)
    # Spaces before a quote make the two readers split a record differently.
    spaced = {at: cell for at, cell in spaced.items() if cell.lstrip(" ") == found.get(at)}
    title = next((one for one in header if headers.key(one) == headers.key(name)), "")
    # A cell that had to be quoted shows nothing of the padding.
    bare = {at: cell for at, cell in spaced.items() if cell and not {delimiter, *'"\n'} & set(cell)}
    indent = min(len(cell) - len(cell.lstrip(" ")) for cell in (title, *bare.values()))
    found |= spaced | {at: cell[indent:] for at, cell in bare.items()}
    return {at: cell.rstrip(" ") for at, cell in found.items()} if title.endswith(" ") else found


def _under_header(records: Sequence[Record], name: str) -> tuple[list[str], dict[int, str]]:
    """The first record that names a column, and that column's cells by line."""
    header = next((one for _, one in records if _position(one, name) is not None), [])
    # A column without a name is called by its number.
    number = re.fullmatch(r"column_(\d+)", name)
    at = _position(header, name) if header or not number else int(number[1]) - 1
    return header, {line: one[at] for line, one in records if at is not None and at < len(one)}


def _position(names: Sequence[str], name: str) -> int | None:
    keys = [*map(headers.key, names)]
    return keys.index(headers.key(name)) if headers.key(name) in keys else None
