"""Writes the files that users ask for: parameters, predictions, tables and exported folders.

A failed write leaves an older file as it was. In a job of several processes, only process 0 writes.
"""

import codecs
import contextlib
import csv
import io
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedjax_unlearn._internal import files, hosts
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.audit.columns import text_cell


def require_suffix(path: Path, *suffixes: str, flag: str = "output") -> None:
    """Raises `InputError` unless a file's name says which format to write.

    Args:
        path: The file to write.
        *suffixes: The suffixes allowed, in lower case and with their dots.
        flag: The name of the flag that took the path, for the error.
    """
    if path.suffix.lower() not in suffixes:
        raise InputError(f"--{flag} is {path}; it must end in {' or '.join(suffixes)}.")


def apart_from(output: str | os.PathLike[str], *inputs: str | os.PathLike[str] | None) -> Path:
    """Returns the path of an output, and refuses an output that would replace an input.

    Args:
        output: The file to write.
        *inputs: The files that are read. `None` is skipped.
    """
    path = files.local_path(output, "output").expanduser()
    if path.resolve() in [Path(one).expanduser().resolve() for one in inputs if one is not None]:
        raise InputError(f"--output would replace {output}, which is read. Name another file.")
    return path


def replacing(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Like `files.replacing`, but every process except the writer gets a buffer that is dropped.

    Args:
        path: The file to write.
    """
    return files.replacing(path) if hosts.is_writer() else io.BytesIO()


def write_page(path: Path, html: str) -> None:
    """Writes one self-contained HTML file.

    Args:
        path: The file.
        html: Its text.
    """
    require_suffix(path, ".html", ".htm")
    with replacing(path) as stream:
        stream.write(html.encode())


def write_parameters(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes arrays as an `.npz` file.

    Args:
        path: The file to write.
        arrays: The arrays, by name.
    """
    require_suffix(path, ".npz")
    with replacing(path) as stream:
        np.savez(stream, **arrays)


def write_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Writes an exported folder, whose files all replace their older versions in the same instant.

    Args:
        folder: A folder that is new, is empty, or holds an earlier export. Its other files stay.
        contents: The content of each file, by its name. An earlier export is recognised by the
            first of these files, whole or staged.
    """
    first = folder / next(iter(contents))
    has_files = any(path.exists() for path in folder.glob("[!.]*"))
    if folder.is_file() or (has_files and not first.exists() and not files.staged_copies(first)):
        raise InputError(f"{folder} is there, and is no exported model. Name another --output.")
    if hosts.is_writer():
        files.replace_files(folder, contents)


def write_predictions(path: Path, predictions: np.ndarray, classes: Sequence[Any] | None) -> None:
    """Writes predictions as `.npy`, or as `.csv` with a column for each class's probability.

    Args:
        path: The file to write. A `.csv` file starts with the column `prediction`.
        predictions: `[n, classes]` probabilities, or `[n]` values.
        classes: The label of each class, or `None` for values.
    """
    require_suffix(path, ".npy", ".csv")
    if path.suffix.lower() == ".npy":
        with replacing(path) as stream:
            np.save(stream, predictions)
    elif classes is None:
        write_columns(path, {"prediction": predictions})
    else:
        chances = {f"p_{label}": one for label, one in zip(classes, predictions.T, strict=True)}
        write_columns(path, {"prediction": np.array(classes)[predictions.argmax(1)]} | chances)


def write_columns(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Writes a `.csv` file. Text that a spreadsheet would run as a formula is marked as text.

    Args:
        path: The file to write.
        columns: `[n]` arrays, by their titles.
    """
    require_suffix(path, ".csv")
    cells = [map(text_cell, one) if one.dtype.kind == "U" else one for one in columns.values()]
    with replacing(path) as stream:
        text = codecs.getwriter("utf-8")(stream)
        csv.writer(text).writerows(itertools.chain([columns], zip(*cells, strict=True)))
