"""The JSON files of the LEAF benchmark (Caldas et al.), whose users are the clients."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedjax_unlearn._internal import limits
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data import arrays
from fedjax_unlearn.data.dataset import Dataset
from fedjax_unlearn.tables import files, folders

# A number in a list takes Python several times the bytes that it has in the file.
_COPIES = 8


def files_of(path: Path) -> tuple[list[Path], list[Path]]:
    """The files to train and to test on: this one, or those in it or its `train` and `test`."""
    if not path.is_dir():
        return [path] * path.name.lower().endswith((".json", ".json.gz")), []
    own, train, test = (
        folders.files_in(folder, {".json"}) if folder.is_dir() else []
        for folder in (path, path / "train", path / "test")
    )
    return (train, test) if train else (own, [])


def read_leaf(path: Path) -> Dataset:
    """Reads a file or a folder. A user's rows in the test files leave when the user does."""
    train, test = files_of(path)
    found = _arrays(train)
    if test:
        found |= {f"{key}_test": one for key, one in _arrays(test).items()}
    return arrays.as_dataset(path, found)


def _arrays(paths: Sequence[Path]) -> dict[str, np.ndarray]:
    parts: list[tuple[str, np.ndarray, np.ndarray]] = []
    for path in paths:
        source, content = files.read_bytes(path)
        limits.require_memory(_COPIES * len(content), source, "Split it into several files.")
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
