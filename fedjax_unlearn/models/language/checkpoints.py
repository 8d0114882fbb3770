"""Hugging Face's layouts: reads a pretrained model, and writes adapters as PEFT reads them."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn import hub, limits, trees
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.federated import Model
from fedjax_unlearn.hub import Pretrained
from fedjax_unlearn.models.language import next_token
from fedjax_unlearn.models.language.transformers import ACTIVATIONS, Architecture, Decoder

# The options that change what a model computes, with the one value of each that is implemented.
_FIXED = {
    "auto_map": None,
    "quantization_config": None,
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "sliding_window": None,
}
# Buffers that older checkpoints hold, and the head where it is a copy of the embedding.
_UNUSED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|inv_freq)|lm_head\.weight")


def architecture(source: Pretrained) -> Architecture:
    """What `config.json` describes. Whatever is not implemented is refused by name."""
    config = source.config()
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config |= {"rope_type": rope.get("type")} | rope
    family = config.get("model_type")
    activation = config.get("activation_function" if family == "gpt2" else "hidden_act")
    problems = [
        *[f"model_type={family}"] * (family not in ("gpt2", "llama")),
        *[f"the activation {activation}"] * (activation not in (None, *ACTIVATIONS)),
        *(f"{k}={config[k]}" for k, one in _FIXED.items() if config.get(k) not in (None, one)),
    ]
    if problems:
        raise InputError(
            f"{source.name} has {problems[0]}, which is not implemented. Use a plain GPT-2 or "
            "Llama model."
        )
    try:
        found = _gpt2(config) if family == "gpt2" else _llama(config)
    except KeyError as error:
        raise InputError(f"The config.json of {source.name} has no {error}.") from None
    return found._replace(activation=activation or found.activation)


def _gpt2(config: Mapping[str, Any]) -> Architecture:
    width, heads = config["n_embd"], config["n_head"]
    return Architecture(
        "gpt2",
        config["vocab_size"],
        config["n_positions"],
        width,
        config["n_layer"],
        heads,
        key_heads=heads,
        head_width=width // heads,
        inner_width=config.get("n_inner") or 4 * width,
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        is_tied=config.get("tie_word_embeddings", True),
    )


def _llama(config: Mapping[str, Any]) -> Architecture:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    return Architecture(
        "llama",
        config["vocab_size"],
        config.get("max_position_embeddings", 2048),
        width,
        config["num_hidden_layers"],
        heads,
        key_heads=config.get("num_key_value_heads") or heads,
        head_width=config.get("head_dim") or width // heads,
        inner_width=config["intermediate_size"],
        activation="silu",
        norm_eps=config.get("rms_norm_eps", 1e-6),
        is_tied=config.get("tie_word_embeddings", False),
        rope_theta=float(config.get("rope_theta", 10_000)),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )


def with_base(model: Model, source: Pretrained) -> Model:
    """A decoder's model on these frozen weights, so that only its adapters train."""
    base = _weights(source)
    gaps = dict.fromkeys(base)
    return model._replace(init_fn=lambda key: trees.replace(model.init_fn(key), gaps), frozen=base)


# One copy serves every model and run that is built on it.
@functools.lru_cache(maxsize=1)
def _weights(source: Pretrained) -> dict[str, jax.Array]:
    arch, safetensors = architecture(source), hub.library("safetensors")
    like = jax.eval_shape(next_token.as_model(Decoder(arch)).init_fn, jax.random.key(0))
    shapes = {path: leaf.shape for path, leaf in trees.flatten(like).items()}
    size = sum(leaf.size for leaf in jax.tree.leaves(like))
    limits.require_memory(4 * size, f"A model of {size:,} parameters", "Choose a smaller --model.")
    paths, found = {path.replace("/", "."): path for path in shapes}, {}
    # A checkpoint of the decoder alone has no prefix.
    paths |= {key.split(".", 1)[1]: path for key, path in paths.items() if key != "lm_head.weight"}
    for file in source.weight_files():
        try:
            with safetensors.safe_open(file, "np") as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    if key in paths:
                        array = tensors.get_tensor(key).astype(np.float32, copy=False)
                        found[paths[key]] = jnp.asarray(array.T if _is_flipped(key) else array)
                    elif not _UNUSED.fullmatch(key):
                        raise InputError(f"{source.name} has {key}, which is not implemented.")
        except safetensors.SafetensorError as error:
            raise InputError(f"{file} is damaged ({error}). Get a sound copy.") from error
    if wrong := [path for path, shape in shapes.items() if np.shape(found.get(path, 0)) != shape]:
        raise InputError(
            f"The weights of {source.name} lack {name_some(wrong, 3)}, or have other shapes than "
            "its config.json gives."
        )
    return found


def _is_flipped(key: str) -> bool:
    """Llama's linear layers are stored as `[outputs, inputs]`, and GPT-2's the other way."""
    return key.endswith("_proj.weight") and not key.endswith(".c_proj.weight")


def adapter_files(
    decoder: Decoder, source: Pretrained, adapters: Mapping[str, np.ndarray]
) -> dict[str, bytes]:
    """The folder that `peft.PeftModel.from_pretrained` loads, for adapters by path."""
    tensors = {
        f"base_model.model.{path.replace('/', '.')}.weight": np.ascontiguousarray(leaf.T)
        for path, leaf in adapters.items()
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "revision": None if source.name.startswith("/") else source.revision,
        "r": decoder.lora_rank,
        "lora_alpha": decoder.lora_rank,
        "target_modules": sorted({key.split(".")[-3] for key in tensors}),
        "fan_in_fan_out": decoder.arch.family == "gpt2",
        "inference_mode": True,
    }
    return {
        "adapter_model.safetensors": hub.library("safetensors.numpy").save(tensors),
        "adapter_config.json": json.dumps(config, indent=1).encode(),
    }
