"""Keeps OGD bases out of per-client optimizer state, where each client would get a copy."""

import jax
import optax

from fedjax_unlearn import ogd
from fedjax_unlearn._internal.trees import PyTree


def only_bases(opt_state: optax.OptState) -> list[PyTree]:
    """The bases in an optimizer's state, in order."""
    nodes = jax.tree.leaves(opt_state, is_leaf=ogd.is_basis)
    return [node for node in nodes if ogd.is_basis(node)]


def without_bases(opt_state: optax.OptState) -> list[jax.Array]:
    """The other leaves of an optimizer's state, in order."""
    nodes = jax.tree.leaves(opt_state, is_leaf=ogd.is_basis)
    return [node for node in nodes if not ogd.is_basis(node)]


def with_bases(like: optax.OptState, rest: list[jax.Array], bases: list[PyTree]) -> optax.OptState:
    """Joins the two halves into a state with the structure of `like`."""
    others, found = iter(rest), iter(bases)
    return jax.tree.map(
        lambda node: next(found if ogd.is_basis(node) else others), like, is_leaf=ogd.is_basis
    )
