"""Builds a selector from a name that `--selection` takes, and composes several into one."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.selector import Block, Client, Selector, Server, as_probabilities
from fedjax_unlearn.selection import baselines, posterior, published

_WITH_VALIDATION: dict[str, Any] = {
    "flrd": posterior.flrd,
    "flrd_published": published.flrd_published,
}
_WITH_RATES: dict[str, Any] = {"random": baselines.random, "small_loss": baselines.small_loss}
NAMES = ("none", *_WITH_VALIDATION, *_WITH_RATES, "oracle")


def build_selector(
    name: str,
    *,
    validation: tuple[PyTree, Any] | None = None,
    rates: baselines.Rates | None = None,
    clean: Mapping[Any, Any] | None = None,
) -> Selector | None:
    """The selector of this name, or `None` for `none`. It ignores what it does not need.

    | Name | Needs |
    |---|---|
    | `flrd`, `flrd_published` | `validation` |
    | `random`, `small_loss` | `rates`, or else `clean`, whose shares of false are the rates |
    | `random:0.3`, `small_loss:0.3` | nothing: every client drops that share |
    | `oracle` | `clean` |
    | `a+b` | what its parts need; it is their composition |

    Selectors built from one name are equal once `_replace(data=None)` has stripped their arrays.
    A stripped selector can key a compiled round, whose `step` and `scores` are then given `data`.

    Args:
        name: As in the table.
        validation: The server's `(inputs, labels)`, encoded as the clients' examples are.
        rates: The share of wrong examples: one for all clients, or `{id: rate}`.
        clean: `{id: [n] bool}`, false for each example that is known to be wrong.

    Raises:
        InputError: The name is unknown, or what it needs is missing.

    Examples:
        >>> build_selector("none") is None
        True
        >>> selector = build_selector("small_loss:0.2+random:0.5")
    """
    if name == "none":
        return None
    if rates is None and clean:
        rates = {
            client: 1 - sum(map(bool, mask)) / len(mask)
            for client, mask in clean.items()
            if len(mask)
        }
    parts = [_build(part, validation, rates, clean) for part in name.split("+")]
    return parts[0] if len(parts) == 1 else compose(*parts)


def _build(part: str, validation: Any, rates: Any, clean: Any) -> Selector:
    kind, colon, text = part.partition(":")
    if part in _WITH_VALIDATION:
        if validation is None or not len(validation[1]):
            raise InputError(
                f"--selection={part} needs validation data, whose labels the server can trust. "
                "Add x_val and y_val to an .npz file, or give the server a share of the rows with "
                "--validation_fraction=0.1."
            )
        return _WITH_VALIDATION[part](validation)
    if kind in _WITH_RATES:
        if not colon and rates is None:
            raise InputError(
                f"--selection={kind} needs the share of examples to drop. Write "
                f"--selection={kind}:0.2, or plant noise at known rates with --label_noise."
            )
        return _WITH_RATES[kind](_parse_rate(part, text) if colon else rates)
    if part == "oracle":
        if not clean:
            raise InputError(
                "--selection=oracle must know which examples are wrong. Plant some with "
                "--label_noise, or use --selection=flrd."
            )
        return baselines.oracle(clean)
    raise InputError(
        f"--selection has no {part!r}. Use one of {', '.join(NAMES)}, or join selectors with '+'."
    )


def _parse_rate(part: str, text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 <= rate <= 1:
        raise InputError(f"--selection={part}: the share to drop must be a number from 0 to 1.")
    return rate


def compose(*selectors: Selector) -> Selector:
    """Keeps an example with the product of several selectors' probabilities.

    Each selector has its own state, message and reward, and sees all of a client's examples. Their
    order matters only for the keys of their initial states.

    Args:
        *selectors: At least one.

    Examples:
        >>> import optax
        >>> from fedjax_unlearn import federated, selection
        >>> loss_fn = federated.cross_entropy
        >>> model = federated.Model(lambda key: 4 * jnp.eye(2), lambda w, x: x @ w, loss_fn)
        >>> inputs, labels = jnp.eye(2)[jnp.array([0, 1, 0, 1])], jnp.array([0, 1, 0, 0])
        >>> clients = federated.pack_clients({"a": (inputs, labels)})  # The last label is wrong.
        >>> selector = compose(selection.oracle({"a": [1, 1, 1, 0]}), selection.random(0.5))
        >>> fed_avg = federated.fed_avg(
        ...     model, client_optimizer=optax.sgd(0.1), batch_size=2, selector=selector
        ... )
        >>> scores = jax.jit(fed_avg.scores)(fed_avg.init(0, clients), clients, selector.data)
        >>> scores[:4].tolist()
        [0.5, 0.5, 0.5, 0.0]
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
