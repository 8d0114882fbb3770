"""A folder of tables with the same columns, as one table."""

import collections
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.tables import files, headers
from fedjax_unlearn.tables.reading import NoRowsError, read_table
from fedjax_unlearn.tables.spelling import Collector
from fedjax_unlearn.tables.table import TextTable

_ABOUT = ("readme", "license", "licence", "citation", "changelog")


def files_in(folder: Path, endings: Collection[str]) -> list[Path]:
    """Lists a folder's data files in order, without hidden files, lock files and read-me files.

    Args:
        folder: Its subfolders are not searched.
        endings: Such as ".csv". A gzipped file counts by the ending before ".gz".
    """
    return [
        path
        for path in sorted(folder.iterdir())
        if path.is_file()
        and not path.name.lower().startswith((".", "~$", *_ABOUT))
        and Path(path.name.lower().removesuffix(".gz")).suffix in endings
    ]


def tables_in(folder: Path) -> list[Path]:
    """Lists the files of a folder that are tables.

    Args:
        folder: A `.txt` file in it counts only if it holds no other table.
    """
    return files_in(folder, files.TABLE_ENDINGS) or files_in(folder, {".txt"})


def stem(path: Path | str) -> str:
    """A file's name without its ending.

    Args:
        path: A file, which may be gzipped.

    Examples:
        >>> stem("sites/st. mary.csv.gz")
        'st. mary'
    """
    return Path(Path(path).name.removesuffix(".gz")).stem


def client_ids(paths: Sequence[Path | str]) -> list[str]:
    """Returns the ids of clients that have one file each: the files' names, without endings.

    Args:
        paths: The files of one folder. Names such as `train.csv` are refused, being no clients.
    """
    ids = [stem(path) for path in paths]
    twice = [name for name, count in collections.Counter(ids).items() if count > 1]
    if twice:
        raise InputError(
            f"{Path(paths[0]).parent} has several files for client {name_some(twice)}. Keep one."
        )
    splits = [name for name in ids if name.lower() in ("train", "test", "val", "validation")]
    if splits:
        raise InputError(
            f"Each file in {Path(paths[0]).parent} would be a client, and {name_some(splits)} "
            "looks like a split of the data. Name one file as --dataset."
        )
    return ids


def read_folder(folder: Path) -> TextTable:
    """Joins the rows of a folder's tables, in the order of the files' names.

    Args:
        folder: Its tables must have the same columns, in any order.
    """
    tables = []
    paths = tables_in(folder)
    others = [one for one in sorted(folder.glob("[!.]*")) if one not in paths]
    for path in paths:
        try:
            tables.append(read_table(path).lenient())
        except NoRowsError:
            others.append(path)
    if not tables:
        raise InputError(
            f"{folder} holds no table with rows. Give it one file for each client, or name a file."
        )
    first = tables[0]
    for table in tables[1:]:
        odd = set(map(headers.key, table.names)) ^ set(map(headers.key, first.names))
        if odd:
            raise InputError(
                f"{table.source} and {first.source} differ in the column {name_some(sorted(odd))}. "
                "The tables of a folder need the same columns; move any other table out of it."
            )
    notes = [f"{len(tables):,} files", *dict.fromkeys(x for one in tables for x in one.notes)][:8]
    if others:
        notes.append(f"{name_some((one.name for one in others), 3)} passed over")
    return TextTable(
        str(folder),
        np.concatenate([table.lines for table in tables]),
        tuple(notes),
        {name: _joined(tables, name).finish() for name in first.names},
        # Every decimal mark is a point by now.
        ",",
        files=tuple(table.source for table in tables),
        origins=np.repeat(np.arange(len(tables)), [len(table) for table in tables]),
    )


def _joined(tables: Sequence[TextTable], name: str) -> Collector:
    """One column of all the tables. Each file has a decimal mark of its own."""
    collector = Collector()
    for table in tables:
        cells = table.text(name)
        if table.decimal_mark(name) == ",":
            numbers = table.parse(name)[0]
            found = np.flatnonzero(~np.isnan(numbers) & _has_marks(cells))
            if len(found):
                cells[found] = [np.format_float_positional(x, trim="-") for x in numbers[found]]
        collector.extend(cells.tolist())
    return collector


def _has_marks(cells: np.ndarray) -> np.ndarray:
    return np.array(["," in cell or "." in cell for cell in cells])
