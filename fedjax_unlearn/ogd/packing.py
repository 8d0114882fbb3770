"""An optimizer's state as flat arrays that record its structure, for Orbax or any other format."""

import ast
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn.ogd import factors, gradients, jacobian, protection, unstored
from fedjax_unlearn.ogd.gradients import ProtectedOutputs
from fedjax_unlearn.ogd.jacobian import Jacobian
from fedjax_unlearn.ogd.layout import ApplyFn, PyTree

_FORMS = {
    form.__name__: form
    for form in (factors.Dense, factors.Outer, factors.Lookup, factors.Zero, jacobian.Replayed)
}


def pack(state: PyTree) -> dict[str, Any]:
    """Turns a state into a flat dictionary of arrays, which `unpack` turns back.

    The state of `project_examples` grows with each call that protects, so a fresh state is no
    target for a checkpoint. The packed state needs no target.

    Args:
        state: Any pytree that holds bases, such as an optimizer's state.

    Examples:
        >>> tx, params = unstored.project_examples(lambda w, x: x @ w, 4), jnp.ones(2)
        >>> state = protection.protect_examples(tx.init(params), params, jnp.eye(1, 2))
        >>> tx.update(params, unpack(pack(state), tx.init(params), params))[0].tolist()
        [0.0, 1.0]
    """
    spans = [
        [_describe(one) for one in protection.unboxed(node).span.jacobians]
        for node in jax.tree.leaves(state, is_leaf=_grows)
        if _grows(node)
    ]
    arrays = {f"leaf_{at}": leaf for at, leaf in enumerate(jax.tree.leaves(state))}
    return arrays | {"spans": np.frombuffer(repr(spans).encode(), np.uint8)}


def unpack(
    packed: Mapping[str, Any], fresh: PyTree, params: PyTree, *, apply_fns: Sequence[ApplyFn] = ()
) -> PyTree:
    """Rebuilds the state that `pack` was given.

    Args:
        packed: What `pack` gave, or what a checkpointer restores of it with no target.
        fresh: The state as the same optimizer's `init` makes it.
        params: Any parameters of the model. Only their structure is read.
        apply_fns: Any function that `protect_examples` was given in place of the transform's own.
            It is found by its name.

    Examples:
        >>> import io
        >>> tx, params = unstored.project_examples(lambda w, x: x @ w, 4), jnp.ones(2)
        >>> state = protection.protect_examples(tx.init(params), params, jnp.eye(1, 2))
        >>> file = io.BytesIO()
        >>> np.savez(file, **pack(state))
        >>> restored = unpack(np.load(io.BytesIO(file.getvalue())), tx.init(params), params)
        >>> tx.update(params, restored)[0].tolist()
        [0.0, 1.0]
    """
    spans = ast.literal_eval(np.asarray(packed["spans"], np.uint8).tobytes().decode())
    nodes, structure = jax.tree.flatten(fresh, is_leaf=_grows)
    growing = [at for at, node in enumerate(nodes) if _grows(node)]
    for at, span in zip(growing, spans, strict=False):
        bare = protection.unboxed(nodes[at])
        functions = [bare.settings.apply_fn, *apply_fns]
        jacobians = tuple(_skeleton(one, params, functions) for one in span)
        grown = unstored.Span(jacobians, _ANY if span else None, bare.span.layout)
        nodes[at] = protection.boxed_like(nodes[at], bare._replace(span=grown))
    like, structure = jax.tree.flatten(jax.tree.unflatten(structure, nodes))
    leaves = [jnp.asarray(packed[f"leaf_{at}"]) for at in range(len(packed) - 1)]
    fits = (len(spans), len(leaves)) == (len(growing), len(like)) and all(
        old is _ANY or jnp.shape(old) == new.shape for old, new in zip(like, leaves, strict=True)
    )
    if not fits:
        raise ValueError("That was packed from the state of another optimizer, or another model.")
    return jax.tree.unflatten(structure, leaves)


# Stands for an array of any shape.
_ANY: Any = object()


def _grows(node: Any) -> bool:
    is_unstored = isinstance(node, unstored.ProjectExamplesState)
    return is_unstored and isinstance(node.span, unstored.Span)


def _describe(jac: Jacobian) -> dict[str, Any]:
    """What a Jacobian holds besides arrays, as Python literals."""
    note: dict[str, Any] = {
        "columns": [type(one).__name__ for one in jac.columns],
        "has_params": bool(jac.params),
        "positions": jac.positions,
        "sizes": jac.sizes,
    }
    if jac.outputs is None:
        return note
    apply_fn: Any = jac.outputs.apply_fn
    inputs = repr(jax.tree.map(lambda leaf: 0, jac.outputs.inputs))
    try:
        note["inputs"] = ast.literal_eval(inputs)
    except (SyntaxError, ValueError):
        raise ValueError(
            f"Protected inputs can be packed if they are in dicts, lists and tuples, not {inputs}."
        ) from None
    is_masked = apply_fn.func is gradients.at_positions
    name = _name(apply_fn.args[0] if is_masked else apply_fn)
    return note | {"function": name, "is_masked": is_masked, "reduction": jac.outputs.reduction}


def _skeleton(note: Mapping[str, Any], params: PyTree, functions: Sequence[ApplyFn]) -> Jacobian:
    """The Jacobian that was described, with a placeholder for each array."""

    def blank(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: _ANY, tree)

    forms = [_FORMS[name] for name in note["columns"]]
    jac = Jacobian(
        columns=tuple(form(*[_ANY] * len(form._fields)) for form in forms),
        valid=_ANY,
        outputs=None,
        params=tuple(jax.tree.leaves(params)) if note["has_params"] else (),
        structure=jax.tree.structure(params if note["positions"] else ()),
        positions=note["positions"],
        sizes=note["sizes"],
    )
    if "function" not in note:
        return jac
    named = [one for one in functions if _name(one) == note["function"]]
    if len(named) != 1:
        raise ValueError(
            f"Examples were protected with {note['function']}, and {len(named)} functions have "
            "that name here. Pass it in `apply_fns`, and give each function a name of its own."
        )
    apply_fn = gradients.as_partial(named[0])
    if note["is_masked"]:
        apply_fn = jax.tree_util.Partial(gradients.at_positions, apply_fn)
    outputs = ProtectedOutputs(apply_fn, note["inputs"], _ANY, note["reduction"])
    return dataclasses.replace(jac, outputs=blank(outputs))


def _name(fn: Callable[..., Any]) -> str:
    fn = getattr(fn, "func", fn)
    return _name(fn) if hasattr(fn, "func") else getattr(fn, "__qualname__", type(fn).__qualname__)
