"""What a learned selector is compared with: chance, the small-loss rule, and an oracle."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Clients, pack_clients
from fedjax_unlearn.federated.selector import Block, Client, Selector, Server

Rates = float | Mapping[Any, float]


class _RateTable(NamedTuple):
    """Each listed client's rate, as its only label, and the rate of any other client."""

    listed: Clients
    default: Any

    def of(self, client: Client) -> jax.Array:
        found, index = _look_up(self.listed, client)
        return jnp.where(found, self.listed.labels[index], self.default)


class _LossRule(NamedTuple):
    """The message of `small_loss`: the model, its loss, and the share of the rates that applies."""

    predict: Callable[[PyTree], jax.Array]
    loss_fn: Callable[[jax.Array, jax.Array], jax.Array]
    rates: _RateTable
    ramp: jax.Array


def random(rates: Rates) -> Selector:
    """Drops examples by chance, at each client's rate, and afresh in each round.

    Args:
        rates: The share to drop: one for all, or `{id: rate}`, where a missing id means 0.

    Examples:
        >>> import optax
        >>> from fedjax_unlearn import federated, selection
        >>> loss_fn = federated.cross_entropy
        >>> model = federated.Model(lambda key: 4 * jnp.eye(2), lambda w, x: x @ w, loss_fn)
        >>> inputs, labels = jnp.eye(2)[jnp.array([0, 1, 0, 1])], jnp.array([0, 1, 0, 0])
        >>> clients = federated.pack_clients({"a": (inputs, labels)})  # The last label is wrong.
        >>> selector = selection.random(0.25)
        >>> fed_avg = federated.fed_avg(
        ...     model, client_optimizer=optax.sgd(0.1), batch_size=2, selector=selector
        ... )
        >>> scores = jax.jit(fed_avg.scores)(fed_avg.init(0, clients), clients, selector.data)
        >>> scores[:4].tolist()
        [0.75, 0.75, 0.75, 0.75]
    """
    return Selector(_share, _init_share, _send_data, fit_fn=_fit_share, data=_rate_table(rates))


def small_loss(rates: Rates, *, warmup_rounds: int = 10) -> Selector:
    """Drops the share of each client's examples on which the global model's loss is largest.

    Scores are 0 or 1. Examples that tie with the last one kept are kept too.

    Args:
        rates: The share to drop: one for all, or `{id: rate}`, where a missing id means 0.
        warmup_rounds: The share grows from nothing over these rounds, since the losses of an
            untrained model say little.

    Examples:
        >>> import optax
        >>> from fedjax_unlearn import federated, selection
        >>> loss_fn = federated.cross_entropy
        >>> model = federated.Model(lambda key: 4 * jnp.eye(2), lambda w, x: x @ w, loss_fn)
        >>> inputs, labels = jnp.eye(2)[jnp.array([0, 1, 0, 1])], jnp.array([0, 1, 0, 0])
        >>> clients = federated.pack_clients({"a": (inputs, labels)})  # The last label is wrong.
        >>> selector = selection.small_loss(0.25, warmup_rounds=0)
        >>> fed_avg = federated.fed_avg(
        ...     model, client_optimizer=optax.sgd(0.1), batch_size=2, selector=selector
        ... )
        >>> scores = jax.jit(fed_avg.scores)(fed_avg.init(0, clients), clients, selector.data)
        >>> scores[:4].tolist()
        [1.0, 1.0, 1.0, 0.0]
    """
    return Selector(
        _under_threshold,
        _init_threshold,
        _loss_rule_fn(warmup_rounds),
        _ranked_losses,
        _fit_threshold,
        data=_rate_table(rates),
    )


def oracle(clean: Mapping[Any, Any]) -> Selector:
    """Keeps exactly the examples that are known to be clean: the ceiling for a selector.

    Args:
        clean: `{id: [n] bool}`, in the order of each client's examples. Clients and examples that
            are not listed are kept.

    Examples:
        >>> import optax
        >>> from fedjax_unlearn import federated, selection
        >>> loss_fn = federated.cross_entropy
        >>> model = federated.Model(lambda key: 4 * jnp.eye(2), lambda w, x: x @ w, loss_fn)
        >>> inputs, labels = jnp.eye(2)[jnp.array([0, 1, 0, 1])], jnp.array([0, 1, 0, 0])
        >>> clients = federated.pack_clients({"a": (inputs, labels)})  # The last label is wrong.
        >>> selector = selection.oracle({"a": [True, True, True, False]})
        >>> fed_avg = federated.fed_avg(
        ...     model, client_optimizer=optax.sgd(0.1), batch_size=2, selector=selector
        ... )
        >>> scores = jax.jit(fed_avg.scores)(fed_avg.init(0, clients), clients, selector.data)
        >>> scores[:4].tolist()
        [1.0, 1.0, 1.0, 0.0]
    """
    masks = pack_clients({name: ((), np.asarray(mask, bool)) for name, mask in clean.items()})
    return Selector(_is_clean, _init_span, _send_data, fit_fn=_fit_span, data=masks)


def _rate_table(rates: Rates) -> _RateTable:
    listed, default = (rates, 0.0) if isinstance(rates, Mapping) else ({}, rates)
    bad = [rate for rate in (*listed.values(), default) if not 0 <= rate <= 1]
    if bad:
        raise ValueError(f"A rate of {bad[0]} was given; rates are shares, from 0 to 1.")
    rows = {
        name: ((), np.full(1, rate, np.float32)) for name, rate in (listed or {"": default}).items()
    }
    return _RateTable(pack_clients(rows), np.float32(default))


def _look_up(table: Clients, client: Client) -> tuple[jax.Array, jax.Array]:
    """Whether the client is in the table, and where. Ids outlast leavers; positions do not."""
    matches = (table.hashes == client.hash[None]).all(1)
    return matches.any(), jnp.argmax(matches)


def _send_data(server: Server) -> PyTree:
    return server.data


def _init_share(key: jax.Array, server: Server, block: Block) -> jax.Array:
    return jnp.float32(1)


def _fit_share(share: jax.Array, rates: _RateTable, client: Client) -> jax.Array:
    return 1 - rates.of(client)


def _share(share: jax.Array, rates: _RateTable, block: Block) -> jax.Array:
    return share


def _init_span(key: jax.Array, server: Server, block: Block) -> jax.Array:
    return jnp.zeros(2, jnp.int32)


def _fit_span(span: jax.Array, masks: Clients, client: Client) -> jax.Array:
    found, index = _look_up(masks, client)
    return jnp.stack([masks.offsets[index], jnp.where(found, masks.sizes[index], 0)])


def _is_clean(span: jax.Array, masks: Clients, block: Block) -> jax.Array:
    offset, size = span
    return masks.take(offset + block.positions)[1] | (block.positions >= size)


@functools.cache  # Equal settings then give equal functions, which share a compiled round.
def _loss_rule_fn(warmup_rounds: int) -> Callable[[Server], _LossRule]:
    def broadcast(server: Server) -> _LossRule:
        ramp = jnp.minimum((server.round + 1).astype(jnp.float32) / (warmup_rounds + 1), 1)
        loss_fn = jax.tree_util.Partial(server.model.loss_fn)
        return _LossRule(server.predictor(), loss_fn, server.data, ramp)

    return broadcast


def _ranked_losses(rule: _LossRule, block: Block) -> jax.Array:
    """`[n]` positive integers that sort as the losses do."""
    losses = rule.loss_fn(rule.predict(block.inputs), block.labels).astype(jnp.float32)
    bits, sign = jax.lax.bitcast_convert_type(losses, jnp.uint32), np.uint32(1 << 31)
    return jnp.maximum(jnp.where(bits >= sign, ~bits, bits | sign), 1)


def _init_threshold(key: jax.Array, server: Server, block: Block) -> jax.Array:
    return jnp.uint32(0)


def _fit_threshold(threshold: jax.Array, rule: _LossRule, client: Client) -> jax.Array:
    """The rank of the last example to keep, found four bits at a time, since sizes are ragged."""
    size = client.sum(lambda block: block.mask.sum(dtype=jnp.float32))
    wanted = jnp.round(size * (1 - rule.ramp * rule.rates.of(client))).astype(jnp.int32)

    def add_digit(threshold: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        candidates = threshold + (jnp.arange(16, dtype=jnp.uint32) << shift)
        below = client.sum(
            lambda block: jnp.sum(
                (block.measured[None] < candidates[:, None]) & block.mask[None], 1
            )
        )
        return jnp.where(below < wanted, candidates, threshold).max(), None

    return jax.lax.scan(add_digit, jnp.uint32(0), jnp.arange(28, -1, -4).astype(jnp.uint32))[0]


def _under_threshold(threshold: jax.Array, rule: _LossRule, block: Block) -> jax.Array:
    return block.measured <= threshold
