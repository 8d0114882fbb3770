"""From xlsx and Parquet files to records. Each needs an extra."""

import datetime
import importlib
import io
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from fedjax_unlearn.errors import InputError
from fedjax_unlearn.tables import files
from fedjax_unlearn.tables.delimited import Record

MAX_PARQUET_CELLS = 2**30


def read_workbook(source: str, content: bytes) -> tuple[str, list[Record]]:
    """The name and rows of the first visible sheet that holds a table. Formulas give values."""
    openpyxl = _require("openpyxl", "xlsx", source)
    title, chosen = "", list[list[str]]()
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            for sheet in (one for one in book.worksheets if one.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs declare a wrong size.
                rows = [[_spell(cell) for cell in row] for row in sheet.values]
                # A cover sheet has a few lines of text, and seldom two that fill several cells.
                is_table = sum(sum(map(bool, row)) > 1 for row in rows) > 1
                if is_table or (not chosen and any(map(any, rows))):
                    title, chosen = sheet.title, rows
                if is_table:
                    break
    except Exception as error:  # openpyxl lets the errors of its XML and zip parsers through.
        raise InputError(f"{source} is not a sound xlsx file ({error}).") from error
    width = max(map(len, chosen), default=0)
    return title, [(at + 1, row + [""] * (width - len(row))) for at, row in enumerate(chosen)]


def read_parquet(source: str, content: bytes) -> tuple[list[str], Iterator[Record]]:
    """The names of the columns, and the rows, counted from 1."""
    parquet = _require("pyarrow.parquet", "parquet", source)
    arrow = importlib.import_module("pyarrow")
    try:
        file = parquet.ParquetFile(arrow.BufferReader(content))
        about = file.metadata
        size = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
        if size > files.MAX_BYTES or about.num_rows * about.num_columns > MAX_PARQUET_CELLS:
            raise InputError(
                f"{source} holds more than the limit of {files.MAX_BYTES:,} bytes or "
                f"{MAX_PARQUET_CELLS:,} cells. Keep fewer rows or columns."
            )
        # pandas stores a shuffled index under such a name.
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        text = file.read(names).cast(arrow.schema([(name, arrow.string()) for name in names]))
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{source} is not a sound Parquet file of plain columns ({error})."
        ) from error
    rows = (
        list(row)
        for batch in text.to_batches(2**12)
        for row in zip(*(column.fill_null("").to_pylist() for column in batch.columns), strict=True)
    )
    return names, enumerate(rows, 1)


def _spell(cell: Any) -> str:
    """A cell as a CSV export would hold it."""
    if isinstance(cell, float):
        return np.format_float_positional(cell, trim="-")
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)


def _require(module: str, extra: str, source: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f'Reading {source} needs an extra: pip install "fedjax-unlearn[{extra}]". '
            "Or save the table as CSV."
        ) from error
