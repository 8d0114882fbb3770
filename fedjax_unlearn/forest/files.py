"""The saved forest, format 1: a zip of JSON and `.npy` files. Equal forests give equal bytes."""

import dataclasses
import io
import json
import tokenize
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.forest import inputs, migrations
from fedjax_unlearn.forest.fitted import Fitted, classes_of
from fedjax_unlearn.forest.kernels import layout
from fedjax_unlearn.forest.kernels.updating import SPLIT
from fedjax_unlearn.forest.settings import Settings
from fedjax_unlearn.forest.store import Batch, kinds_of

FORMAT, VERSION = "fedjax-unlearn forest", 1
_HEADER = "forest.json"
# What `zipfile`, `json`, NumPy and the checks here raise for a damaged file.
_DAMAGE = (
    *(zipfile.BadZipFile, EOFError, OSError, RuntimeError, tokenize.TokenError, SyntaxError),
    *(ValueError, TypeError, LookupError, OverflowError, MemoryError),
)


class Saved(NamedTuple):
    """A forest with the names that go with it.

    Attributes:
        fitted: The rows and trees.
        feature_names: The columns of the DataFrame that it was fitted to, if any.
        roles: Which columns of a table held the labels, ids and clients, if it came from a table.
        layout: For a table, the version of its `reading`, and the order of each column of `dates`.
    """

    fitted: Fitted
    feature_names: list[str] | None
    roles: dict[str, str]
    layout: dict[str, Any]


def to_bytes(saved: Saved) -> bytes:
    """Returns the content of a forest's file.

    Args:
        saved: The forest and its names.
    """
    settings, rows, splits = saved.fitted.snapshot()
    classes = classes_of(rows.labels)
    if classes.dtype.hasobject:
        raise InputError(
            f"Labels such as {classes[0]!r} cannot be saved without pickling. Use text or numbers."
        )
    kinds = kinds_of(rows.inputs, rows.is_category)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "settings": dataclasses.asdict(settings),
        "feature_names": saved.feature_names,
        "roles": saved.roles,
        "ids": rows.ids,
        "clients": rows.clients,
    } | ({"layout": saved.layout} if saved.layout else {})
    arrays = {
        "kinds": kinds,
        "bits": np.packbits((rows.inputs == 1)[:, kinds == layout.BIT], axis=1),
        "values": rows.inputs[:, kinds != layout.BIT],
        "classes": classes,
        "labels": np.searchsorted(classes, rows.labels).astype(np.int32),
        "tree_sizes": np.array([len(tree) for tree in splits], np.int64),
        "splits": np.concatenate(splits),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(_entry(_HEADER), json.dumps(header, sort_keys=True))
        for name, array in arrays.items():
            content = io.BytesIO()
            np.save(content, np.ascontiguousarray(array), allow_pickle=False)
            archive.writestr(_entry(f"{name}.npy"), content.getvalue())
    return buffer.getvalue()


def read(path: Path, num_threads: int) -> Saved:
    """Opens a saved forest. Kernels trust their arrays, so every index in the file is checked.

    Args:
        path: The file.
        num_threads: How many threads may share the work.
    """
    if not path.is_file():
        raise InputError(f"There is no saved forest at {path}.")
    with path.open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                header = json.loads(_member(archive, _HEADER))
                _require(header["format"] == FORMAT, "it is of another format")
                if header["version"] == VERSION:
                    return _parse(archive, migrations.upgrade_header(header), num_threads)
        except _DAMAGE as error:
            raise InputError(f"{path} is not a saved forest, or is damaged ({error}).") from error
    raise InputError(
        f"{path} is in format {header['version']}, and this release reads format {VERSION}. "
        "Upgrade fedjax-unlearn."
    )


def _entry(name: str) -> zipfile.ZipInfo:
    """An entry without a date, a system or a compressor to make the bytes differ."""
    entry = zipfile.ZipInfo(name)
    entry.create_system = 3
    return entry


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    _require(archive.getinfo(name).compress_type == zipfile.ZIP_STORED, f"{name} is compressed")
    return archive.read(name)


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise InputError(otherwise)


def _parse(archive: zipfile.ZipFile, header: dict[str, Any], num_threads: int) -> Saved:
    def array(name: str, dtype: Any, *shape: int | None) -> np.ndarray:
        found = np.load(io.BytesIO(_member(archive, f"{name}.npy")), allow_pickle=False)
        _require(dtype is None or found.dtype == dtype, f"{name} has the wrong type")
        sizes = zip(shape, found.shape, strict=True)
        _require(all(want in (None, have) for want, have in sizes), f"{name} has the wrong shape")
        return found

    settings = Settings.from_params(header["settings"])
    ids, clients = inputs.to_ids(header["ids"], "ids"), header["clients"]
    if clients is not None:
        clients = inputs.to_ids(clients, "clients", len(ids), unique=False)
    kinds = array("kinds", np.int32, None)
    _require(ids and len(kinds), "it has no rows or no features")
    is_bit = kinds == layout.BIT
    num_bits = int(is_bit.sum())
    bits = array("bits", np.uint8, len(ids), -(-num_bits // 8))
    values = array("values", np.float64, len(ids), len(kinds) - num_bits)
    _require(not np.isinf(values).any(), "it holds an infinity")
    x = np.empty((len(ids), len(kinds)), np.float64)
    x[:, is_bit], x[:, ~is_bit] = np.unpackbits(bits, axis=1)[:, :num_bits], values
    labels = array("classes", None, None)[array("labels", np.int32, len(ids))]

    sizes = array("tree_sizes", np.int64, settings.n_estimators)
    splits = array("splits", SPLIT, sum(sizes.tolist()))
    _require(sizes.min() > 0 and splits["feature"].max() < len(kinds), "a split is out of range")
    names = header["feature_names"]
    _require(names is None or len(names) == len(kinds), "the names do not match the features")
    rows = Batch(x, kinds == layout.CATEGORY, labels, ids, clients)
    fitted = Fitted(settings, rows, np.split(splits, sizes.cumsum()[:-1]), num_threads)
    return Saved(fitted, names, dict(header["roles"]), dict(header["layout"]))
