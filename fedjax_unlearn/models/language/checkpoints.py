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
from fedjax_unlearn.models.language import configs, next_token
from fedjax_unlearn.models.language.transformers import Architecture, Decoder

# Buffers that older checkpoints hold.
_UNUSED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|inv_freq)")
_HEAD = "lm_head.weight"


@functools.lru_cache(maxsize=4)
def architecture(source: Pretrained) -> Architecture:
    """Gives the architecture that `transformers` would load from a model's files.

    It differs from `configs.configured` in one case: a stored head that differs from the embedding
    is used even if the configuration ties the two.

    Args:
        source: The pretrained model.
    """
    arch = configs.configured(source)
    size = sum(math.prod(shape) for shape in _shapes(arch).values())
    config = source.config()
    dtype = _held_as(config.get("dtype") or config.get("torch_dtype"))
    what = f"A model of {size:,} parameters"
    limits.require_memory(dtype.itemsize * size, what, "Choose a smaller --model.")
    if not arch.is_tied or source.reading == hub.FIRST_READING:
        return arch
    files = _files_by_key(source)
    keys = [key for key in (*_spellings(arch.embedding), _HEAD) if key in files]
    if _HEAD not in keys or len(keys) == 1:
        return arch
    embedding, head = (_tensor(files[key], key) for key in (keys[0], _HEAD))
    return arch._replace(is_tied=np.array_equal(embedding, head))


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
    embedding = arch.embedding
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
        array = tensors.get_tensor(key)
    return array.astype(_held_as(array.dtype), copy=False)


def _held_as(stored: Any) -> np.dtype:
    """Weights in bfloat16 stay so on an accelerator. A CPU would widen them in every step."""
    stays = str(stored) == "bfloat16" and jax.default_backend() != "cpu"
    return np.dtype(jnp.bfloat16 if stays else np.float32)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    safetensors = imports.optional("safetensors", "text", "A pretrained model")
    try:
        with safetensors.safe_open(file, "np") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        raise InputError(f"{file} is damaged ({error}). Get a sound copy.") from error


def _is_flipped(key: str) -> bool:
    """Linear layers are stored as `[outputs, inputs]`, except for GPT-2's."""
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
