"""Several selectors as one."""

import functools
import math

import jax
import jax.numpy as jnp

from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.selector import Block, Client, Selector, Server, as_probabilities


def compose(*selectors: Selector) -> Selector:
    """Keeps an example with the product of the selectors' probabilities, each `[n]`.

    Each has its own state, message and reward, and sees all of a client's examples, so their
    order does not matter beyond the keys of their initial states.

    Examples:
        >>> from fedjax_unlearn.selection import random, small_loss
        >>> half_of_the_easy = compose(small_loss(0.2), random(0.5))
    """
    if not selectors:
        raise ValueError("compose needs at least one selector.")
    functions = _functions(tuple(one._replace(data=None) for one in selectors))
    return functions._replace(data=tuple(one.data for one in selectors))


@functools.lru_cache(maxsize=16)  # Equal parts then give equal functions, which share a compile.
def _functions(selectors: tuple[Selector, ...]) -> Selector:
    parts = list(enumerate(selectors))

    def own_server(server: Server, i: int) -> Server:
        return server._replace(data=None if server.data is None else server.data[i])

    def own_block(block: Block, i: int) -> Block:
        return block._replace(measured=block.measured[i])

    def own_client(client: Client, i: int) -> Client:
        return client._replace(block_fn=lambda index: own_block(client.block_fn(index), i))

    def score(states: PyTree, messages: PyTree, block: Block) -> jax.Array:
        scores = [one.score_fn(states[i], messages[i], own_block(block, i)) for i, one in parts]
        return jnp.asarray(math.prod(map(as_probabilities, scores)))

    def init(key: jax.Array, server: Server, block: Block) -> PyTree:
        keys = jax.random.split(key, len(parts))
        return [one.init_fn(keys[i], own_server(server, i), block) for i, one in parts]

    def broadcast(server: Server) -> PyTree:
        return [one.broadcast_fn(own_server(server, i)) for i, one in parts]

    def measure(messages: PyTree, block: Block) -> PyTree:
        return [one.measure_fn(messages[i], block) for i, one in parts]

    def fit(states: PyTree, messages: PyTree, client: Client) -> PyTree:
        return [one.fit_fn(states[i], messages[i], own_client(client, i)) for i, one in parts]

    def judge(server: Server) -> PyTree:
        return [one.judge_fn(own_server(server, i)) if one.judge_fn else None for i, one in parts]

    def update(states: PyTree, messages: PyTree, client: Client, rewards: PyTree) -> PyTree:
        return [
            one.update_fn(states[i], messages[i], client, rewards[i]) if one.judge_fn else states[i]
            for i, one in parts
        ]

    judged = any(one.judge_fn for one in selectors)
    return Selector(score, init, broadcast, measure, fit, judge if judged else None, update)
