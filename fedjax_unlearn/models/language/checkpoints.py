"""Hugging Face's layouts: reads a pretrained model, and writes adapters as PEFT reads them."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import hub, imports, limits, trees
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.hub import Pretrained
from fedjax_unlearn.federated import Model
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
# Buffers that older checkpoints hold.
_UNUSED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|inv_freq)")
_HEAD = "lm_head.weight"
_EMBEDDINGS = {"gpt2": "transformer.wte.weight", "llama": "model.embed_tokens.weight"}


@functools.lru_cache(maxsize=4)
def architecture(source: Pretrained) -> Architecture:
    """Gives the architecture that `transformers` would load from a model's files.

    It differs from `configured` in one case: a stored head that differs from the embedding is used
    even if the configuration ties the two.

    Args:
        source: The pretrained model.
    """
    arch = configured(source)
    size = sum(math.prod(shape) for shape in _shapes(arch).values())
    limits.require_memory(4 * size, f"A model of {size:,} parameters", "Choose a smaller --model.")
    if not arch.is_tied or source.reading == hub.FIRST_READING:
        return arch
    files = _files_by_key(source)
    keys = [key for key in (*_spellings(_EMBEDDINGS[arch.family]), _HEAD) if key in files]
    if _HEAD not in keys or len(keys) == 1:
        return arch
    embedding, head = (_tensor(files[key], key) for key in (keys[0], _HEAD))
    return arch._replace(is_tied=np.array_equal(embedding, head))


def configured(source: Pretrained) -> Architecture:
    """Gives the architecture that `config.json` describes, without a look at the weights.

    Whatever is not implemented is refused by name.

    Args:
        source: The pretrained model.
    """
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
    width = config["n_embd"]
    heads = config["n_head"]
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
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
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
    """Freezes the pretrained weights in a model, so that only its adapters train.

    Args:
        model: A decoder's model, with adapters.
        source: The pretrained model.
    """
    base = _weights(source)
    gaps = dict.fromkeys(base)
    return model._replace(init_fn=lambda key: trees.replace(model.init_fn(key), gaps), frozen=base)


# One copy serves every model and run that is built on it.
@functools.lru_cache(maxsize=1)
def _weights(source: Pretrained) -> dict[str, jax.Array]:
    arch = architecture(source)
    files = _files_by_key(source)
    shapes = _shapes(arch)
    embedding = _EMBEDDINGS[arch.family]
    paths = {key: path for path in shapes for key in _spellings(path.replace("/", "."))}
    # Of a tied pair, a file may hold both or either.
    if arch.is_tied and files.keys().isdisjoint(_spellings(embedding)):
        paths[_HEAD] = embedding
    found = {}
    for key, file in files.items():
        if key in paths:
            array = _tensor(file, key)
            found[paths[key]] = jnp.asarray(array.T if _is_flipped(key) else array)
        elif key != _HEAD and not _UNUSED.fullmatch(key):
            raise InputError(f"{source.name} has {key}, which is not implemented.")
    wrong = [path for path, shape in shapes.items() if np.shape(found.get(path, 0)) != shape]
    if wrong:
        raise InputError(
            f"The weights of {source.name} lack {name_some(wrong, 3)}, or have other shapes than "
            "its config.json gives."
        )
    return found


@functools.lru_cache(maxsize=4)
def _shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter, by its path."""
    like = jax.eval_shape(next_token.as_model(Decoder(arch)).init_fn, jax.random.key(0))
    return {path: leaf.shape for path, leaf in trees.flatten(like).items()}


def _spellings(key: str) -> tuple[str, ...]:
    """The key, and the key without its prefix, as a checkpoint of the decoder alone has it."""
    return (key,) if key == _HEAD else (key, key.split(".", 1)[1])


def _files_by_key(source: Pretrained) -> dict[str, Path]:
    """The file that holds each tensor. Where two shards hold a tensor, the index decides."""
    held: dict[str, Path] = {}
    indexed: dict[str, Path] = {}
    for file, listed in source.weight_files().items():
        with _opened(file) as tensors:
            held |= dict.fromkeys(tensors.keys(), file)
            indexed |= dict.fromkeys(set(tensors.keys()).intersection(listed or ()), file)
    return held | indexed


def _tensor(file: Path, key: str) -> np.ndarray:
    with _opened(file) as tensors:
        return tensors.get_tensor(key).astype(np.float32, copy=False)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    safetensors = imports.optional("safetensors", "text", "A pretrained model")
    try:
        with safetensors.safe_open(file, "np") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        raise InputError(f"{file} is damaged ({error}). Get a sound copy.") from error


def _is_flipped(key: str) -> bool:
    """Llama's linear layers are stored as `[outputs, inputs]`, and GPT-2's the other way."""
    return key.endswith("_proj.weight") and not key.endswith(".c_proj.weight")


def adapter_files(
    decoder: Decoder, source: Pretrained, adapters: Mapping[str, np.ndarray]
) -> dict[str, bytes]:
    """Gives the files of a folder that `peft.PeftModel.from_pretrained` loads, by name.

    Args:
        decoder: The Flax module.
        source: The pretrained model.
        adapters: The trained arrays, by path.
    """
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
        "adapter_model.safetensors": imports.optional(
            "safetensors.numpy", "text", "A pretrained model"
        ).save(tensors),
        "adapter_config.json": json.dumps(config, indent=1).encode(),
    }
