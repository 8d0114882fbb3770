"""From xlsx and Parquet files to records. Each needs an extra."""

import contextlib
import datetime
import importlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedjax_unlearn._internal import imports, limits
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables import files
from fedjax_unlearn.tables.delimited import Record

MAX_PARQUET_CELLS = 2**30
# A sheet of more cells than this must have something in one of a hundred.
MAX_SPARSE_CELLS = 2**20
_BATCH_ROWS = 2**12


def read_workbook(source: str, content: bytes) -> tuple[str, Iterator[Record]]:
    """The name and rows of the first visible sheet that holds a table. Formulas give values."""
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
        (line, [row.get(at, "") for at in range(width)] if (row := chosen.get(line)) else [])
        for line in range(1, max(chosen, default=0) + 1)
    )


def read_parquet(source: str, content: bytes) -> tuple[list[str], Iterator[Record]]:
    """The names of the columns, and the rows, counted from 1."""
    parquet = imports.optional(
        "pyarrow.parquet", "parquet", f"Reading {source}", "Or save it as CSV."
    )
    arrow = importlib.import_module("pyarrow")

    @contextlib.contextmanager
    def reading() -> Iterator[None]:
        try:
            yield
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{source} is not a sound Parquet file of plain columns ({error})."
            ) from error

    def cells(column: Any) -> list[str]:
        """A text that is stored once for many rows stays one text."""
        if not arrow.types.is_dictionary(column.type):
            return column.cast(arrow.string()).fill_null("").to_pylist()
        used, codes = np.unique(column.indices.fill_null(-1).to_numpy(), return_inverse=True)
        texts = [""] * int(used[0] < 0) + cells(column.dictionary.take(used[used >= 0]))
        return np.array(texts, object)[codes].tolist()

    def rows() -> Iterator[list[str]]:
        size = 0
        with reading():
            for batch in file.iter_batches(_BATCH_ROWS, columns=names):
                size += sum(
                    x.nbytes for x in batch.columns if not arrow.types.is_dictionary(x.type)
                )
                limits.require_modest_expansion(source, len(content), size)
                yield from map(list, zip(*map(cells, batch.columns), strict=True))

    with reading():
        about = parquet.read_metadata(arrow.BufferReader(content))
        groups = [about.row_group(at) for at in range(about.num_row_groups)]
        if (num_cells := about.num_rows * about.num_columns) > MAX_PARQUET_CELLS:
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
