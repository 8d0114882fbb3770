"""Reads an exported folder, and predicts with its `jax.export` program."""

import contextlib
import hashlib
import io
import json
import math
import os
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np

from fedjax_unlearn import kinds
from fedjax_unlearn._internal import files, outputs, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.kinds.exporting import ABOUT, FORMAT, PARAMS, PROGRAM

# Rows in one call. Each new size is compiled, so the last block is filled up.
_BLOCK = 256
# An export may replace the files between the reading of one and of the next.
_READINGS = 3
_COMPILING = threading.Lock()


class Exported:
    """A model that `export` wrote to a folder. The folder holds a program, so it must be trusted.

    Args:
        folder: The `--output` of `export`.

    Attributes:
        classes: The label of each column of a prediction, or `None` for values.
        params: The parameters by path. They can be read even if this JAX cannot load the program.

    Examples:
        >>> import tempfile
        >>> from fedjax_unlearn.runs import Run
        >>> rows = {name: (np.eye(2), np.array([0, 1])) for name in "abc"}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run = Run.create(f"{folder}/run", dataset=rows, model="linear")
        ...     _ = run.export(f"{folder}/served")
        ...     np.allclose(Exported(f"{folder}/served").predict([[1, 0]]), run.predict([[1, 0]]))
        True
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = files.local_path(folder, "exported").expanduser()
        if not (self._folder / ABOUT).is_file():
            raise InputError(
                f'{folder} is no exported model: it has no {ABOUT}. "export" writes one if its '
                "--output has no suffix."
            )
        try:
            self._about, params, self._program = self._read()
            self.classes = self._about["classes"]
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder} is damaged ({error}). Export it again.") from error
        self.params: dict[str, np.ndarray] = dict(np.load(io.BytesIO(params)))
        self._predict_fn: Callable[[Any], jax.Array] | None = None

    def predict(self, inputs: Any, output: str | os.PathLike[str] | None = None) -> np.ndarray:
        """Gives what `Run.predict` gives: class probabilities `[n, classes]`, or values `[n]`.

        Args:
            inputs: An array, a DataFrame or a file. For a recommender, a table or a mapping with
                `user` and `item`.
            output: An `.npy` or `.csv` file to write as well.
        """
        kind = kinds.of_export(self._about)
        predictions = kind.predict_exported(self._about, self._in_blocks, inputs)
        if output is not None:
            read = [inputs] if isinstance(inputs, str | os.PathLike) else []
            outputs.write_predictions(outputs.apart_from(output, *read), predictions, self.classes)
        return predictions

    def recommend(
        self, user: object, top: int = 10, seen: Collection[object] = ()
    ) -> list[dict[str, Any]]:
        """Gives the `item`, `title` and predicted `rating` of a user's best items.

        Args:
            user: The user's id.
            top: How many items to give.
            seen: The ids of items to leave out. An export does not hold who has rated what.
        """
        kind = kinds.of_export(self._about)
        left_out = set(map(str, seen))
        return kind.recommend_exported(self._about, self._in_blocks, str(user), top, left_out)

    def _in_blocks(self, inputs: Any) -> np.ndarray:
        size = len(jax.tree.leaves(inputs)[0])
        blocks = (np.arange(at, at + _BLOCK).clip(max=size - 1) for at in range(0, size, _BLOCK))
        return np.concatenate([self._call(trees.nth(inputs, rows)) for rows in blocks])[:size]

    def _call(self, block: Any) -> jax.Array:
        with _COMPILING:
            if self._predict_fn is None:
                self._predict_fn = self._compile(block)
        return self._predict_fn(block)

    def _compile(self, block: Any) -> Callable[[Any], jax.Array]:
        """`block -> predictions`, for blocks of this shape."""
        params = jax.device_put(self.params)
        try:
            program = jax.export.deserialize(bytearray(self._program))
            with _nothing_cached():
                compiled = jax.jit(program.call).lower(params, block).compile()
        except Exception as error:  # Each layer of JAX and XLA that refuses has its own type.
            version = self._about.get("jax_version")
            writer = f"JAX {version}" if version else "an unrecorded version of JAX"
            raise InputError(
                f"The program in {self._folder} was written by {writer}, and JAX {jax.__version__} "
                f"cannot load it ({str(error)[:200]}). Export the run again, or install the JAX "
                f"that wrote it. The parameters in {PARAMS} are whole: NumPy reads them, and "
                '"train --init_from" starts from them.'
            ) from error
        return lambda block: compiled(params, block)

    def _read(self) -> tuple[dict[str, Any], bytes, bytes]:
        """The description, the parameters and the program, all of one export."""
        for _ in range(_READINGS - 1):
            with contextlib.suppress(OSError, ValueError):
                return self._read_once()
        return self._read_once()

    def _read_once(self) -> tuple[dict[str, Any], bytes, bytes]:
        about = json.loads((self._folder / ABOUT).read_bytes())
        if about["format"] > FORMAT:
            raise InputError(f"{self._folder} is from a newer version of fedjax_unlearn. Upgrade.")
        contents = {name: (self._folder / name).read_bytes() for name in (PARAMS, PROGRAM)}
        for name, content in contents.items():
            if hashlib.sha256(content).hexdigest() != about["sha256"][name]:
                raise ValueError(f"{name} has changed")
        return about, contents[PARAMS], contents[PROGRAM]


@contextlib.contextmanager
def _nothing_cached() -> Iterator[None]:
    """Keeps a program out of JAX's cache on disk: it holds scales and features of the data."""
    # JAX reads `jax_enable_compilation_cache` once in a process, and this option at every write.
    option = "jax_persistent_cache_min_compile_time_secs"
    usual = jax.config.values[option]
    jax.config.update(option, math.inf)
    try:
        yield
    finally:
        jax.config.update(option, usual)
