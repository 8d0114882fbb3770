"""Carries a trained model over to an encoder that was fitted again, without the leavers.

An approximate removal moves the parameters, but the encoder still names the categories, classes and
items that only the leavers had, and its scales are statistics of their rows. The new encoder's
inputs are an affine map of the old one's, so the first layer can absorb the difference:

    x = x' M + b    gives    x K + c = x' (M K) + (b K + c)

Likewise the last layer absorbs a regression's new mean and scale, and tables lose some rows. Which
leaves are those layers is found by trying each pair that has the right shapes, so a user's own
model works too.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from fedjax_unlearn._internal import trees
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.data.encoders import ArrayEncoder, Encoder, RatingsEncoder
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.federated.backend import Refit
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.federated.records import ClientUpdates, RoundRecord
from fedjax_unlearn.tables import TextTable
from fedjax_unlearn.tables.features import Feature

# A conversion that moves the outputs by more than this share of their spread would be damage.
_MOST_ERROR = 0.25
Leaves = dict[str, np.ndarray]


class Fitted(NamedTuple):
    """The retained `members` under one encoder, and some `examples` as it encodes them."""

    members: Any
    examples: Examples


class _Affine(NamedTuple):
    """Old inputs as `new @ matrix + offset`."""

    matrix: Any
    offset: np.ndarray


class _Layer(NamedTuple):
    """The paths of a kernel and its bias. A model may do without either."""

    kernel: str | None = None
    bias: str | None = None


class _Fold(NamedTuple):
    """A conversion of parameters.

    Attributes:
        picks: For a leaf that loses or reorders entries, the axis and each entry's old position. A
            position of -1 gives zeros.
        inputs: The map between the encoders' inputs, if they differ.
        first: The layer that absorbs it.
        outputs: The factor and the shift from the old network's outputs to the new one's.
        last: The layer that absorbs those.
    """

    picks: Mapping[str, tuple[int, np.ndarray]]
    inputs: _Affine | None
    first: _Layer
    outputs: tuple[float, float]
    last: _Layer

    def apply(self, leaves: Mapping[str, Any], is_update: bool = False) -> Leaves:
        """Converts parameters or, with `is_update`, a difference between two sets of them."""
        new = {path: np.asarray(leaf) for path, leaf in leaves.items()}
        if self.inputs and self.first.kernel is not None:
            kernel = new[self.first.kernel].astype(np.float64)
            matrix, offset = self.inputs
            if kernel.ndim > 2:  # A convolution, on images that are scaled as a whole.
                folded, shift = matrix[0, 0] * kernel, offset[0] * kernel.sum((0, 1, 2))
            else:
                folded, shift = matrix @ kernel, offset @ kernel
            new[self.first.kernel] = folded
            if self.first.bias is not None:
                new[self.first.bias] = new[self.first.bias] + shift
        factor, shift = self.outputs
        if self.last.kernel is not None:
            new[self.last.kernel] = factor * new[self.last.kernel]
        if self.last.bias is not None:
            new[self.last.bias] = factor * new[self.last.bias] + shift * (not is_update)
        return {
            path: np.asarray(self.picked(path, leaf)).astype(leaves[path].dtype, copy=False)
            for path, leaf in new.items()
        }

    def picked(self, path: str, leaf: np.ndarray) -> np.ndarray:
        """The entries of a leaf that stay."""
        return _take(leaf, *self.picks[path]) if path in self.picks else leaf

    def tree(self, tree: trees.PyTree, is_update: bool = False) -> trees.PyTree:
        """`apply`, for a tree like the parameters."""
        return trees.replace(tree, self.apply(trees.flatten(tree), is_update))

    def state(self, state: ServerState) -> ServerState:
        """The server optimizer's moments only lose entries: a variance must not be mixed."""
        like: Any = jax.tree.structure(state.params)

        def is_moment(node: Any) -> bool:
            return like == jax.tree.structure(node)

        def picked(path: str, leaf: np.ndarray) -> np.ndarray:
            if self.inputs and path == self.first.kernel and leaf.ndim <= 2:
                sources = abs(self.inputs.matrix).argmax(axis=1)
                leaf = _take(leaf, 0, np.asarray(sources).ravel())
            return self.picked(path, leaf)

        host = jax.device_get(state)
        opt_state = jax.tree.map(
            lambda node: trees.map_named(picked, node) if is_moment(node) else node,
            host.opt_state,
            is_leaf=is_moment,
        )
        params, opt_state = jax.device_put((self.tree(host.params), opt_state))
        return state._replace(params=params, opt_state=opt_state)

    def record(self, record: RoundRecord, is_exact: bool) -> RoundRecord:
        """Unless `is_exact`, clients would have stepped a little otherwise on the new inputs."""
        totals = record.totals
        totals = totals._replace(
            updates=self.tree(totals.updates, is_update=True),
            row_counts={path: self.picked(path, own) for path, own in totals.row_counts.items()},
        )
        return record._replace(
            params=self.tree(record.params),
            totals=totals,
            updates=record.updates and self._updates(record.updates, record),
            estimated=record.estimated or not is_exact,
            opt_state=None,
        )

    def _updates(self, updates: ClientUpdates, record: RoundRecord) -> ClientUpdates:
        dense = {path: own for path, own in updates.values.items() if path not in updates.rows}
        each = [self.apply(trees.nth(dense, at), True) for at in range(len(record.cohort))]
        like = self.apply(trees.flatten(record.totals.updates))
        values = {
            path: np.array([one[path] for one in each], own.dtype).reshape(-1, *like[path].shape)
            for path, own in dense.items()
        }
        rows = {}
        for path, touched in updates.rows.items():
            old = self.picks[path][1]
            new = np.full(len(record.totals.row_counts[path]), -1)
            new[old[old >= 0]] = np.flatnonzero(old >= 0)
            stays = new[touched[:, 1]] >= 0
            rows[path] = np.stack([touched[:, 0], new[touched[:, 1]]], 1)[stays]
            values[path] = updates.values[path][stays]
        return ClientUpdates(values, rows)


def carry_over(old: Fitted, new: Fitted, state: ServerState, raw: Examples) -> Refit | None:
    """The conversion that best keeps the outputs, or `None` if the model's layers allow none.

    Args:
        old: The retained clients under the encoder that the model was trained with.
        new: The same under the encoder that was fitted to them alone.
        state: A state of the old model.
        raw: The examples of `old` and `new` before they were encoded.
    """
    before: Any = old.members.encoder
    after: Any = new.members.encoder
    leaves = trees.flatten(jax.device_get(state.params))
    like = jax.eval_shape(new.members.model.init_fn, jax.random.key(0))
    shapes = {path: leaf.shape for path, leaf in trees.flatten(like).items()}
    picks = _picks(before, after, leaves, shapes)
    if picks is None:
        return None
    inputs = _input_map(before, after, raw)
    if state.selectors and (picks or (inputs and len(set(inputs.matrix.shape)) > 1)):
        return None  # A selector has an entry for each input and class.
    (mean, scale), (new_mean, new_scale) = (
        (getattr(one, "mean", 0.0), getattr(one, "scale", 1.0)) for one in (before, after)
    )
    outputs = scale / new_scale, (mean - new_mean) / new_scale
    if not picks and not inputs and outputs == (1, 0):
        return Refit(new.members)

    def outputs_of(one: Fitted, params: trees.PyTree) -> np.ndarray:
        return evaluate(one.members.model, params, state.stats, *one.examples)[0]

    wanted = outputs_of(old, state.params)
    if getattr(after, "classes", None):
        wanted = wanted[:, _positions(before.classes, after.classes)]
    wanted = wanted[..., : getattr(after, "length", None)]
    first_layers = _first_layers(leaves, inputs) if inputs else [_Layer()]
    last_layers = _last_layers(leaves) if outputs != (1, 0) else [_Layer()]
    tried = []
    for first, last in itertools.product(first_layers, last_layers):
        fold = _Fold(picks, inputs, first, outputs, last)
        params = fold.apply(leaves)
        if {path: leaf.shape for path, leaf in params.items()} == shapes:
            found = outputs_of(new, trees.replace(state.params, params))
            error = np.sqrt(np.mean((found - wanted) ** 2)) / (wanted.std() or 1)
            tried.append((float(np.nan_to_num(error, nan=math.inf)), fold))
    if all(error > _MOST_ERROR for error, _ in tried):
        return None
    error, fold = min(tried, key=lambda one: one[0])
    is_exact = not isinstance(after, ArrayEncoder) and outputs[0] == 1
    return Refit(new.members, fold.state, lambda record: fold.record(record, is_exact), error)


def _picks(
    before: Any, after: Any, leaves: Leaves, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[int, np.ndarray]] | None:
    """The entries that stay: rows of tables, outputs for classes, or positions in a text."""
    if leaves.keys() != shapes.keys() or before.task != after.task:
        return None
    if isinstance(after, RatingsEncoder):
        known = dict(before.vocabularies)
        # Row 0 stands for every value that is not in the vocabulary.
        return {
            f"embeddings/{field}": (0, _positions((None, *known[field]), (None, *values)))
            for field, values in after.vocabularies
        }
    changed = {path: leaf.shape for path, leaf in leaves.items() if leaf.shape != shapes[path]}
    if not isinstance(after, ArrayEncoder):
        if after.length > before.length:
            return None
        return {path: (0, np.arange(shapes[path][0])) for path in changed}
    if before.classes == after.classes:
        return {}
    kept = _positions(before.classes, after.classes or ())
    if (kept < 0).any():
        return None
    sizes = len(before.classes), len(kept)
    return {
        path: (-1, kept) for path, old in changed.items() if (old[-1], shapes[path][-1]) == sizes
    }


def _input_map(before: Encoder, after: Encoder, raw: Examples) -> _Affine | None:
    """The old inputs in terms of the new ones, or `None` if they are the same."""
    if not isinstance(before, ArrayEncoder) or not isinstance(after, ArrayEncoder):
        return None
    if all(getattr(before, key) == getattr(after, key) for key in ("schema", "shift", "divisor")):
        return None
    (shift, divisor), (new_shift, new_divisor) = (
        (np.array(one.shift or [0.0]), np.array(one.divisor or [1.0])) for one in (before, after)
    )
    if before.schema is None or after.schema is None:
        ones = np.ones(math.prod(before.input_shape))
        matrix = sparse.diags_array(ones * new_divisor / divisor, format="csr")
        return _Affine(matrix, ones * (new_shift - shift) / divisor)
    table = raw.inputs.table.lenient()
    pairs = zip(before.schema.columns, after.schema.columns, strict=True)
    matrices, offsets = zip(*(_column_map(*pair, table) for pair in pairs), strict=True)
    matrix = sparse.block_diag(matrices, format="csr") * (new_divisor[0] / divisor[0])
    return _Affine(sparse.csr_array(matrix), np.concatenate(offsets) / divisor[0])


def _column_map(old: Feature, new: Feature, table: TextTable) -> _Affine:
    """Exact, unless the column's type or its compression of heavy tails has changed."""
    matrix, offset = sparse.lil_array((new.width, old.width)), np.zeros(old.width)
    if old.has_gaps and new.has_gaps:
        matrix[-1, -1] = 1
    if old.categories is not None and new.categories is not None:
        positions = _positions(old.categories, new.categories)
        matrix[np.flatnonzero(positions >= 0), positions[positions >= 0]] = 1
    elif old._replace(mean=new.mean, scale=new.scale, has_gaps=new.has_gaps) == new:
        own = np.arange(new.width - new.has_gaps)
        matrix[own, own] = 1
        matrix[0, 0], offset[0] = new.scale / old.scale, (new.mean - old.mean) / old.scale
        if new.has_gaps:  # A missing value is 0 under both scales.
            matrix[-1, 0] = -offset[0]
    else:
        encoded = [np.zeros((len(table), one.width)) for one in (old, new)]
        for column, inputs in zip((old, new), encoded, strict=True):
            if column.width:
                column.encode(table, inputs)
        solution = np.linalg.lstsq(np.column_stack([encoded[1], np.ones(len(table))]), encoded[0])[
            0
        ]
        return _Affine(sparse.coo_array(solution[:-1]), solution[-1])
    return _Affine(matrix.tocoo(), offset)


def _first_layers(leaves: Leaves, inputs: _Affine) -> Iterator[_Layer]:
    is_uniform = np.ptp(inputs.offset) == 0 and np.ptp(inputs.matrix.diagonal()) == 0
    for path, kernel in leaves.items():
        is_dense = kernel.ndim in (1, 2) and len(kernel) == len(inputs.offset)
        if is_dense or (kernel.ndim == 4 and is_uniform):
            shape = kernel.shape[1:] if is_dense else kernel.shape[-1:]
            biases = [other for other in _siblings(path, leaves) if leaves[other].shape == shape]
            yield from [_Layer(path, bias) for bias in biases] or [_Layer(path)]


def _last_layers(leaves: Leaves) -> Iterator[_Layer]:
    for path, bias in leaves.items():
        if bias.size == 1 and bias.ndim < 2:
            kernels = [
                one for one in _siblings(path, leaves) if leaves[one].shape[1:] == bias.shape
            ]
            yield from [_Layer(kernel, path) for kernel in kernels] or [_Layer(bias=path)]


def _siblings(path: str, leaves: Leaves) -> list[str]:
    parent = path.rpartition("/")[0]
    return [other for other in leaves if other != path and other.rpartition("/")[0] == parent]


def _positions(old: Sequence[Any], new: Sequence[Any]) -> np.ndarray:
    """Where each new value stands among the old ones, or -1."""
    known = {value: at for at, value in enumerate(old)}
    return np.array([known.get(value, -1) for value in new], int)


def _take(leaf: np.ndarray, axis: int, positions: np.ndarray) -> np.ndarray:
    taken = np.take(leaf, positions, axis)
    np.moveaxis(taken, axis, 0)[positions < 0] = 0
    return taken
