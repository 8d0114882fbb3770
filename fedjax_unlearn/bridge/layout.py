"""Converts between a framework's arrays and the float32 vectors that a history holds."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import imports
from fedjax_unlearn._internal.errors import InputError, name_some

Arrays = Any
"""An array of any framework, or nested dicts, lists and tuples of them."""

# An integer buffer counts as so small a number, at which no norm notices it.
_PER_COUNT = 2.0**-24


class Leaf(NamedTuple):
    """One array of a model.

    Attributes:
        path: Its keys, joined by `/`.
        shape: Its shape.
        is_count: Whether it began as integers or truth values, which no optimizer trains.
    """

    path: str
    shape: tuple[int, ...]
    is_count: bool


class Layout:
    """The structure of a model, and the place of each of its arrays in a vector.

    Args:
        skeleton: The structure, as JSON. `[kind, [[key, part], ...]]` is a container, and
            `["array", shape, is_count]` is a leaf.
        dtypes: By path, the types in which arrays are given back.

    Examples:
        >>> model = {"w": np.ones(2, np.float16), "steps": np.int64(7)}
        >>> layout = Layout.of(model)
        >>> layout.arrays(layout.vector(model, "The model"), layout.checked(model, "The model"))
        {'w': array([1., 1.], dtype=float16), 'steps': array(7)}
    """

    def __init__(self, skeleton: list[Any], dtypes: Mapping[str, str]) -> None:
        self.skeleton, self.dtypes = skeleton, dict(dtypes)
        # In the order of their paths, as JAX flattens a dict.
        self.leaves = sorted(_leaves(skeleton, ""))
        ends = itertools.accumulate(int(np.prod(leaf.shape)) for leaf in self.leaves)
        bounds = itertools.pairwise([0, *ends])
        self.slices = {
            leaf.path: slice(*own) for leaf, own in zip(self.leaves, bounds, strict=True)
        }
        self.size = max((own.stop for own in self.slices.values()), default=0)

    @classmethod
    def of(cls, arrays: Arrays) -> "Layout":
        """The layout of a model.

        Args:
            arrays: The model's parameters and buffers.
        """
        found = list(_flattened(arrays, "", "The model"))
        layout = cls(_skeleton(arrays), {path: leaf.dtype.name for path, leaf in found})
        if len(layout.slices) < len(found):
            raise InputError("Two of the model's arrays have the same path. Rename one.")
        if not any(leaf.shape != (0,) and not leaf.is_count for leaf in layout.leaves):
            raise InputError("The model has no floating-point array.")
        return layout

    def checked(self, arrays: Arrays, what: str) -> dict[str, np.ndarray]:
        """A model's arrays by path, in NumPy. Arrays that are in NumPy already are not copied.

        Args:
            arrays: A model of this layout.
            what: Names the model in an error.
        """
        found = dict(_flattened(arrays, "", what))
        lacking, extra = self.slices.keys() - found.keys(), found.keys() - self.slices.keys()
        if lacking or extra:
            cause = (
                f"lacks {name_some(sorted(lacking))}"
                if lacking
                else f"has {name_some(sorted(extra))}"
            )
            raise InputError(f"{what} {cause}, unlike the model that this folder records.")
        for path, shape, _ in self.leaves:
            if found[path].shape != shape:
                raise InputError(
                    f"{what} has the shape {found[path].shape} at '{path}', where the model that "
                    f"this folder records has {shape}."
                )
        return found

    def pieces(self, found: Mapping[str, np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields each place in a vector, with the flat numbers that belong there.

        Args:
            found: From `checked`.
        """
        for path, _, is_count in self.leaves:
            flat = found[path].reshape(-1)
            yield self.slices[path], flat.astype(np.float64) * _PER_COUNT if is_count else flat

    def vector(self, arrays: Arrays, what: str) -> np.ndarray:
        """`[parameters]` in float32. It refuses numbers that are not finite.

        Args:
            arrays: A model of this layout.
            what: Names the model in an error.
        """
        vector = np.empty(self.size, np.float32)
        for place, piece in self.pieces(self.checked(arrays, what)):
            vector[place] = piece
        if not np.isfinite(vector).all():
            path = next(p for p, own in self.slices.items() if not np.isfinite(vector[own]).all())
            raise InputError(f"{what} is not finite at '{path}'.")
        return vector

    def tree(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Views of a vector by path, which is the form that the simulator's methods work on.

        Args:
            vector: `[..., parameters]`.
        """
        return {
            path: vector[..., self.slices[path]].reshape(vector.shape[:-1] + shape)
            for path, shape, _ in self.leaves
        }

    def arrays(self, vector: np.ndarray, initial: Mapping[str, np.ndarray]) -> Arrays:
        """Undoes `vector`.

        Args:
            vector: `[parameters]`.
            initial: The first model's arrays by path. What float32 cannot hold of a wider type
                comes from these, so an array that never changed keeps its bits.
        """
        found = {}
        for (path, _, is_count), own in zip(self.leaves, self.tree(vector).values(), strict=True):
            dtype = jnp.dtype(self.dtypes[path])
            if is_count or dtype.itemsize > own.itemsize:
                scale, first = _PER_COUNT if is_count else 1, initial[path]
                change = (own - np.float32(first.astype(np.float64) * scale)).astype(
                    np.float64
                ) / scale
                is_whole = not jnp.issubdtype(dtype, jnp.floating)
                own = first + (np.rint(change).astype(np.int64) if is_whole else change)
            found[path] = np.array(own, dtype)
        return _built(self.skeleton, "", found)

    def rounding(self, vector: np.ndarray) -> float:
        """About how far rounding to the model's own types can move a model.

        Args:
            vector: `[parameters]`.
        """
        squares = (
            (self.epsilon(path) * float(np.linalg.norm(vector[self.slices[path]]))) ** 2
            for path, _, is_count in self.leaves
            if not is_count
        )
        return sum(squares) ** 0.5

    def epsilon(self, path: str) -> float:
        """The relative precision of an array, as it is given and as it is stored.

        Args:
            path: The array's path.
        """
        dtype = jnp.dtype(self.dtypes[path])
        is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        return float(jnp.finfo(dtype if is_narrow else np.float32).eps)


def _items(node: Arrays) -> list[tuple[Any, Arrays]] | None:
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else None


def _joined(prefix: str, key: Any) -> str:
    return f"{prefix}/{key}" if prefix else str(key)


def _flattened(node: Arrays, prefix: str, what: str) -> Iterator[tuple[str, np.ndarray]]:
    items = _items(node)
    if items is None:
        yield prefix, _as_numpy(node, f"{what} at '{prefix}'")
    for key, part in items or ():
        yield from _flattened(part, _joined(prefix, key), what)


def _as_numpy(leaf: Any, what: str) -> np.ndarray:
    if imports.is_a(leaf, "torch", "Tensor"):
        leaf = leaf.detach().cpu()
        if str(leaf.dtype) == "torch.bfloat16":  # PyTorch gives NumPy no bfloat16.
            return leaf.float().numpy().astype(jnp.bfloat16)
    array = np.asarray(leaf)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise InputError(f"{what} is a {type(leaf).__name__}, and no array of real numbers.")
    return array


def _skeleton(node: Arrays) -> list[Any]:
    items = _items(node)
    if items is None:
        leaf = _as_numpy(node, "The model")
        return ["array", list(leaf.shape), leaf.dtype.kind in "biu"]
    if not all(isinstance(key, str | int) for key, _ in items):
        raise InputError("The keys of the model's arrays must be text or whole numbers.")
    kind = next(name for name, own in _CONTAINERS.items() if isinstance(node, own))
    return [kind, [[key, _skeleton(part)] for key, part in items]]


def _leaves(skeleton: list[Any], prefix: str) -> Iterator[Leaf]:
    if skeleton[0] == "array":
        yield Leaf(prefix, tuple(skeleton[1]), skeleton[2])
    else:
        for key, part in skeleton[1]:
            yield from _leaves(part, _joined(prefix, key))


def _built(skeleton: list[Any], prefix: str, found: Mapping[str, np.ndarray]) -> Arrays:
    kind = skeleton[0]
    if kind == "array":
        return found[prefix]
    parts = {key: _built(part, _joined(prefix, key), found) for key, part in skeleton[1]}
    if kind in ("list", "tuple"):
        return _CONTAINERS[kind](parts.values())
    return collections.OrderedDict(parts) if kind == "ordered" else parts


_CONTAINERS: dict[str, Any] = {
    "ordered": collections.OrderedDict,
    "dict": Mapping,
    "list": list,
    "tuple": tuple,
}
