"""Reads a user's own arrays: `.npz` files, mappings in memory, and the LEAF benchmark's JSON.

Nothing is unpickled. In LEAF's layout (Caldas et al.), the users are the clients.
"""

import json
import logging
import mmap
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn._internal import limits
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.files import npz_view
from fedjax_unlearn.data.dataset import Dataset, Examples, group_rows
from fedjax_unlearn.tables import files, folders
from fedjax_unlearn.tables.table import FIRST_READING, READING

log = logging.getLogger(__name__)

MAP_FROM_BYTES = 1 << 28

# An array is in memory as it was read, and as float32.
_COPIES = 2
# A number in a list takes Python several times the bytes that it has in the file.
_JSON_COPIES = 8
_SPLITS = {"": ("train",), "_val": ("val", "valid", "validation"), "_test": ("test",)}
_PARTS = {"x": ("x", "images", "features", "data", "inputs"), "y": ("y", "labels", "targets")}


def _usual_names(part: str, suffix: str) -> list[str]:
    """Our name for an array, and then names such as Keras's `x_train` or `train_images`."""
    pairs = [(word, split) for word in _PARTS[part] for split in _SPLITS[suffix]]
    plain = [] if suffix else _PARTS[part]
    return [*plain, *(name for a, b in pairs for name in (f"{a}_{b}", f"{b}_{a}"))]


_NAMES = {part + suffix: _usual_names(part, suffix) for part in _PARTS for suffix in _SPLITS} | {
    "client": ["client", "clients", "client_id", "client_ids", "client_train", "train_clients"],
    "client_test": ["client_test", "test_clients"],
    "client_val": ["client_val", "val_clients"],
}


def read_npz(path: Path, reading: int = READING) -> Dataset:
    """Reads `x`, `y` and `client`, and `x_val`, `y_val`, `x_test` and `y_test` if present.

    Args:
        path: The `.npz` file.
        reading: The number of the rules to read by. A run keeps the rules that it started with.
    """
    return _as_dataset(path, _load(path, lambda names: _keys(path, names, reading)))


def read_npz_folder(paths: Sequence[Path], ids: Sequence[str]) -> Dataset:
    """Reads one file for each client. A client's test and validation rows leave with the client.

    Args:
        paths: The `.npz` files.
        ids: The id of each file's client.
    """
    datasets = [read_npz(path) for path in paths]
    found: dict[str, np.ndarray] = {}
    for suffix, use in (("", "train"), ("_test", "test"), ("_val", "validation")):
        own = zip(ids, (getattr(one, use) for one in datasets), strict=True)
        parts = [(name, one.inputs, one.labels) for name, one in own if one]
        if parts:
            found |= {key + suffix: array for key, array in _stacked(parts).items()}
    return _as_dataset(paths[0].parent, found)


def from_mapping(given: Mapping[Any, Any], reading: int = READING) -> Dataset:
    """Reads arrays that are in memory.

    Args:
        given: The arrays of an `.npz` file by key, or `{id: (x, y)}`.
        reading: The number of the rules to read by. A run keeps the rules that it started with.
    """
    if given and all(isinstance(one, tuple) and len(one) == 2 for one in given.values()):
        given = _stacked([(name, *own) for name, own in given.items()])
    keys = _keys("The data set", list(given), reading)
    return _as_dataset("The data set", {key: np.asarray(given[name]) for key, name in keys.items()})


def _stacked(clients: Sequence[tuple[Any, Any, Any]]) -> dict[str, np.ndarray]:
    """`x`, `y` and `client`, from each client's id, inputs and labels."""
    ids, x, y = zip(*clients, strict=True)
    for name, own, labels in clients:
        fits = np.ndim(own) and np.shape(labels)[:1] == np.shape(own)[:1]
        if not fits or any(
            np.shape(a)[1:] != np.shape(b[0])[1:] for a, b in ((own, x), (labels, y))
        ):
            raise InputError(
                f"Client '{name}' has x of shape {np.shape(own)} and y of {np.shape(labels)}. "
                f"Give one label for each row, and rows of shape {np.shape(x[0])[1:]}."
            )
    client = np.repeat([str(name) for name in ids], [len(own) for own in y])
    return {"x": np.concatenate(x), "y": np.concatenate(y), "client": client}


def _as_dataset(path: Path | str, arrays: dict[str, np.ndarray]) -> Dataset:
    """Checks arrays under our own keys. Integer inputs stay integers."""
    train = _examples(path, arrays, "")
    held_out = {}
    held_out_owners = {}
    for suffix, use in (("_test", "test"), ("_val", "validation")):
        if f"x{suffix}" in arrays or f"y{suffix}" in arrays:
            held_out[use] = examples = _examples(path, arrays, suffix)
            if f"client{suffix}" in arrays:
                held_out_owners[use] = _owners(path, arrays, suffix, len(examples.labels))
            if examples.inputs.shape[1:] != train.inputs.shape[1:]:
                raise InputError(
                    f"{path}: rows of x{suffix} have shape {examples.inputs.shape[1:]}, "
                    f"and rows of x have {train.inputs.shape[1:]}."
                )
    owners = _owners(path, arrays, "", len(train.labels)) if "client" in arrays else None
    test = held_out.get("test")
    validation = held_out.get("validation")
    return Dataset(train, owners, test, validation, held_out_owners=held_out_owners)


def read_npz_inputs(path: Path) -> np.ndarray:
    """Reads the inputs to predict for: `x` or, if the file has only splits, the test split.

    Args:
        path: The `.npz` file.
    """

    def keys(names: Sequence[str]) -> dict[str, str]:
        found = _find(names)
        name = "x" if "x" in names else found.get("x_test") or found.get("x")
        if name is None:
            raise InputError(f"{path} has no array 'x'; it holds {name_some(names)}.")
        if name != "x":
            log.info(f"Read '{name}' from {path}.")
        return {"x": name}

    return _numbers(path, _load(path, keys), "x")


def read_all(path: Path) -> dict[str, np.ndarray]:
    """Reads every array of a file, by name.

    Args:
        path: The `.npz` file.
    """
    return _load(path, lambda names: {name: name for name in names})


def _find(names: Sequence[Any]) -> dict[str, str]:
    """For each of our keys, the first of its usual names that is present, in any letter case."""
    spellings = {str(name).lower(): name for name in names} | {name: name for name in names}
    found = {
        key: [spellings[one] for one in own if one in spellings] for key, own in _NAMES.items()
    }
    return {key: own[0] for key, own in found.items() if own}


def _keys(path: Path | str, names: Sequence[Any], reading: int) -> dict[str, str]:
    keys = _find(names) if reading > FIRST_READING else {k: k for k in _NAMES if k in names}
    if "x" not in keys:
        raise InputError(f"{path} has no array 'x'; it holds {name_some(names)}.")
    unused = [name for name in names if name not in keys.values()]
    if unused:
        log.info(f"{path}: the array {name_some(unused)} is not used.")
    return keys


def _load(path: Path, keys_fn: Callable[[Sequence[str]], dict[str, str]]) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            keys = keys_fn(archive.files)
            _require_room(path, archive.zip, keys.values())
            return {key: _read_array(path, archive, name, key == "x") for key, name in keys.items()}
    except InputError:
        raise
    except (
        *(OSError, EOFError, RuntimeError, ValueError, MemoryError),
        *(zipfile.BadZipFile, zlib.error),
    ) as error:
        raise InputError(f"{path} cannot be read ({error}). Save it with numpy.savez.") from error


def _require_room(path: Path, archive: Any, names: Collection[str]) -> None:
    """Checks the sizes that the archive declares, which `zipfile` never unpacks more than."""
    members = [one for one in archive.infolist() if one.filename.removesuffix(".npy") in names]
    size = sum(one.file_size for one in members if one.compress_type != zipfile.ZIP_STORED)
    limits.require_modest_expansion(path, path.stat().st_size, size)
    remedy = "Save it with numpy.savez, uncompressed: then x is read from the disk as it is needed."
    limits.require_memory(_COPIES * size, str(path), remedy)


def _read_array(path: Path, archive: np.lib.npyio.NpzFile, key: str, may_map: bool) -> np.ndarray:
    try:
        mapped = _map(path, archive.zip, key) if may_map else None
        return archive[key] if mapped is None else mapped
    except ValueError as error:
        raise InputError(
            f"{path}: '{key}' is damaged or holds Python objects, which are never unpickled. "
            "Save numbers, or text with .astype(str)."
        ) from error


def _map(path: Path, archive: Any, key: str) -> np.ndarray | None:
    """A large array of float32 or integers from `numpy.savez`, mapped and not read into memory."""
    member = archive.NameToInfo.get(f"{key}.npy")
    if not member or member.file_size < MAP_FROM_BYTES:
        return None
    with archive.open(member) as stream:
        while stream.read(1 << 24):  # Checks the member's CRC.
            pass
    with path.open("rb") as file:
        array = npz_view(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), member)
    if array is None or not array.flags.c_contiguous:
        return None
    return array if array.dtype == np.float32 or array.dtype.kind in "iu" else None


def _examples(path: Path | str, arrays: dict[str, np.ndarray], suffix: str) -> Examples:
    x_key = f"x{suffix}"
    y_key = f"y{suffix}"
    for key in (x_key, y_key):
        if key not in arrays:
            raise InputError(f"{path} has no array '{key}'; it needs both {x_key} and {y_key}.")
    inputs = _numbers(path, arrays, x_key)
    labels = arrays[y_key]
    if _is_one_hot(labels):
        labels = labels.argmax(1)
    labels = _column(path, labels, y_key, len(inputs))
    if labels.dtype.kind in "biu":
        return Examples(inputs, labels.astype(np.int64))
    if labels.dtype.kind != "f":
        raise InputError(
            f"{path}: {y_key} is {labels.dtype}; use integers for classes or floats for regression."
        )
    return Examples(inputs, _numbers(path, arrays, y_key).ravel())


def _is_one_hot(labels: np.ndarray) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _numbers(path: Path | str, arrays: dict[str, np.ndarray], key: str) -> np.ndarray:
    array = arrays[key]
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise InputError(
            f"{path}: {key} must hold rows of numbers; it is {array.dtype}, shape {array.shape}."
        )
    if array.dtype.kind in "iu":
        return array
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    flat = array.reshape(len(array), -1)
    # NaN and infinities show in a row's extremes, with no second array of the data's size.
    finite = np.isfinite(flat.min(1)) & np.isfinite(flat.max(1))
    if not finite.all():
        row = int(np.argmin(finite))
        client = arrays.get("client", np.empty(0)).ravel()
        whose = f" (client '{client[row]}')" if "_" not in key and row < len(client) else ""
        raise InputError(
            f"{path}: {key} is NaN or infinite in {(~finite).sum():,} rows, first in row "
            f"{row}{whose}. Fill in or remove those rows."
        )
    return array


def _column(path: Path | str, array: np.ndarray, key: str, size: int) -> np.ndarray:
    if array.shape not in ((size,), (size, 1)):
        raise InputError(
            f"{path}: {key} has shape {array.shape}; it needs one value for each of {size:,} rows."
        )
    return array.ravel()


def _owners(
    path: Path | str, arrays: dict[str, np.ndarray], suffix: str, size: int
) -> dict[str, np.ndarray]:
    key = f"client{suffix}"
    client = _column(path, arrays[key], key, size)
    client = client.astype(str) if client.dtype.kind == "O" else client
    if client.dtype.kind not in "iuUS":
        raise InputError(f"{path}: {key} is {client.dtype}; ids must be integers or strings.")
    ids, codes = np.unique(client, return_inverse=True)
    ids = np.strings.decode(ids, errors="backslashreplace") if ids.dtype.kind == "S" else ids
    return group_rows(codes, ids.astype(str).tolist())


def leaf_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Finds the JSON files to train on and those to test on. Either list may be empty.

    Args:
        path: A file, or a folder with the files in it or in its `train` and `test`.
    """
    if not path.is_dir():
        return [path] * path.name.lower().endswith((".json", ".json.gz")), []
    own, train, test = (
        folders.files_in(folder, {".json"}) if folder.is_dir() else []
        for folder in (path, path / "train", path / "test")
    )
    return (train, test) if train else (own, [])


def read_leaf(path: Path) -> Dataset:
    """Reads LEAF's layout. A user's rows in the test files leave when the user does.

    Args:
        path: As for `leaf_files`.
    """
    train, test = leaf_files(path)
    found = _leaf_arrays(train)
    if test:
        found |= {f"{key}_test": one for key, one in _leaf_arrays(test).items()}
    return _as_dataset(path, found)


def _leaf_arrays(paths: Sequence[Path]) -> dict[str, np.ndarray]:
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
    found = _stacked(sorted(parts, key=lambda part: part[0]))
    # JSON has one kind of number, and LEAF writes some classes as 3.0.
    is_whole = (found["y"] % 1 == 0).all()
    return found | {"y": found["y"].astype(np.int64)} if is_whole else found
