"""NoT: negates the first layer's weights, and lets the retained clients train the model back."""

import fnmatch

import jax
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model, ServerState
from fedjax_unlearn.unlearning.methods import recovery
from fedjax_unlearn.unlearning.protocol import Method, Request, factory


@factory
def negate(layer: str | None = None, recovery_rounds: int = recovery.ROUNDS) -> Method:
    """Multiplies the first layer's weights by −1, and then trains on the retained clients.

    Khalil et al., "NoT: Federated Unlearning via Weight Negation": `W₁ ← −W₁`. It needs neither a
    history nor the leavers' examples. We know of no code by its authors, and leave the bias alone,
    as Mora's version does. The first layer is the first trained matrix, kernel or embedding table
    that the forward pass uses.

    Args:
        layer: A glob for the paths of the leaves to negate; the first layer if not given.
        recovery_rounds: Rounds of the retained clients that follow.

    Examples:
        >>> negate(layer="Dense_1/kernel").needs_leavers
        False
    """
    recovery.require_rounds(recovery_rounds)

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        leaves = trees.flatten(jax.device_get(state.params))
        if layer is None:
            inputs, _ = request.retained.clients.read(np.zeros(1, int))
            paths = [first_layer(request.model, state.params, state.stats, inputs)]
        elif not (paths := fnmatch.filter(leaves, layer)):
            raise InputError(
                f"`negate_layer={layer}` matches no trained parameter. They are "
                f"{name_some(leaves)}."
            )
        params = trees.replace(state.params, {path: -leaves[path] for path in paths})
        return recovery.recover(state._replace(params=params), request, recovery_rounds), {}

    return Method(remove)


def first_layer(model: Model, params: PyTree, stats: PyTree, inputs: PyTree) -> str:
    """The path of the first matrix that the forward pass uses or, without any, the first leaf.

    A tree's own order is that of the names, in which LeNet's dense layers precede its convolutions.
    """
    jaxpr, leaves = _forward.trace(params, model, stats, inputs).jaxpr.jaxpr, trees.flatten(params)
    paths = dict(zip(map(id, jaxpr.invars), leaves, strict=False))
    used = [paths[id(one)] for eqn in jaxpr.eqns for one in eqn.invars if id(one) in paths]
    return min([*used, *leaves], key=lambda path: leaves[path].ndim < 2)


@jax.jit
def _forward(params: PyTree, model: Model, stats: PyTree, inputs: PyTree) -> jax.Array:
    return model.bind(stats)(params, inputs)
