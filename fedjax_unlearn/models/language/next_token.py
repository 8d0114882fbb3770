"""A decoder as a `Model` of the next token, and greedy text from it."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import tasks
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model
from fedjax_unlearn.federated.clients import padded_size
from fedjax_unlearn.models.language import head
from fedjax_unlearn.models.language.transformers import Architecture, Cache, Decoder

_HEADS = 4


def small_decoder(vocabulary: int, context: int, hidden: Sequence[int]) -> Decoder:
    """Builds a small GPT-2, to train from scratch.

    Args:
        vocabulary: The number of tokens.
        context: The most positions in a text.
        hidden: One width for each layer; all must be equal.
    """
    if len(set(hidden)) != 1 or hidden[0] % _HEADS:
        raise InputError(
            f"A transformer's --hidden has one width for all its layers, a multiple of {_HEADS}, "
            "such as 128,128."
        )
    sizes = hidden[0], len(hidden), _HEADS, _HEADS, hidden[0] // _HEADS, 4 * hidden[0]
    return Decoder(Architecture("gpt2", vocabulary, context, *sizes))


@functools.lru_cache(maxsize=16)
def as_model(decoder: Decoder) -> Model:
    """Wraps a decoder with the inputs and outputs of `tasks.NEXT_TOKEN`, which has no logits.

    Args:
        decoder: The Flax module.
    """

    def init_fn(key: jax.Array) -> PyTree:
        return decoder.init(key, jnp.zeros((1, 1), jnp.int32))["params"]

    def apply_fn(params: PyTree, inputs: PyTree) -> jax.Array:
        tokens = inputs["tokens"]
        scores_fn = head.frozen_scores if decoder.lora_rank else head.scores
        states, table, _ = decoder.apply({"params": params}, tokens[:, :-1])  # type: ignore[misc]
        return scores_fn(states, table, jnp.where(inputs["mask"], tokens[:, 1:], -1)).swapaxes(1, 2)

    return Model(init_fn, apply_fn, tasks.next_token_loss)


def logits(decoder: Decoder, params: PyTree, tokens: jax.Array) -> jax.Array:
    """Gives `[n, length, vocabulary]` logits of the token after each position.

    Args:
        decoder: The Flax module.
        params: All its parameters, frozen or not.
        tokens: `[n, length]`.
    """
    states, table, _ = decoder.apply({"params": params}, tokens)  # type: ignore[misc]
    return jnp.inner(states, table).astype(jnp.float32)


def generate(
    decoder: Decoder, params: PyTree, prompt: Sequence[int], count: int, stops: Collection[int]
) -> list[int]:
    """Decodes greedily, until a stop token, the count or the end of the context.

    Args:
        decoder: The Flax module.
        params: All its parameters, frozen or not.
        prompt: The first tokens.
        count: The most tokens to add.
        stops: The tokens that end a text.
    """
    arch = decoder.arch
    if not 0 < len(prompt) <= arch.context:
        raise InputError(
            f"The prompt has {len(prompt):,} tokens, and the model takes 1 to {arch.context:,}."
        )
    count = min(count, arch.context + 1 - len(prompt))
    # Few sizes, so few compiles. Later tokens overwrite what the padding puts in the cache.
    width, size = (
        min(padded_size(max(n, 32)), arch.context) for n in (len(prompt), len(prompt) + count)
    )
    shape = 1, size, arch.key_heads, arch.head_width
    caches: list[Cache] = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(arch.layers)]
    tokens = np.pad(prompt, (0, width - len(prompt)))
    start = 0
    last = len(prompt) - 1
    found: list[int] = []
    while len(found) < count:
        token, caches = _next(decoder, params, tokens[None].astype(np.int32), caches, start, last)
        if int(token) in stops:
            break
        found.append(int(token))
        tokens = np.array(found[-1:])
        start = len(prompt) + len(found) - 1
        last = 0
    return found


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _next(
    decoder: Decoder, params: PyTree, tokens: jax.Array, caches: list[Cache], start: int, last: int
) -> tuple[jax.Array, list[Cache]]:
    states, table, caches = decoder.apply({"params": params}, tokens, caches, start)  # type: ignore[misc]
    return (table @ states[0, last]).argmax(), caches
