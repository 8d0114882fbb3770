"""Reads a user's own arrays: `.npz` and `.npy` files, folders of `.npz` files, and mappings.

No pickle's code is run; see `pickled` for PFLlib's files.
"""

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
from fedjax_unlearn.data import pickled
from fedjax_unlearn.data.dataset import Dataset, Examples, group_rows
from fedjax_unlearn.tables import layout
from fedjax_unlearn.tables.table import FIRST_READING, READING, SECOND_READING

log = logging.getLogger(__name__)

MAP_FROM_BYTES = 1 << 28

# An array is in memory as it was read, and as float32.
_COPIES = 2
_SUFFIXES = {"train": "", "test": "_test", "validation": "_val"}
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


def read_npz_folder(folder: Path, reading: int = READING) -> Dataset:
    """Reads a file for each client or each split. A client's held-out rows leave with the client.

    Args:
        folder: Holds the `.npz` files, perhaps in subfolders such as PFLlib's `train` and `test`.
        reading: The number of the rules to read by. A run keeps the rules that it started with.
    """
    list_fn = layout.entries if reading > SECOND_READING else layout.flat_entries
    parts: dict[str, list[Any]] = {use: [] for use in layout.USES}
    for use, entries in layout.by_use(folder, list_fn(folder, {".npz"})).items():
        ids = layout.client_ids(entries) or [""] * len(entries)
        for name, entry in zip(ids, entries, strict=True):
            dataset = read_npz(entry.path)
            if name and len(dataset.owners or ()) > 1:
                log.warning(f"All of {entry.path} is client '{name}'; its own ids are not used.")
            for own_use in filter(lambda one: getattr(dataset, one), layout.USES):
                examples = getattr(dataset, own_use)
                owners = {"train": dataset.owners, **dataset.held_out_owners}.get(own_use)
                groups = owners if owners and not name else {name: slice(None)}
                found = [(client, *examples.take(rows)) for client, rows in groups.items()]
                parts[use if own_use == "train" else own_use] += found
    splits = {use: stacked(own) for use, own in parts.items() if own}
    unowned = splits["train"]["client"] == ""
    if unowned.any() and not unowned.all():
        raise InputError(f"Some files in {folder} name their clients and some do not. Name all.")
    if unowned.all():
        del splits["train"]["client"]
    return from_splits(folder, splits)


def from_splits(path: Path, splits: Mapping[str, Mapping[str, np.ndarray]]) -> Dataset:
    """Checks arrays that were read from several files.

    Args:
        path: Their folder, for messages.
        splits: For `train`, and perhaps `test` and `validation`: `x`, `y`, and perhaps `client`.
    """
    found = {key + _SUFFIXES[use]: x for use, own in splits.items() for key, x in own.items()}
    return _as_dataset(path, found)


def from_mapping(given: Mapping[Any, Any], reading: int = READING) -> Dataset:
    """Reads arrays that are in memory.

    Args:
        given: The arrays of an `.npz` file by key, or `{id: (x, y)}`.
        reading: The number of the rules to read by. A run keeps the rules that it started with.
    """
    if given and all(isinstance(one, tuple) and len(one) == 2 for one in given.values()):
        given = stacked([(name, *own) for name, own in given.items()])
    keys = _keys("The data set", list(given), reading)
    return _as_dataset("The data set", {key: np.asarray(given[name]) for key, name in keys.items()})


def stacked(clients: Sequence[tuple[Any, Any, Any]]) -> dict[str, np.ndarray]:
    """Joins clients' rows into the arrays `x`, `y` and `client`.

    Args:
        clients: Each one's id, inputs and labels.
    """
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
    if len({np.asarray(own).dtype.kind == "U" for own in y}) > 1:
        raise InputError("Some clients' labels are text and others' are numbers. Use one kind.")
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
        path: The `.npz` file, or an `.npy` file with just the inputs.
    """
    if path.suffix.lower() == ".npy":
        return _numbers(path, {"x": _read_npy(path)}, "x")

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
            if archive.files == ["data"] and _is_dictionary(archive):
                _require_room(path, archive.zip, archive.files)
                found = _read_dictionary(path, archive)
                return {key: found[name] for key, name in keys_fn(list(found)).items()}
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


def _is_dictionary(archive: Any) -> bool:
    """Whether the array `data` is one Python object, as PFLlib saves a client's `x` and `y`."""
    with archive.zip.open(archive.zip.namelist()[0]) as stream:
        return b"'descr': '|O', 'fortran_order': False, 'shape': ()" in stream.read(128)


def _read_dictionary(path: Path, archive: Any) -> dict[str, np.ndarray]:
    try:
        with archive.zip.open(archive.zip.namelist()[0]) as stream:
            return pickled.read_dictionary(stream)
    except ValueError as error:
        raise InputError(
            f"{path}: 'data' is no dictionary of arrays of numbers ({error}), and other Python "
            "objects are never unpickled. Save x and y with numpy.savez."
        ) from error


def _read_npy(path: Path) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{path} cannot be read ({error}). Save an array of numbers with numpy.save."
        ) from error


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
    if labels.dtype.kind == "U":
        return Examples(inputs, labels)
    if labels.dtype.kind != "f":
        raise InputError(
            f"{path}: {y_key} is {labels.dtype}; use integers or text for classes, or floats for "
            "regression."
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
    # A float is an id only while it is small enough to tell one whole number from the next.
    if client.dtype.kind == "f" and ((client % 1 == 0) & (np.spacing(abs(client)) <= 1)).all():
        client = client.astype(np.int64)
    if client.dtype.kind not in "iuUS":
        raise InputError(f"{path}: {key} is {client.dtype}; ids must be integers or strings.")
    ids, codes = np.unique(client, return_inverse=True)
    ids = np.strings.decode(ids, errors="backslashreplace") if ids.dtype.kind == "S" else ids
    return group_rows(codes, ids.astype(str).tolist())
