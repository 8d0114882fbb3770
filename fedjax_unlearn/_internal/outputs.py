"""Writes the files that users ask for. A failed write leaves an older file as it was."""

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
    """Refuses a name that does not say which kind of file to write."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"--{flag} is {path}; it must end in {' or '.join(suffixes)}.")


def apart_from(output: str | os.PathLike[str], *inputs: str | os.PathLike[str] | None) -> Path:
    """The path of an output, unless writing it would destroy one of these inputs."""
    path = files.local_path(output, "output").expanduser()
    if path.resolve() in [Path(one).expanduser().resolve() for one in inputs if one is not None]:
        raise InputError(f"--output would replace {output}, which is read. Name another file.")
    return path


def replacing(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is whole. One process of a job writes."""
    return files.replacing(path) if hosts.is_writer() else io.BytesIO()


def write_parameters(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes arrays by name as an `.npz` file."""
    require_suffix(path, ".npz")
    with replacing(path) as stream:
        np.savez(stream, **arrays)


def write_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Writes files by name, which all take the places of older ones in the same instant.

    The folder must be new or empty, or else hold the first of them, whole or staged, as an earlier
    export does. Its other files stay. One process of a job writes.
    """
    first = folder / next(iter(contents))
    has_files = any(path.exists() for path in folder.glob("[!.]*"))
    if folder.is_file() or (has_files and not first.exists() and not files.staged_copies(first)):
        raise InputError(f"{folder} is there, and is no exported model. Name another --output.")
    if hosts.is_writer():
        files.replace_files(folder, contents)


def write_predictions(path: Path, predictions: np.ndarray, classes: Sequence[Any] | None) -> None:
    """Writes `.npy`, or a `.csv` with a `prediction` and, for classes, each one's probability."""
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
    """Writes a `.csv` file. Text that a spreadsheet would run as a formula is marked as text."""
    require_suffix(path, ".csv")
    cells = [map(text_cell, one) if one.dtype.kind == "U" else one for one in columns.values()]
    with replacing(path) as stream:
        text = codecs.getwriter("utf-8")(stream)
        csv.writer(text).writerows(itertools.chain([columns], zip(*cells, strict=True)))
