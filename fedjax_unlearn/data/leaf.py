"""Reads the JSON of the LEAF benchmark (Caldas et al.), in which the users are the clients."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedjax_unlearn._internal import limits
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data import arrays
from fedjax_unlearn.data.dataset import Dataset
from fedjax_unlearn.tables import files, layout
from fedjax_unlearn.tables.table import READING, SECOND_READING

# A number in a list takes Python several times the bytes that it has in the file.
_JSON_COPIES = 8
_USER_DATA = re.compile(rb'"user_data"\s*:\s*\{\s*(\}|"(?:[^"\\]|\\.)*"\s*:\s*\{)')


def is_leaf(path: Path) -> bool:
    """Whether a file or a folder is in LEAF's layout, and is no other JSON.

    Args:
        path: A file, or a folder with the files in it or in its `train` and `test`.
    """
    return any(_USER_DATA.search(files.read_bytes(one)[1]) for one in _files(path)[0][:1])


def read_leaf(path: Path, reading: int = READING) -> Dataset:
    """Reads LEAF's layout. A user's rows in the test files leave when the user does.

    Args:
        path: As for `is_leaf`.
        reading: The number of the rules to read by. A run keeps the rules that it started with.
    """
    train, test = _files(path)
    groups = {"train": train, "test": test}
    if not test and path.is_dir() and reading > SECOND_READING:
        found = layout.by_use(path, layout.entries(train[0].parent, {".json"}))
        groups = {use: [entry.path for entry in own] for use, own in found.items()}
    return arrays.from_splits(path, {use: _arrays(own) for use, own in groups.items() if own})


def _files(path: Path) -> tuple[list[Path], list[Path]]:
    """The JSON files to train on, and those in a folder `test`. Either list may be empty."""
    if not path.is_dir():
        return [path] * path.name.lower().endswith((".json", ".json.gz")), []
    own, train, test = (
        layout.files_in(folder, {".json"}) if folder.is_dir() else []
        for folder in (path, path / "train", path / "test")
    )
    return (train, test) if train else (own, [])


def _arrays(paths: Sequence[Path]) -> dict[str, np.ndarray]:
    parts: list[tuple[str, np.ndarray, np.ndarray]] = []
    for path in paths:
        source, content = files.read_bytes(path)
        limits.require_memory(_JSON_COPIES * len(content), source, "Split it into several files.")
        try:
            users = [
                (name, own["x"], own["y"]) for name, own in json.loads(content)["user_data"].items()
            ]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{source} is not in LEAF's layout, with x and y for each user under user_data"
                f"{f' ({error})' if isinstance(error, ValueError) else ''}. Save other JSON as CSV."
            ) from error
        for name, x, y in users:
            try:
                parts += (
                    [(name, np.array(x, np.float32), np.array(y, np.float64))] if x or y else []
                )
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{source}: x and y of user '{name}' must be rows of numbers, all of one "
                    "length. Text and the names of image files cannot be trained on."
                ) from error
    if not parts:
        raise InputError(f"{paths[0]} has no user with examples.")
    found = arrays.stacked(sorted(parts, key=lambda part: part[0]))
    # JSON has one kind of number, and LEAF writes some classes as 3.0.
    is_whole = (found["y"] % 1 == 0).all()
    return found | {"y": found["y"].astype(np.int64)} if is_whole else found
