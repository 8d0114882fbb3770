"""From a config and an encoder to a model and its compiled rounds."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn import federated
from fedjax_unlearn.data.encoders import Encoder, RatingsEncoder
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import (
    Algorithm,
    Model,
    Selector,
    ServerState,
    schedule,
)
from fedjax_unlearn.federated.feed import Feed
from fedjax_unlearn.models import ModelSpec, adapters, recommender, registry
from fedjax_unlearn.runs.config import TrainConfig
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning.group import Group
from fedjax_unlearn.unlearning.guards import NO_GUARD, Guard

_BLOCK = 1024


@dataclasses.dataclass(frozen=True)
class Engine:
    """A model with its algorithm. Equal engines share their compiled functions."""

    config: TrainConfig
    encoder: Encoder

    @functools.cached_property
    def model(self) -> Model:
        """The model that the config names, sized for the encoder."""
        return _model(self.config.model, self.config.hidden, self.encoder)

    def initial_state(self, seed: int) -> ServerState:
        """The state before round 0."""
        return _init(self.model, self.config.server_optimizer, np.uint32(seed))

    def group(self, feed: Feed) -> Group:
        """Packed clients, for a removal method to train."""
        config, algorithm_fn = self.config, functools.partial(_unguarded, self.config)
        return Group(feed, self.model, algorithm_fn, config.local_epochs, config.chunk_size)

    def selecting(self, selector: Selector | None, guard: Guard = NO_GUARD) -> Algorithm:
        """The algorithm of a whole round. Its functions must be given the selector's data."""
        bare = selector and selector._replace(data=None)
        return _algorithm(self.config, self.model, guard.tx, self.config.history == "full", bare)

    def outputs(
        self, state: ServerState, inputs: PyTree, labels: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The model's outputs and losses on host examples, in blocks of one shape."""
        size, blocks = len(labels), []
        params, stats = jax.device_put((state.params, state.stats))
        for start in range(0, size, _BLOCK):
            # The last block is filled with its last row, and cut again.
            rows = slice(start, start + _BLOCK)
            block = jax.tree.map(functools.partial(_block, rows), (inputs, labels))
            blocks.append(_outputs(self.model, params, stats, *block))
        outputs, losses = (np.concatenate(part)[:size] for part in zip(*blocks, strict=True))
        return outputs, losses


def server_gain(config: TrainConfig, num_steps: int) -> float | None:
    """How far one unit of a round's aggregate has moved the model `num_steps` rounds later.

    It is `None` for an adaptive optimizer, whose effect is no multiple of the aggregate.
    """
    if config.server_optimizer not in ("sgd", "momentum"):
        return None
    momentum = config.server_momentum if config.server_optimizer == "momentum" else 0.0
    return config.server_lr * (1 - momentum**num_steps) / (1 - momentum)


def round_lr(config: TrainConfig, sizes: np.ndarray) -> float | None:
    """The rate of the one gradient step that a round amounts to, or `None` if it is adaptive."""
    gain = server_gain(config, sys.maxsize)
    if gain is None or config.client_optimizer not in ("sgd", "momentum"):
        return None
    momentum = config.client_momentum if config.client_optimizer == "momentum" else 0.0
    sizes = sizes[sizes > 0]
    steps = config.local_epochs * schedule.num_batches(sizes, config.batch_size)
    # Each local gradient moves the model through the client's momentum until the round ends.
    reach = (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
    weights = sizes if config.weighting == "examples" else None
    return gain * config.client_lr * float(np.average(reach, weights=weights))


@functools.lru_cache(maxsize=16)
def _model(name: str, hidden: tuple[int, ...], encoder: Encoder) -> Model:
    if isinstance(encoder, RatingsEncoder):
        if name != "recommender":
            raise InputError(f"--model={name} does not take ratings. Use --model=recommender.")
        model = recommender.recommender(dict(encoder.vocabularies))
    elif encoder.classes is None:
        model = registry.build_model(name, ModelSpec(encoder.input_shape, 1, "regression"), hidden)
    else:
        spec = ModelSpec(encoder.input_shape, len(encoder.classes), "classification")
        model = registry.build_model(name, spec, hidden)
    return adapters.scaled(model, encoder.mean, encoder.scale)


def _optimizer(name: str, learning_rate: float, momentum: float) -> optax.GradientTransformation:
    if name == "momentum":
        return optax.sgd(learning_rate, momentum)
    factory: Callable[[float], optax.GradientTransformation] = getattr(optax, name)
    return factory(learning_rate)


@functools.lru_cache(maxsize=64)
def _algorithm(
    config: TrainConfig,
    model: Model,
    guard_tx: optax.GradientTransformation,
    keep_updates: bool,
    selector: Selector | None,
) -> Algorithm:
    client = _optimizer(config.client_optimizer, config.client_lr, config.client_momentum)
    if config.client_prox:
        client = optax.chain(federated.proximal(config.client_prox), client)
    server = _optimizer(config.server_optimizer, config.server_lr, config.server_momentum)
    return federated.fed_avg(
        adapters.computing_in(config.compute_dtype, model),
        client_optimizer=client,
        server_optimizer=optax.chain(server, guard_tx),
        batch_size=config.batch_size,
        local_epochs=config.local_epochs,
        clients_per_round=config.clients_per_round,
        weighting=config.weighting,
        client_lr_decay=config.client_lr_decay,
        table_lr=config.table_lr,
        chunk_size=config.chunk_size,
        keep_updates=keep_updates,
        selector=selector,
    )


def _unguarded(config: TrainConfig, model: Model, keep_updates: bool) -> Algorithm:
    return _algorithm(config, model, NO_GUARD.tx, keep_updates, None)


@functools.partial(jax.jit, static_argnames=("model", "server_optimizer"))
def _init(model: Model, server_optimizer: str, seed: jax.Array) -> ServerState:
    """No other option bears on the initial state, so none compiles this again."""
    return _unguarded(TrainConfig(server_optimizer=server_optimizer), model, False).init(seed)


@functools.partial(jax.jit, static_argnames="model")
def _outputs(
    model: Model, params: PyTree, stats: PyTree, inputs: PyTree, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    outputs = model.bind(stats)(params, inputs)
    return outputs.astype(jnp.float32), model.loss_fn(outputs, labels).astype(jnp.float32)


def _block(rows: slice, array: np.ndarray) -> np.ndarray:
    block = array[rows]
    if len(block) == _BLOCK:
        return block
    return np.pad(block, [(0, _BLOCK - len(block))] + [(0, 0)] * (block.ndim - 1), mode="edge")
