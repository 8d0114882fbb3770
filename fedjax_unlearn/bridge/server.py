"""The optax twin of a server, and the check that a recorded round is what the twin would make."""

import functools
import io
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.bridge.folder import File, Folder
from fedjax_unlearn.bridge.layout import Layout
from fedjax_unlearn.federated.round import FED_AVG, server_step

# How far a step may be from the twin's, over its length and in roundings of the model.
_TOLERANCE, _TWIN_TOLERANCE, _ROUNDINGS = 1e-3, 2e-2, 4
# An adaptive server magnifies the rounding in an aggregate that is within so many roundings of 0.
_NOISE = 100
_PROBES = (1.0, -0.3, 0.01)


class Server:
    """What the user's server does with an aggregate.

    Args:
        twin: The optax transform that does the same, or `None` for FedAvg.
        layout: The model's layout.

    Attributes:
        layout: The model's layout.
        tx: The twin, which leaves integer buffers to FedAvg.
    """

    def __init__(self, twin: optax.GradientTransformation | None, layout: Layout) -> None:
        self._twin, self.layout = twin, layout
        self.tx = FED_AVG
        if twin is not None:
            labels = {leaf.path: "counts" if leaf.is_count else "trained" for leaf in layout.leaves}
            self.tx = optax.partition({"trained": twin, "counts": FED_AVG}, labels)

    @functools.cached_property
    def signature(self) -> list[float] | None:
        """Where the twin takes a small model in a few steps, which tells it from other twins."""
        if self._twin is None:
            return None
        params = {path: np.ones((1,) * len(shape), "f4") for path, shape, _ in self.layout.leaves}
        state, path = self.tx.init(params), []
        for push in _PROBES:
            pushes = jax.tree.map(functools.partial(np.full_like, fill_value=push), params)
            params, state = server_step(self.tx, params, state, pushes)
            path.append(float(np.mean(trees.ravel(params) - 1)))
        return path

    def require_same(self, stored: list[float] | None) -> None:
        """Refuses another server than the one that a folder was recorded with.

        Args:
            stored: That server's `signature`.
        """
        own = self.signature
        if (own is None) != (stored is None) or not np.allclose(own or 0, stored or 0, 1e-3, 1e-6):
            recorded = "FedAvg" if stored is None else "another `server_optimizer`"
            raise InputError(f"This folder was recorded with {recorded}. Pass the same one again.")

    def step(
        self, params: np.ndarray, mean: np.ndarray, state: PyTree
    ) -> tuple[np.ndarray, PyTree]:
        """The `[parameters]` move that the server makes, and its next state.

        Args:
            params: `[parameters]`, the model.
            mean: `[parameters]`, the aggregate.
            state: The twin's state.
        """
        if self._twin is None:
            return mean, state
        tree_fn = self.layout.tree
        moved, state = server_step(self.tx, tree_fn(params), state, tree_fn(mean))
        return trees.ravel(moved) - params, jax.device_get(state)

    def require_step(
        self, params: np.ndarray, mean: np.ndarray, move: np.ndarray, after: np.ndarray
    ) -> None:
        """Refuses a round whose result is not the expected one. All four are `[parameters]`.

        Args:
            params: The model before the round.
            mean: The aggregate.
            move: The move that is expected.
            after: The model that the user's server made.
        """
        layout, missed, length = self.layout, 0.0, 0.0
        for path, _, is_count in layout.leaves:
            if not is_count:  # Servers round, copy or skip integer buffers, as they like.
                own = layout.slices[path]
                miss = after[own] - params[own]
                miss -= move[own]
                if self._twin is not None:
                    noise = _NOISE * np.finfo(np.float32).eps + _ROUNDINGS * layout.epsilon(path)
                    miss[abs(mean[own]) <= noise * abs(params[own])] = 0
                missed += float(miss @ miss)
                length += float(move[own] @ move[own])
        missed, length = missed**0.5, length**0.5
        tolerance = _TOLERANCE if self._twin is None else _TWIN_TOLERANCE
        if not missed <= tolerance * length + _ROUNDINGS * layout.rounding(params):
            server = "FedAvg" if self._twin is None else "this `server_optimizer`"
            raise InputError(
                f"`after` is not what {server} makes of these replies: it is {missed:.3g} away "
                f"from that, in a step of {length:.3g}. Average the replies by their weights. "
                "If the server does more, such as momentum, pass its optax twin as "
                "`server_optimizer`."
            )

    def state(self, folder: Folder, file: File | None, params: np.ndarray) -> PyTree:
        """Reads the twin's state.

        Args:
            folder: The recorder's folder.
            file: The state's file, or `None` for the initial state.
            params: `[parameters]`, the model.
        """
        state = self.tx.init(self.layout.tree(params))
        return state if file is None else trees.fill(state, read_named(folder, file))


def write_named(folder: Folder, kind: str, arrays: Mapping[str, Any]) -> File:
    """Writes arrays by name, in NumPy's own format.

    Args:
        folder: The recorder's folder.
        kind: The start of the file's name.
        arrays: The arrays.
    """
    content = io.BytesIO()
    # NumPy's files have no bfloat16.
    wide: Any = {f"_{k}": v if v.dtype.kind in "biuf" else np.float32(v) for k, v in arrays.items()}
    np.savez(content, **wide)
    return folder.write(kind, 1, lambda _: np.frombuffer(content.getbuffer(), np.uint8))


def read_named(folder: Folder, file: File) -> dict[str, np.ndarray]:
    """Undoes `write_named`.

    Args:
        folder: The recorder's folder.
        file: The manifest's entry for the file.
    """
    with np.load(io.BytesIO(folder.read(file, np.uint8).data)) as arrays:
        return {name[1:]: arrays[name] for name in arrays}
