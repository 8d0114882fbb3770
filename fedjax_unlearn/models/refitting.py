"""Carries a trained model over to an encoder that was fitted again, without the leavers.

An approximate removal moves the parameters, but the encoder still names the categories, classes and
items that only the leavers had, and its scales are statistics of their rows. The new encoder's
inputs are an affine map of the old one's, so the first layer can absorb the difference:

    x = x' M + b    gives    x K + c = x' (M K) + (b K + c)

Likewise the last layer absorbs a regression's new mean and scale, and tables lose some rows. Which
leaves are those layers is found by trying each pair that has the right shapes, so a user's own
model works too. What differs between kinds of data is asked of the new `kinds.Encoder`.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.federated.backend import Refit
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.federated.records import ClientUpdates, RoundRecord

# A conversion that moves the outputs by more than this share of their spread would be damage.
_MOST_ERROR = 0.25
Leaves = dict[str, np.ndarray]
Shapes = Mapping[str, tuple[int, ...]]
Picks = dict[str, tuple[int, np.ndarray]]
"""By a parameter's path: an axis, and the old position of each entry that stays, or -1 for zero."""


class Affine(NamedTuple):
    """An old encoder's inputs in terms of a new encoder's: `old = new @ matrix + offset`."""

    matrix: Any
    offset: np.ndarray


class Fitted(NamedTuple):
    """A backend of the retained clients, with its `encoder`; and some examples, encoded by it."""

    backend: Any
    examples: tuple[Any, np.ndarray]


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

    picks: Picks
    inputs: Affine | None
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
                folded = matrix[0, 0] * kernel
                shift = offset[0] * kernel.sum((0, 1, 2))
            else:
                folded = matrix @ kernel
                shift = offset @ kernel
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


def carry_over(old: Fitted, new: Fitted, state: ServerState, raw: Any) -> Refit | None:
    """The conversion that best keeps the outputs, or `None` if the model's layers allow none.

    Args:
        old: The retained clients under the encoder that the model was trained with.
        new: The same under the encoder that was fitted to them alone.
        state: A state of the old model.
        raw: The examples of `old` and `new` before they were encoded.
    """
    before = old.backend.encoder
    after = new.backend.encoder
    leaves = trees.flatten(jax.device_get(state.params))
    like = jax.eval_shape(new.backend.model.init_fn, jax.random.key(0))
    shapes = {path: leaf.shape for path, leaf in trees.flatten(like).items()}
    if leaves.keys() != shapes.keys() or before.task != after.task:
        return None
    picks = after.kept_entries(before, {path: x.shape for path, x in leaves.items()}, shapes)
    if picks is None:
        return None
    inputs = after.input_map(before, raw)
    if state.selectors and (picks or (inputs and len(set(inputs.matrix.shape)) > 1)):
        return None  # A selector has an entry for each input and class.
    outputs = before.scale / after.scale, (before.mean - after.mean) / after.scale
    if not picks and not inputs and outputs == (1, 0):
        return Refit(new.backend)

    def outputs_of(one: Fitted, params: trees.PyTree) -> np.ndarray:
        return evaluate(one.backend.model, params, state.stats, *one.examples)[0]

    wanted = after.kept_outputs(before, outputs_of(old, state.params))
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
    is_exact = after.refits_exactly and outputs[0] == 1

    def update_fn(update: np.ndarray) -> np.ndarray:
        return trees.ravel(fold.tree(trees.unravel(update, state.params), is_update=True))

    return Refit(new.backend, fold.state, lambda one: fold.record(one, is_exact), update_fn, error)


def positions(old: Sequence[Any], new: Sequence[Any]) -> np.ndarray:
    """Finds each new value among the old values, as `[len(new)]` positions or -1.

    Args:
        old: The values to search.
        new: The values to find.
    """
    known = {value: at for at, value in enumerate(old)}
    return np.array([known.get(value, -1) for value in new], int)


def _first_layers(leaves: Leaves, inputs: Affine) -> Iterator[_Layer]:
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


def _take(leaf: np.ndarray, axis: int, positions: np.ndarray) -> np.ndarray:
    taken = np.take(leaf, positions, axis)
    np.moveaxis(taken, axis, 0)[positions < 0] = 0
    return taken
