"""A user's own arrays, as an `.npz` file. They are used as given, and nothing is unpickled."""

import mmap
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn import npz
from fedjax_unlearn.data.dataset import Dataset, Examples, group_rows
from fedjax_unlearn.errors import InputError, name_some

MAP_FROM_BYTES = 1 << 28

_KEYS = ("x", "y", "client", "x_val", "y_val", "x_test", "y_test")


def read_npz(path: Path) -> Dataset:
    """Reads `x`, `y` and `client`, and `x_val`, `y_val`, `x_test` and `y_test` if present."""
    return _dataset(path, _load(path, _KEYS))


def from_mapping(given: Mapping[Any, Any]) -> Dataset:
    """Takes the arrays of such a file by key, or `{id: (x, y)}`."""
    if given and all(isinstance(one, tuple) and len(one) == 2 for one in given.values()):
        x, y = zip(*given.values(), strict=True)
        for name, own, labels in zip(given, x, y, strict=True):
            if len(own) != len(labels) or np.shape(own)[1:] != np.shape(x[0])[1:]:
                raise InputError(
                    f"Client '{name}' has x of shape {np.shape(own)} and {len(labels)} labels. "
                    f"Give one label for each row, and rows of shape {np.shape(x[0])[1:]}."
                )
        client = np.repeat([str(name) for name in given], [len(own) for own in y])
        given = {"x": np.concatenate(x), "y": np.concatenate(y), "client": client}
    return _dataset("The data set", {key: np.asarray(one) for key, one in given.items()})


def _dataset(path: Path | str, arrays: dict[str, np.ndarray]) -> Dataset:
    train = _examples(path, arrays, "")
    held_out = {}
    for suffix in ("_test", "_val"):
        if f"x{suffix}" in arrays or f"y{suffix}" in arrays:
            held_out[suffix] = examples = _examples(path, arrays, suffix)
            if examples.inputs.shape[1:] != train.inputs.shape[1:]:
                raise InputError(
                    f"{path}: rows of x{suffix} have shape {examples.inputs.shape[1:]}, "
                    f"and rows of x have {train.inputs.shape[1:]}."
                )
    owners = _owners(path, arrays["client"], len(train.labels)) if "client" in arrays else None
    return Dataset(train, owners, held_out.get("_test"), held_out.get("_val"))


def read_npz_inputs(path: Path) -> np.ndarray:
    """Reads `x` alone, to predict on."""
    return _floats(path, _load(path, ["x"]), "x")


def _load(path: Path, keys: Sequence[str]) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            if "x" not in archive:
                raise InputError(f"{path} has no array 'x'; it holds {name_some(archive.files)}.")
            return {key: _read_array(path, archive, key) for key in keys if key in archive}
    except InputError:
        raise
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). Save it with numpy.savez.") from error


def _read_array(path: Path, archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    try:
        mapped = _map(path, archive.zip, key) if key == "x" else None
        return archive[key] if mapped is None else mapped
    except ValueError as error:
        raise InputError(
            f"{path}: '{key}' is damaged or holds Python objects, which are never unpickled. "
            "Save numbers, or text with .astype(str)."
        ) from error


def _map(path: Path, archive: Any, key: str) -> np.ndarray | None:
    """A large float32 array that `numpy.savez` has stored, mapped and not read into memory."""
    member = archive.NameToInfo.get(f"{key}.npy")
    if not member or member.file_size < MAP_FROM_BYTES:
        return None
    with archive.open(member) as stream:
        while stream.read(1 << 24):  # Checks the member's CRC.
            pass
    with path.open("rb") as file:
        array = npz.view(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), member)
    is_usable = array is not None and array.dtype == np.float32 and array.flags.c_contiguous
    return array if is_usable else None


def _examples(path: Path | str, arrays: dict[str, np.ndarray], suffix: str) -> Examples:
    x_key, y_key = f"x{suffix}", f"y{suffix}"
    for key in (x_key, y_key):
        if key not in arrays:
            raise InputError(f"{path} has no array '{key}'; it needs both {x_key} and {y_key}.")
    inputs = _floats(path, arrays, x_key)
    labels = _column(path, arrays[y_key], y_key, len(inputs))
    if labels.dtype.kind in "biu":
        return Examples(inputs, labels.astype(np.int64))
    if labels.dtype.kind != "f":
        raise InputError(
            f"{path}: {y_key} is {labels.dtype}; use integers for classes or floats for regression."
        )
    return Examples(inputs, _floats(path, arrays, y_key).ravel())


def _floats(path: Path | str, arrays: dict[str, np.ndarray], key: str) -> np.ndarray:
    array = arrays[key]
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise InputError(
            f"{path}: {key} must hold rows of numbers; it is {array.dtype}, shape {array.shape}."
        )
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    flat = array.reshape(len(array), -1)
    # NaN and infinities show in a row's extremes, with no second array of the data's size.
    if not (finite := np.isfinite(flat.min(1)) & np.isfinite(flat.max(1))).all():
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


def _owners(path: Path | str, client: np.ndarray, size: int) -> dict[str, np.ndarray]:
    client = _column(path, client, "client", size)
    client = client.astype(str) if client.dtype.kind == "O" else client
    if client.dtype.kind not in "iuUS":
        raise InputError(f"{path}: client is {client.dtype}; ids must be integers or strings.")
    ids, codes = np.unique(client, return_inverse=True)
    ids = np.strings.decode(ids, errors="backslashreplace") if ids.dtype.kind == "S" else ids
    return group_rows(codes, ids.astype(str).tolist())
