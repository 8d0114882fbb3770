"""Small images: scikit-learn's digits, the IDX files of MNIST and Fashion-MNIST, and CIFAR-10."""

import gzip
import math
import os
import tarfile
import zlib
from pathlib import Path

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.dataset import Dataset, Examples, group_rows

CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"

_IDX_TYPES = {"u1": (0x08, "bytes"), ">i4": (0x0C, "integers")}
_CIFAR_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_CIFAR_RECORD = 1 + 3 * 32 * 32
# Ten times a file of the real archive.
_MAX_CIFAR_BYTES = 100_000 * _CIFAR_RECORD


def read_digits() -> Dataset:
    """The 1,797 handwritten digits that ship with scikit-learn, as `[n, 8, 8, 1]` in 0 to 1.

    Examples:
        >>> x, y = read_digits().train
        >>> x.shape, y.shape
        ((1797, 8, 8, 1), (1797,))
    """
    from sklearn.datasets import load_digits  # Slow to import, and most runs do not need it.

    digits = load_digits()
    return Dataset(Examples((digits.images[..., None] / 16).astype(np.float32), digits.target))


def read_mnist(folder: str | os.PathLike[str]) -> Dataset:
    """Reads MNIST or Fashion-MNIST, as `[n, height, width, 1]` in 0 to 1.

    Args:
        folder: Holds the four IDX files, gzipped or not.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:  # One white image of 1 by 1, of a 7.
        ...     for split in ("train", "t10k"):
        ...         image = bytes([0, 0, 8, 3, *[0, 0, 0, 1] * 3, 255])
        ...         _ = Path(folder, f"{split}-images-idx3-ubyte").write_bytes(image)
        ...         label = bytes([0, 0, 8, 1, 0, 0, 0, 1, 7])
        ...         _ = Path(folder, f"{split}-labels-idx1-ubyte").write_bytes(label)
        ...     x, y = read_mnist(folder).train
        >>> x.tolist(), y.tolist()
        ([[[[1.0]]]], [7])
    """
    folder = Path(folder).expanduser()

    def read_split(split: str) -> Examples:
        images = _read_idx(folder, f"{split}-images-idx3-ubyte", ndim=3)
        labels = _read_idx(folder, f"{split}-labels-idx1-ubyte", ndim=1)
        if len(images) != len(labels):
            raise InputError(
                f"{folder} has {len(images):,} '{split}' images and {len(labels):,} labels."
            )
        return Examples(images[..., None] / np.float32(255), labels.astype(np.int64))

    return Dataset(read_split("train"), test=read_split("t10k"))


def read_mnist_writers(folder: Path) -> Dataset:
    """Reads MNIST with its writers as clients.

    Yadav and Bottou, "Cold Case: the Lost MNIST Digits", found who wrote each digit. The test
    images are by other writers.

    Args:
        folder: Holds MNIST's four files, and QMNIST's training labels.
    """
    mnist = read_mnist(folder)
    name = "qmnist-train-labels-idx2-int"
    facts = _read_idx(folder, name, ndim=2, dtype=">i4")
    if facts.shape[1] < 3 or not np.array_equal(facts[:, 0], mnist.train.labels):
        raise InputError(
            f"{name} in {folder} is not about MNIST's images there: the classes differ."
        )
    writers, codes = np.unique(facts[:, 2], return_inverse=True)
    return Dataset(mnist.train, group_rows(codes, writers.astype(str).tolist()), mnist.test)


def read_cifar10(path: Path) -> Dataset:
    """Reads CIFAR-10, as `[n, 32, 32, 3]` in 0 to 1.

    Args:
        path: The binary archive, or a folder with the archive or its files.
    """
    files = _cifar_files(path)

    def read_split(*names: str) -> Examples:
        for name in names:
            if name not in files:
                raise InputError(f"{path} has no {name}. Point --data_dir at {CIFAR_ARCHIVE}.")
            content = files[name]
            if not content or len(content) % _CIFAR_RECORD or max(content[::_CIFAR_RECORD]) > 9:
                raise InputError(f"{name} in {path} is damaged: it is no series of CIFAR records.")
        records = np.frombuffer(b"".join(map(files.pop, names)), np.uint8).reshape(
            -1, _CIFAR_RECORD
        )
        images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Examples(
            np.divide(images, np.float32(255), order="C"), records[:, 0].astype(np.int64)
        )

    return Dataset(read_split(*_CIFAR_FILES[:-1]), test=read_split(_CIFAR_FILES[-1]))


def _cifar_files(path: Path) -> dict[str, bytes]:
    """The batches by name. Nothing is unpacked to disk."""
    path = path / CIFAR_ARCHIVE if (path / CIFAR_ARCHIVE).is_file() else path
    if path.is_dir():
        found = (*path.glob("*/*.bin"), *path.glob("*.bin"))
        return {one.name: one.read_bytes() for one in found if one.name in _CIFAR_FILES}
    files = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.size > _MAX_CIFAR_BYTES:
                    raise InputError(f"{path}: {member.name} is over {_MAX_CIFAR_BYTES:,} bytes.")
                name = member.name.rpartition("/")[2]
                is_batch = name in _CIFAR_FILES and member.isfile()
                stream = archive.extractfile(member) if is_batch else None
                if stream:
                    files[name] = stream.read()
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a sound archive ({error}). Get a fresh copy.") from error
    return files


def _read_idx(folder: Path, name: str, ndim: int, dtype: str = "u1") -> np.ndarray:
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
    code, kind = _IDX_TYPES[dtype]
    if len(content) < start or content[:4] != bytes([0, 0, code, ndim]):
        raise InputError(f"{path} is not an IDX file of {kind} with {ndim} dimensions.")
    shape = np.frombuffer(content, ">u4", ndim, offset=4).tolist()
    if len(content) - start != math.prod(shape) * np.dtype(dtype).itemsize:
        raise InputError(f"{path} is damaged: its size does not match its shape {shape}.")
    return np.frombuffer(content, dtype, offset=start).reshape(shape)
