"""FLRD as published: a selector network on each client, trained by REINFORCE."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.selector import Block, Client, Selector, Server
from fedjax_unlearn.selection.validation import are_classes, pack_validation, validation_mean

# DVRL's exploration penalty: its weight, and the range of mean scores that is free of it.
_PENALTY, _LOW, _HIGH = 1e3, 0.1, 0.9
_ID_BITS = 16
_EPSILON = 1e-6

Layers = list[tuple[jax.Array, jax.Array]]


class PublishedState(NamedTuple):
    """One client's selector network, as kernels and biases, and the state of its Adam."""

    layers: Layers
    opt_state: optax.OptState


def flrd_published(
    validation: tuple[PyTree, Any], *, hidden: Sequence[int] = (64, 64), learning_rate: float = 0.01
) -> Selector:
    """The FLRD paper's selector (Nagalapatti, Mittal and Narayanam, "Is Your Data Relevant?").

    A client draws the subset `b` by its private network `g(x, y)`, and sends one update from `b`
    and one from all its examples. The server aggregates the first, and returns the reward
    `r = P(w + Δ_b) − P(w + Δ_all)`, where P is validation accuracy. The client then takes one step
    along `r ∇ log P(b | g)`. For regression, P is minus the validation loss.

    The network and its optimizer are not published. They follow DVRL (Yoon, Arik and Pfister,
    "Data Valuation using Reinforcement Learning"): an MLP on the input and the one-hot label,
    Adam, and a penalty when the mean score leaves 0.1 to 0.9. One reward a round teaches the
    network little, so prefer `flrd`, which is ours and not in the paper.

    Args:
        validation: The server's inputs `[n, ...]` and labels `[n]`.
        hidden: The widths of the network's ReLU layers.
        learning_rate: The step size of the network's Adam.

    Examples:
        >>> import optax
        >>> from fedjax_unlearn import federated, selection
        >>> loss_fn = federated.cross_entropy
        >>> model = federated.Model(lambda key: 4 * jnp.eye(2), lambda w, x: x @ w, loss_fn)
        >>> inputs, labels = jnp.eye(2)[jnp.array([0, 1, 0, 1])], jnp.array([0, 1, 0, 0])
        >>> clients = federated.pack_clients({"a": (inputs, labels)})  # The last label is wrong.
        >>> selector = selection.flrd_published((jnp.eye(2), jnp.arange(2)), hidden=())
        >>> fed_avg = federated.fed_avg(
        ...     model, client_optimizer=optax.sgd(0.1), batch_size=2, selector=selector
        ... )
        >>> scores = jax.jit(fed_avg.scores)(fed_avg.init(0, clients), clients, selector.data)
        >>> bool(((0 < scores[:4]) & (scores[:4] < 1)).all())  # Untrained, it is sure of nothing.
        True
    """
    return _functions(tuple(hidden), learning_rate)._replace(data=pack_validation(validation))


@functools.cache  # Equal settings then give equal functions, which share a compiled round.
def _functions(hidden: tuple[int, ...], learning_rate: float) -> Selector:
    optimizer = optax.adam(learning_rate)

    def init(key: jax.Array, server: Server, block: Block) -> PublishedState:
        outputs = jax.eval_shape(server.predictor(), block.inputs)
        label_width = outputs.shape[-1] if are_classes(block.labels) else 1
        widths = (_input_features(block).shape[1] + label_width, *hidden, 1)
        shapes = list(itertools.pairwise(widths))
        draw = jax.nn.initializers.lecun_normal(dtype=jnp.float32)
        layers = [
            (draw(own, shape), jnp.zeros(shape[1], jnp.float32))
            for own, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        ]
        return PublishedState(layers, optimizer.init(layers))

    def update(state: PublishedState, _: None, client: Client, reward: jax.Array) -> PublishedState:
        total, size = client.sum(
            lambda block: (block.scores.sum(where=block.mask), block.mask.sum(dtype=jnp.float32))
        )
        excess = jnp.float32(total > _HIGH * size) - jnp.float32(total < _LOW * size)

        def loss(layers: Layers, block: Block) -> jax.Array:
            own = _network(layers, block)
            # These are the block's scores, with the gradient of this selector's factor in them.
            scores = own * jax.lax.stop_gradient(block.scores / jnp.maximum(own, _EPSILON))
            log_likelihood = jnp.log(jnp.where(block.keep, scores, 1 - scores) + _EPSILON)
            losses = _PENALTY * excess * own / jnp.maximum(size, 1) - reward * log_likelihood
            return losses.sum(where=block.mask)

        grads = client.sum(functools.partial(jax.grad(loss), state.layers))
        updates, opt_state = optimizer.update(grads, state.opt_state)
        return PublishedState(optax.apply_updates(state.layers, updates), opt_state)  # type: ignore[arg-type]

    return Selector(_score, init, judge_fn=_performance, update_fn=update)


def _score(state: PublishedState, message: None, block: Block) -> jax.Array:
    return _network(state.layers, block)


def _performance(server: Server) -> jax.Array:
    if are_classes(server.data.labels):
        return validation_mean(server, lambda logits, labels: logits.argmax(-1) == labels)
    return -validation_mean(server, server.model.loss_fn)


def _network(layers: Layers, block: Block) -> jax.Array:
    """`[n]`, g(x, y)."""
    inputs, labels = _input_features(block), block.labels[:, None].astype(jnp.float32)
    if are_classes(block.labels):
        labels = jax.nn.one_hot(block.labels, len(layers[0][0]) - inputs.shape[1], dtype="float32")
    x = jnp.concatenate([inputs, labels], 1)
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias[None])
    kernel, bias = layers[-1]
    return jax.nn.sigmoid(x @ kernel + bias[None])[:, 0]


def _input_features(block: Block) -> jax.Array:
    """`[n, width]`: floats as they are, and each field of ids as the mean of their hashed bits."""

    def features(leaf: jax.Array) -> jax.Array:
        flat = leaf.reshape(len(leaf), -1)
        if not jnp.issubdtype(leaf.dtype, jnp.integer):
            return flat.astype(jnp.float32)
        hashes = flat.astype(jnp.uint32)[..., None] * jnp.uint32(0x9E3779B9)
        bits = (hashes >> jnp.arange(32 - _ID_BITS, 32, dtype=jnp.uint32)[None, None]) & 1
        return (2 * bits.astype(jnp.float32) - 1).mean(1)

    return jnp.concatenate([features(leaf) for leaf in jax.tree.leaves(block.inputs)], 1)
