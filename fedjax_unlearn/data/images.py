"""Small images: scikit-learn's digits, and the IDX files of MNIST and Fashion-MNIST."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from fedjax_unlearn.data.dataset import Dataset, Examples
from fedjax_unlearn.errors import InputError

_UNSIGNED_BYTES = 0x08


def read_digits() -> Dataset:
    """The 1,797 handwritten digits that ship with scikit-learn, as `[n, 8, 8, 1]` in 0 to 1."""
    from sklearn.datasets import load_digits  # Slow to import, and most runs do not need it.

    digits = load_digits()
    return Dataset(Examples((digits.images[..., None] / 16).astype(np.float32), digits.target))


def read_mnist(folder: Path) -> Dataset:
    """Reads a folder of four IDX files, gzipped or not, as `[n, height, width, 1]` in 0 to 1."""

    def read_split(split: str) -> Examples:
        images = _read_idx(folder, f"{split}-images-idx3-ubyte", ndim=3)
        labels = _read_idx(folder, f"{split}-labels-idx1-ubyte", ndim=1)
        if len(images) != len(labels):
            raise InputError(
                f"{folder} has {len(images):,} '{split}' images and {len(labels):,} labels."
            )
        return Examples(images[..., None] / np.float32(255), labels.astype(np.int64))

    return Dataset(read_split("train"), test=read_split("t10k"))


def _read_idx(folder: Path, name: str, ndim: int) -> np.ndarray:
    # Some mirrors and unpackers spell the name with a dot.
    candidates = (f"{name}.gz", name, name.replace("-idx", ".idx"))
    path = next((folder / one for one in candidates if (folder / one).is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no {name}.gz. Point --data_dir at the folder that does.")
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Get a fresh copy.") from error
    start = 4 + 4 * ndim
    if len(content) < start or content[:4] != bytes([0, 0, _UNSIGNED_BYTES, ndim]):
        raise InputError(f"{path} is not an IDX file of bytes with {ndim} dimensions.")
    shape = np.frombuffer(content, ">u4", ndim, offset=4).tolist()
    if len(content) - start != math.prod(shape):
        raise InputError(f"{path} is damaged: its size does not match its shape {shape}.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
