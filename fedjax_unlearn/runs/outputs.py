"""Writes the files that users ask for. A failed write leaves an older file as it was."""

import contextlib
import csv
import io
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedjax_unlearn.errors import InputError


def require_suffix(path: Path, *suffixes: str, flag: str = "output") -> None:
    """Refuses a name that does not say which kind of file to write."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"--{flag} is {path}; it must end in {' or '.join(suffixes)}.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with staged.open("wb") as stream:
            yield stream
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def write_parameters(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes arrays by name as an `.npz` file."""
    require_suffix(path, ".npz")
    with replacing(path) as stream:
        np.savez(stream, **arrays)


def write_predictions(path: Path, predictions: np.ndarray, classes: Sequence[Any] | None) -> None:
    """Writes `.npy`, or a `.csv` with a `prediction` and, for classes, each one's probability."""
    require_suffix(path, ".npy", ".csv")
    with replacing(path) as stream:
        if path.suffix.lower() == ".npy":
            np.save(stream, predictions)
            return
        with io.TextIOWrapper(stream, "utf-8", newline="") as text:
            table = csv.writer(text)
            table.writerow(["prediction", *(f"p_{label}" for label in classes or ())])
            for row in predictions:
                table.writerow([row] if classes is None else [classes[row.argmax()], *row])
