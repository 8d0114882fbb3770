"""GPT-2 and Llama-style decoders, with LoRA on every linear layer and a key-value cache.

Modules and parameters have the names that they have in Hugging Face's checkpoints, so a leaf's path
with dots for slashes is its key there. A linear layer's weight is `[inputs, outputs]`. There is no
dropout.
"""

import functools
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


class Architecture(NamedTuple):
    """The sizes of a decoder. `family` is `gpt2` or `llama`, and the last three are Llama's."""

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
    rope_theta: float = 0.0
    attention_bias: bool = True
    mlp_bias: bool = True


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
        block, layer, norm, table = (
            (GPT2Block, "transformer.h", "transformer.ln_f", "transformer.wte")
            if is_gpt2
            else (LlamaBlock, "model.layers", "model.norm", "model.embed_tokens")
        )
        head = self.param(f"{table}.weight", _NORMAL, (arch.vocabulary, arch.width))
        x = head[tokens]
        new = []
        if is_gpt2:
            x += self.param("transformer.wpe.weight", _NORMAL, (arch.context, arch.width))[
                positions
            ]
        for at, cache in enumerate(caches or [None] * arch.layers):
            x, cache = block(arch, self.lora_rank, name=f"{layer}.{at}")(x, positions, cache)
            new.append(cache)
        if not arch.is_tied:
            head = self.param("lm_head.weight", _NORMAL, head.shape)
        return Norm(arch, name=norm)(x), head, new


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
        attended, cache = _attend(*parts, positions=positions, cache=cache)
        x += linear(arch.width, name="attn.c_proj")(attended)
        inner = linear(arch.inner_width, name="mlp.c_fc")(Norm(arch, name="ln_2")(x))
        return x + linear(arch.width, name="mlp.c_proj")(ACTIVATIONS[arch.activation](inner)), cache


class LlamaBlock(nn.Module):
    """Touvron et al., "LLaMA: Open and Efficient Foundation Language Models"."""

    arch: Architecture
    lora_rank: int

    @nn.compact
    def __call__(self, x: jax.Array, positions: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        arch = self.arch

        def attention(part: str, width: int) -> Linear:
            return Linear(width, self.lora_rank, arch.attention_bias, name=f"self_attn.{part}_proj")

        def mlp(part: str, width: int) -> Linear:
            return Linear(width, self.lora_rank, arch.mlp_bias, name=f"mlp.{part}_proj")

        normed = Norm(arch, name="input_layernorm")(x)
        query, key, value = (
            attention(part, count * arch.head_width)(normed).reshape(*x.shape[:2], count, -1)
            for part, count in (("q", arch.heads), ("k", arch.key_heads), ("v", arch.key_heads))
        )
        query, key = (_rotate(one, positions, arch.rope_theta) for one in (query, key))
        attended, cache = _attend(query, key, value, positions=positions, cache=cache)
        x += attention("o", arch.width)(attended)
        normed = Norm(arch, name="post_attention_layernorm")(x)
        gate = ACTIVATIONS[arch.activation](mlp("gate", arch.inner_width)(normed))
        return x + mlp("down", arch.width)(gate * mlp("up", arch.inner_width)(normed)), cache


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
    """LayerNorm for GPT-2, and RMSNorm for Llama."""

    arch: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        is_centred = self.arch.family == "gpt2"
        wide = x.astype(jnp.float32)
        wide = wide - wide.mean(-1, keepdims=True) if is_centred else wide
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.arch.norm_eps)
        y = wide.astype(x.dtype) * self.param("weight", nn.initializers.ones, x.shape[-1:])
        return y + self.param("bias", nn.initializers.zeros, x.shape[-1:]) if is_centred else y


def _attend(
    query: jax.Array, key: jax.Array, value: jax.Array, *, positions: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    if cache is not None:
        key = cache[0].at[:, positions].set(key)
        value = cache[1].at[:, positions].set(value)
        cache = key, value
    mask = jnp.arange(key.shape[1]) <= positions[:, None]
    attended = jax.nn.dot_product_attention(query, key, value, mask=mask[None, None])
    return attended.reshape(*query.shape[:2], -1), cache


def _rotate(x: jax.Array, positions: jax.Array, theta: float) -> jax.Array:
    """RoPE, which pairs each coordinate of a head's first half with one of its second."""
    rates = theta ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    angles = positions[:, None, None] * rates.astype(np.float32)
    first, second = jnp.split(x, 2, -1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(x.dtype)
