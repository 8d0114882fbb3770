"""Filling, reading and emptying a basis, wherever it sits in an optimizer's state."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from fedjax_unlearn.ogd import models, stored, unstored
from fedjax_unlearn.ogd.gradients import examples_by_position, outputs_to_protect
from fedjax_unlearn.ogd.layout import ApplyFn, PyTree, leading_size, locate, select

# The module that handles each kind of state.
_KINDS: dict[type, Any] = {stored.ProjectState: stored, unstored.ProjectExamplesState: unstored}


class BasisInfo(NamedTuple):
    """What a basis holds.

    Attributes:
        rank: The dimension of the protected span.
        num_dropped: Directions that were offered and are not protected, because there was no
            room or they were not finite. Zero and dependent directions are protected.
        num_nonfinite: Those of the dropped that held NaN or infinity.
        capacity: The most directions that fit.
    """

    rank: jax.Array
    num_dropped: jax.Array
    num_nonfinite: jax.Array
    capacity: int


def is_basis(node: Any) -> bool:
    """Whether a node is the state of `project` or `project_examples`; an `is_leaf` for trees.

    Args:
        node: Any part of a pytree.

    Examples:
        >>> state = stored.project(1).init(jax.numpy.zeros(2))
        >>> is_basis(state), is_basis((state,))
        (True, False)
    """
    return type(node) in _KINDS


def _find(nodes: list, name: str | None) -> int:
    """The position of the one basis that `name` means."""
    names = {i: node.settings.name for i, node in enumerate(nodes) if is_basis(node)}
    if not names:
        raise ValueError(
            "This state holds no basis. Put `ogd.project` or `ogd.project_examples` last in the "
            "optimizer's chain, and pass the state that its `init` returns."
        )
    matches = [i for i, found in names.items() if name in (None, found)]
    if not matches:
        raise ValueError(f"No basis is named {name!r}; the names are {list(names.values())}.")
    if len(matches) > 1:
        raise ValueError(
            f"This state holds several bases, named {list(names.values())}. Give each transform "
            "its own `name=`, and pass the one you mean."
        )
    return matches[0]


def _map_own_arrays(fn: Callable[[Any], Any], node: Any, box: Any) -> Any:
    """Maps over a basis's arrays, or boxes of them, except those shaped like the parameters."""
    own = {field: value for field, value in node._asdict().items() if field != "basis"}
    return node._replace(**jax.tree.map(fn, own, is_leaf=lambda x: jax.tree.structure(x) == box))


def unboxed(node: Any) -> Any:
    """Returns a basis with plain arrays, since `nnx.Optimizer` puts each array in a variable.

    Args:
        node: The state of `project` or `project_examples`.
    """
    return _map_own_arrays(lambda x: jax.tree.leaves(x)[0], node, jax.tree.structure(node.rank))


def boxed_like(old: Any, new: Any) -> Any:
    """Undoes `unboxed`.

    Args:
        old: The basis as it was found, whose kind of variable is reused.
        new: A basis with plain arrays.
    """
    box = jax.tree.structure(old.rank)
    return _map_own_arrays(lambda x: jax.tree.unflatten(box, [x]), new, box)


def _edit(state: PyTree, name: str | None, edit_fn: Callable[[Any, Any], Any]) -> PyTree:
    """Replaces the named basis by `edit_fn(its module, basis)`."""
    nodes, structure = jax.tree.flatten(state, is_leaf=is_basis)
    position = _find(nodes, name)
    old = nodes[position]
    before = unboxed(old)
    after = edit_fn(_KINDS[type(old)], before)
    _warn_of_dropped(before, after)
    nodes[position] = boxed_like(old, after)
    return jax.tree.unflatten(structure, nodes)


def _warn_of_dropped(before: Any, after: Any) -> None:
    """Warns if a call left directions unprotected. Under `jit` only `info` can tell."""
    counts = before.num_dropped, before.num_nonfinite, after.num_dropped, after.num_nonfinite
    if any(isinstance(count, jax.core.Tracer) for count in counts):
        return
    if after.num_dropped <= before.num_dropped:
        return
    num_nonfinite = int(after.num_nonfinite) - int(before.num_nonfinite)
    num_unplaced = int(after.num_dropped) - int(before.num_dropped) - num_nonfinite
    if num_nonfinite > 0:
        message = f"{num_nonfinite} of the directions hold NaN or infinity, and are not protected."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    # A basis that compresses was asked to lose its weakest directions.
    is_compressing = getattr(after, "moments", None) is not None
    if num_unplaced > 0 and not is_compressing:
        message = (
            f"The basis is full at its capacity of {after.settings.capacity}, so {num_unplaced} of "
            "the directions are not protected. Raise `capacity`, protect fewer examples, or use "
            '`ogd.project(capacity, when_full="compress")`.'
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def protect(state: PyTree, directions: PyTree, *, name: str | None = None) -> PyTree:
    """Adds directions to the span that later updates must stay out of. It can be jitted.

    Args:
        state: Any pytree that holds a basis, such as an optimizer's state.
        directions: Like the parameters, with leaves `[n, ...]`; see `output_gradients`. They
            need not be independent or of like scale. A basis under a mask takes its own leaves.
        name: Which basis, if there are several.

    Returns:
        `state` with the larger span. Directions that do not fit or are not finite are dropped
        with a `RuntimeWarning`; under `jit`, read `info` to learn of them.

    Examples:
        >>> tx, ones = stored.project(1), jax.numpy.ones(2)
        >>> state = protect(tx.init(ones), jax.numpy.eye(1, 2))
        >>> tx.update(ones, state)[0].tolist()
        [0.0, 1.0]
    """

    def add(kind: Any, node: Any) -> Any:
        leaves = select(kind.layout(node), directions, "directions", leading_axes=1)
        if not leaves or leading_size(leaves, "directions") == 0:
            return node
        return kind.add_directions(node, leaves)

    return _edit(state, name, add)


def protect_examples(
    state: PyTree,
    params: PyTree,
    inputs: PyTree,
    labels: Any = None,
    variant: str = "gtl",
    *,
    mask: Any = None,
    apply_fn: ApplyFn | None = None,
    name: str | None = None,
) -> PyTree:
    """Protects a model's outputs on some examples, without forming all their gradients.

    It has the effect of `protect` on `output_gradients`, for either transform. Calls at
    different parameters add up to one joint span.

    Args:
        state: Any pytree that holds a basis.
        params: Where to take the gradients; the whole tree, also under a mask.
        inputs: An array or a pytree, with leaves `[n, ...]`.
        labels: `[n]` class indices, if the variant needs them.
        variant: One of `VARIANTS`.
        mask: `[n]` or, along a sequence, `[n, length]`; see `output_gradients`.
        apply_fn: The model for these examples, by default that of `project_examples`. Bind
            arrays to it with `jax.tree_util.Partial`, and new values need no new compile.
        name: Which basis, if there are several.

    Returns:
        `state` with the larger span.

    Examples:
        >>> tx, params = unstored.project_examples(lambda w, x: x @ w, 4), jax.numpy.ones(2)
        >>> state = protect_examples(tx.init(params), params, jax.numpy.eye(1, 2))
        >>> tx.update(params, state)[0].tolist()
        [0.0, 1.0]
    """

    def add(kind: Any, node: Any) -> Any:
        model_fn = node.settings.apply_fn if apply_fn is None else apply_fn
        if model_fn is None:
            raise ValueError("`ogd.project` does not know the model. Pass `apply_fn=`.")
        if apply_fn is None and getattr(model_fn, "func", None) is models.evaluate_module:
            raise ValueError(
                "This transform was built from an NNX module, whose running statistics may have "
                "changed since. Use `ogd.protect_nnx`, or pass the module as `apply_fn=`."
            )
        covered = locate(kind.layout(node), params, "parameters")
        examples = examples_by_position(model_fn, params, inputs, labels, mask)
        outputs = outputs_to_protect(*examples, variant)
        return kind.add_outputs(node, outputs, params) if covered and len(outputs) else node

    return _edit(state, name, add)


def protect_nnx(
    optimizer: Any,
    model: Any,
    inputs: PyTree,
    labels: Any = None,
    variant: str = "gtl",
    *,
    mask: Any = None,
    name: str | None = None,
    freeze_statistics: bool = True,
) -> None:
    """Protects an NNX module's evaluation-mode outputs on some examples, in place.

    The module may be in any mode, and may have Dropout and BatchNorm. No projection can hold the
    outputs still while BatchNorm's running statistics drift towards a later task, so this also
    freezes the statistics. Dropout stays as it is, and BatchNorm's scale and bias still learn.

    Args:
        optimizer: An `nnx.Optimizer` whose chain ends in `project(capacity)` or in
            `project_examples(model, capacity)`.
        model: An `nnx.Module`, for which `model(inputs)` is `[n, classes]` or `[n]`.
        inputs: An array or a pytree, with leaves `[n, ...]`.
        labels: `[n]` class indices, if the variant needs them.
        variant: One of `VARIANTS`.
        mask: `[n]` or, along a sequence, `[n, length]`; see `output_gradients`.
        name: Which basis, if there are several.
        freeze_statistics: Whether to set `use_running_average=True` and `momentum=1.0` on each
            `nnx.BatchNorm`. The statistics then stay fixed even after `model.train()`, but that
            call makes the next task train on batch statistics that evaluation does not use, so
            follow it with `model.set_attributes(use_running_average=True)`. A checkpoint does not
            hold these settings. Pass False if you keep statistics for each task yourself.

    Examples:
        >>> import optax
        >>> from flax import nnx
        >>> from fedjax_unlearn import ogd
        >>> rngs = nnx.Rngs(0)
        >>> norm, dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        >>> model = nnx.Sequential(norm, dropout, nnx.Linear(8, 2, rngs=rngs))
        >>> old, new = jax.random.normal(jax.random.key(0), (2, 4, 8))
        >>> tx = optax.chain(optax.sgd(0.01), ogd.project_examples(model, capacity=8))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> ogd.protect_nnx(optimizer, model, old, variant="all")

        A step on the new examples now leaves the outputs on the old ones where they were.

        >>> before = nnx.clone(model)
        >>> _ = optimizer.update(model, nnx.grad(lambda model: (model(new) ** 2).mean())(model))
        >>> _ = model.eval(), before.eval()
        >>> bool(abs(model(old) - before(old)).max() < 1e-3 < abs(model(new) - before(new)).max())
        True
    """
    if not models.is_nnx_module(model) or not hasattr(optimizer, "opt_state"):
        raise TypeError(
            f"Expected an nnx.Optimizer and an nnx.Module, not {type(optimizer).__name__} and "
            f"{type(model).__name__}. For other models, use `ogd.protect_examples`."
        )
    apply_fn, params = models.split_nnx(model)
    optimizer.opt_state = protect_examples(
        optimizer.opt_state,
        params,
        inputs,
        labels,
        variant,
        mask=mask,
        apply_fn=apply_fn,
        name=name,
    )
    if freeze_statistics:
        models.freeze_statistics(model)


def info(state: PyTree, *, name: str | None = None) -> BasisInfo:
    """Reports a basis's `rank`, `num_dropped`, `num_nonfinite` and `capacity`, all scalars.

    Args:
        state: Any pytree that holds a basis.
        name: Which basis, if there are several.

    Examples:
        >>> found = info(stored.project(1).init(jax.numpy.zeros(2)))
        >>> int(found.rank), found.capacity
        (0, 1)
    """
    nodes = jax.tree.leaves(state, is_leaf=is_basis)
    node = unboxed(nodes[_find(nodes, name)])
    return BasisInfo(node.rank, node.num_dropped, node.num_nonfinite, node.settings.capacity)


def clear(state: PyTree, *, name: str | None = None) -> PyTree:
    """Empties a basis and its counts, and leaves the rest of `state` as it is.

    Args:
        state: Any pytree that holds a basis.
        name: Which basis, if there are several.

    Examples:
        >>> state = protect(stored.project(1).init(jax.numpy.zeros(2)), jax.numpy.eye(1, 2))
        >>> int(info(state).rank), int(info(clear(state)).rank)
        (1, 0)
    """
    return _edit(state, name, lambda kind, node: kind.emptied(node))
