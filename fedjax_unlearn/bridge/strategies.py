"""The optax twins of Flower's strategies, and how a strategy takes its twin's state back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flwr.app import ArrayRecord
from flwr.serverapp import strategy as flower

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree

_KNOWN = ("FedAvg", "FedProx", "FedAvgM", "FedAdam", "FedYogi", "FedAdagrad")


class Twin(NamedTuple):
    """What a recorder needs to know of a strategy.

    Attributes:
        tx: The optax transform that makes the same step, or `None` for FedAvg.
        restore_fn: `(strategy, arrays, opt_state)`. It gives the strategy the recorded state, after
            a restart or a request.
        obstacle: Why the strategy cannot be recorded, if it cannot.
    """

    tx: optax.GradientTransformation | None = None
    restore_fn: Callable[[Any, ArrayRecord, PyTree], None] = lambda *_: None
    obstacle: str | None = None

    def require_modelled(self) -> None:
        """Refuses a strategy whose rounds no removal could follow."""
        if self.obstacle:
            raise InputError(self.obstacle)


class _Moments(NamedTuple):
    """The rounds done, and Flower's `m_t` and `v_t`."""

    count: Any
    first: PyTree
    second: PyTree


def twin_of(strategy: Any, given: optax.GradientTransformation | None) -> Twin:
    """Finds the twin of a strategy, by the nearest of Flower's own classes that it derives from.

    Args:
        strategy: A Flower strategy.
        given: The user's own twin, or `None`.
    """
    theirs = (own for own in type(strategy).__mro__ if own.__module__.startswith("flwr."))
    name = next(theirs, type(None)).__name__
    if name not in _KNOWN:
        return Twin(
            obstacle=f"{type(strategy).__name__} cannot be recorded, since no removal could follow "
            f"its rounds. Use one of {', '.join(_KNOWN)}."
        )
    if given is not None:
        restore_fn = getattr(type(strategy), "restore", None)
        if restore_fn is None and jax.tree.leaves(given.init(np.zeros(1))):
            return Twin(
                given,
                obstacle="The strategy's own state would bring a leaver back. Give it a method "
                "restore(arrays, opt_state), which takes over the state of `server_optimizer`.",
            )
        return Twin(given, restore_fn) if restore_fn else Twin(given)
    if isinstance(strategy, flower.FedAvgM) and strategy.server_opt:
        tx = optax.sgd(strategy.server_learning_rate, strategy.server_momentum or None)
        return Twin(tx, _restore_momentum)
    if name in ("FedAdam", "FedYogi", "FedAdagrad"):
        return Twin(_adaptive(name, strategy), _restore_moments)
    return Twin()


def _adaptive(name: str, strategy: Any) -> optax.GradientTransformation:
    """Reddi et al., "Adaptive Federated Optimization", with Flower's bias correction for Adam."""
    eta, tau, beta_1, beta_2 = strategy.eta, strategy.tau, strategy.beta_1, strategy.beta_2

    def second_fn(old: jax.Array, square: jax.Array) -> jax.Array:
        if name == "FedAdam":
            return beta_2 * old + (1 - beta_2) * square
        if name == "FedYogi":
            return old - (1 - beta_2) * square * jnp.sign(old - square)
        return old + square

    def init(params: PyTree) -> _Moments:
        return _Moments(np.int32(0), *[optax.tree.zeros_like(params)] * 2)

    def update(grads: PyTree, state: _Moments, params: PyTree = None) -> tuple[PyTree, _Moments]:
        first = jax.tree.map(lambda m, g: beta_1 * m - (1 - beta_1) * g, state.first, grads)
        second = jax.tree.map(lambda v, g: second_fn(v, g**2), state.second, grads)
        rate = eta
        if name == "FedAdam":  # Flower counts rounds from 1, and adds 1 more.
            power = (state.count + 2).astype(jnp.float32)
            rate *= jnp.sqrt(1 - beta_2**power) / (1 - beta_1**power)
        steps = jax.tree.map(lambda m, v: rate * m / (jnp.sqrt(v) + tau), first, second)
        return steps, _Moments(state.count + 1, first, second)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def _restore_momentum(strategy: Any, arrays: ArrayRecord, state: PyTree) -> None:
    strategy.current_arrays, strategy.momentum_vector = arrays, None
    if jax.tree.leaves(state):
        strategy.momentum_vector = list(_like(arrays, state[0].trace).values())


def _restore_moments(strategy: Any, arrays: ArrayRecord, state: _Moments | None) -> None:
    strategy.m_t = state and _like(arrays, state.first)
    strategy.v_t = state and _like(arrays, state.second)


def _like(arrays: ArrayRecord, leaves: PyTree) -> dict[str, np.ndarray]:
    """A twin's leaves in the order of the model's arrays, with zeros for its integer buffers."""
    return {
        key: np.zeros(array.shape)
        if isinstance(leaves[key], optax.MaskedNode)
        else np.array(leaves[key])
        for key, array in arrays.items()
    }
