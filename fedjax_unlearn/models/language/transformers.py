"""GPT-2 and Llama-style decoders, with LoRA on every linear layer and a key-value cache.

Qwen 2, Qwen 3 and Gemma 3 are the Llama block with other fields in its `Architecture`.

Modules and parameters have the names that they have in Hugging Face's checkpoints, so a leaf's path
with dots for slashes is its key there. A linear layer's weight is `[inputs, outputs]`. There is no
dropout.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

ACTIVATIONS: dict[str, Any] = {
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "relu": nn.relu,
    "silu": nn.silu,
}
_NORMAL = nn.initializers.normal(0.02)

Cache = tuple[jax.Array, jax.Array] | None
"""One layer's keys and values, each `[n, positions, key_heads, head_width]`."""


class Rope(NamedTuple):
    """Rotary position embeddings (Su et al., "RoFormer"), which may be slowed for longer contexts.

    Attributes:
        theta: The rates fall geometrically from 1 towards `1 / theta` radians a position.
        factor: Divides the rates.
        band: Llama 3's two limits, in turns a position. Rates under the first are divided by the
            `factor`, rates over the second are not, and those between are interpolated.
    """

    theta: float
    factor: float = 1.0
    band: tuple[float, float] | None = None

    def rates(self, head_width: int) -> np.ndarray:
        """Gives `[head_width / 2]` radians a position, one for each pair of coordinates.

        Args:
            head_width: The number of coordinates in a head.
        """
        rates = self.theta ** -np.linspace(0, 1, head_width // 2, endpoint=False)
        if self.band is None:
            return rates / self.factor
        return rates * np.interp(rates / (2 * np.pi), self.band, (1 / self.factor, 1))


class Reach(NamedTuple):
    """How one layer sees positions.

    Attributes:
        rope: Its rotary embeddings.
        window: How many positions a token attends to, its own among them, or `None` for all.
    """

    rope: Rope
    window: int | None = None


class Architecture(NamedTuple):
    """The sizes of a decoder. The fields from `reaches` on are for the Llama block alone.

    Attributes:
        family: The `model_type` of Hugging Face. All but `gpt2` have the Llama block.
        reaches: One for each layer.
        qkv_bias: Whether queries, keys and values have a bias, as in Qwen 2.
        output_bias: Whether attention's output has a bias.
        has_head_norms: Whether each head's query and key are normalised, as in Qwen 3 and Gemma 3.
        has_output_norms: Whether the outputs of attention and the MLP are normalised, as in Gemma.
        has_norm_offset: Whether a norm multiplies by one plus its weight, as in Gemma.
        embedding_scale: Multiplies the tokens' embeddings, but not a head that is tied to them.
        score_scale: Multiplies attention's scores, in place of `head_width ** -0.5`.
    """

    family: str
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    inner_width: int
    activation: str = "gelu_new"
    norm_eps: float = 1e-5
    is_tied: bool = True
    reaches: tuple[Reach, ...] = ()
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    has_head_norms: bool = False
    has_output_norms: bool = False
    has_norm_offset: bool = False
    embedding_scale: float | None = None
    score_scale: float | None = None

    @property
    def embedding(self) -> str:
        """The name of the tokens' embeddings."""
        return "transformer.wte.weight" if self.family == "gpt2" else "model.embed_tokens.weight"


class Decoder(nn.Module):
    """Takes `[n, length]` tokens, and gives the last layer's states and the `[vocabulary]` head."""

    arch: Architecture
    lora_rank: int = 0

    @nn.compact
    def __call__(
        self, tokens: jax.Array, caches: list[Cache] | None = None, start: Any = 0
    ) -> tuple[jax.Array, jax.Array, list[Cache]]:
        """With `caches`, the tokens stand from position `start` on, and the new caches return."""
        arch = self.arch
        positions = start + jnp.arange(tokens.shape[1])
        is_gpt2 = arch.family == "gpt2"
        head = self.param(arch.embedding, _NORMAL, (arch.vocabulary, arch.width))
        # Beside float32 adapters, a base in bfloat16 is only stored so: the sums are in float32.
        x = head[tokens].astype(jnp.result_type(*jax.tree.leaves(self.variables)))
        if arch.embedding_scale:
            x *= arch.embedding_scale
        if is_gpt2:
            places = self.param("transformer.wpe.weight", _NORMAL, (arch.context, arch.width))
            x += places[positions]
        new = []
        for at, cache in enumerate(caches or [None] * arch.layers):
            block: nn.Module = (
                GPT2Block(arch, self.lora_rank, name=f"transformer.h.{at}")
                if is_gpt2
                else LlamaBlock(arch, self.lora_rank, arch.reaches[at], name=f"model.layers.{at}")
            )
            x, cache = block(x, positions, cache)
            new.append(cache)
        if not arch.is_tied:
            head = self.param("lm_head.weight", _NORMAL, head.shape)
        return Norm(arch, name="transformer.ln_f" if is_gpt2 else "model.norm")(x), head, new


class GPT2Block(nn.Module):
    """Radford et al., "Language Models are Unsupervised Multitask Learners"."""

    arch: Architecture
    lora_rank: int

    @nn.compact
    def __call__(self, x: jax.Array, positions: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        arch = self.arch
        linear = functools.partial(Linear, lora_rank=self.lora_rank)
        fused = linear(3 * arch.width, name="attn.c_attn")(Norm(arch, name="ln_1")(x))
        parts = jnp.split(fused.reshape(*x.shape[:2], -1, arch.head_width), 3, 2)
        attended, cache = _attend(parts, positions, cache)
        x += linear(arch.width, name="attn.c_proj")(attended)
        inner = linear(arch.inner_width, name="mlp.c_fc")(Norm(arch, name="ln_2")(x))
        return x + linear(arch.width, name="mlp.c_proj")(ACTIVATIONS[arch.activation](inner)), cache


class LlamaBlock(nn.Module):
    """Touvron et al., "LLaMA: Open and Efficient Foundation Language Models"."""

    arch: Architecture
    lora_rank: int
    reach: Reach

    @nn.compact
    def __call__(self, x: jax.Array, positions: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        arch = self.arch

        def attention(part: str, width: int) -> Linear:
            has_bias = arch.output_bias if part == "o" else arch.qkv_bias
            return Linear(width, self.lora_rank, has_bias, name=f"self_attn.{part}_proj")

        def mlp(part: str, width: int) -> Linear:
            return Linear(width, self.lora_rank, arch.mlp_bias, name=f"mlp.{part}_proj")

        normed = Norm(arch, name="input_layernorm")(x)
        query, key, value = (
            attention(part, count * arch.head_width)(normed).reshape(*x.shape[:2], count, -1)
            for part, count in (("q", arch.heads), ("k", arch.key_heads), ("v", arch.key_heads))
        )
        if arch.has_head_norms:
            query = Norm(arch, name="self_attn.q_norm")(query)
            key = Norm(arch, name="self_attn.k_norm")(key)
        query, key = (_rotate(one, positions, self.reach.rope) for one in (query, key))
        attended, cache = _attend(
            (query, key, value), positions, cache, self.reach.window, arch.score_scale
        )
        attended = attention("o", arch.width)(attended)
        # This name means attention's output in Gemma's checkpoints, and the MLP's input in others.
        norm = Norm(arch, name="post_attention_layernorm")
        if arch.has_output_norms:
            attended = norm(attended)
            norm = Norm(arch, name="pre_feedforward_layernorm")
        x += attended
        normed = norm(x)
        gate = ACTIVATIONS[arch.activation](mlp("gate", arch.inner_width)(normed))
        mixed = mlp("down", arch.width)(gate * mlp("up", arch.inner_width)(normed))
        if arch.has_output_norms:
            mixed = Norm(arch, name="post_feedforward_layernorm")(mixed)
        return x + mixed, cache


class Linear(nn.Module):
    """`x (W + A B) + b`, as in Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models"."""

    width: int
    lora_rank: int = 0
    has_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ self.param("weight", _NORMAL, (x.shape[-1], self.width))
        if self.lora_rank:
            uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # As in PEFT.
            down = self.param("lora_A", uniform, (x.shape[-1], self.lora_rank))
            y += (
                x @ down @ self.param("lora_B", nn.initializers.zeros, (self.lora_rank, self.width))
            )
        return y + self.param("bias", nn.initializers.zeros, (self.width,)) if self.has_bias else y


class Norm(nn.Module):
    """LayerNorm for GPT-2, and RMSNorm for the other families."""

    arch: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        is_centred = self.arch.family == "gpt2"
        wide = x.astype(jnp.float32)
        wide = wide - wide.mean(-1, keepdims=True) if is_centred else wide
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.arch.norm_eps)
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        if self.arch.has_norm_offset:
            return (wide * (1 + weight.astype(jnp.float32))).astype(x.dtype)
        y = wide.astype(x.dtype) * weight
        return y + self.param("bias", nn.initializers.zeros, x.shape[-1:]) if is_centred else y


def _attend(
    parts: Sequence[jax.Array],
    positions: jax.Array,
    cache: Cache,
    window: int | None = None,
    scale: float | None = None,
) -> tuple[jax.Array, Cache]:
    query, key, value = parts
    if cache is not None:
        key = cache[0].at[:, positions].set(key)
        value = cache[1].at[:, positions].set(value)
        cache = key, value
    mask = jnp.arange(key.shape[1]) <= positions[:, None]
    if window:
        mask &= jnp.arange(key.shape[1]) > positions[:, None] - window
    attended = jax.nn.dot_product_attention(query, key, value, mask=mask[None, None], scale=scale)
    return attended.reshape(*query.shape[:2], -1), cache


def _rotate(x: jax.Array, positions: jax.Array, rope: Rope) -> jax.Array:
    """RoPE, which pairs each coordinate of a head's first half with one of its second."""
    angles = positions[:, None, None] * rope.rates(x.shape[-1]).astype(np.float32)
    first, second = jnp.split(x, 2, -1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(x.dtype)
