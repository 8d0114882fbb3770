"""A run's options as a language model, with its encoder."""

import functools
from typing import Any

import jax

from fedjax_unlearn._internal import hosts, hub
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.text import TextEncoder
from fedjax_unlearn.federated import Model, client_mesh
from fedjax_unlearn.models import adapters
from fedjax_unlearn.models.language import checkpoints, next_token
from fedjax_unlearn.models.language.transformers import Decoder
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.runs.config import Config, TrainConfig

# Clients train side by side until a step has about this many tokens. They share the base's weights,
# so the products with those get wider, and each token has a row of logits.
_TOKENS_ON_A_CPU, _TOKENS_ELSEWHERE = 512, 8192


def require_fit(config: Config, is_text: bool) -> None:
    """Refuses text with a model or an option for other data, and the reverse."""
    train, data = config.train, config.data
    if is_text and not (train.pretrained or train.model == "transformer"):
        raise InputError(f"--model={train.model} does not take text. Use transformer or hf:NAME.")
    if not is_text and (train.pretrained or train.model == "transformer"):
        raise InputError(f"--model={train.model} takes text. Name its column with --text_column.")
    asked = {
        "selection": train.selection != "none",
        "label_noise": data.label_noise,
        "backdoor_clients": data.backdoor_clients,
    }
    for flag in (flag for flag, value in asked.items() if value and is_text):
        raise InputError(f"--{flag} is not for text. Leave it out.")


def unfitted_encoder(config: TrainConfig, stored: TextEncoder | None = None) -> TextEncoder:
    """The tokenizer, once the model is known to take its tokens and so many of them.

    Args:
        config: The run's options.
        stored: The encoder that the run has, if any. Its way of reading the model is kept.
    """
    source = config.pretrained
    if source:
        source = stored.source if stored else hub.pin(source.name, source.revision)
    encoder = TextEncoder(source, config.max_tokens or 0)
    if source:
        encoder.require_tokens_under(checkpoints.configured(source).vocabulary)
    if encoder.length > encoder.context:
        raise InputError(
            f"--max_tokens is {encoder.length}, and the model takes {encoder.context}."
        )
    return encoder


def decoder(config: TrainConfig, encoder: TextEncoder) -> Decoder:
    """The Flax module."""
    if encoder.source is None:
        return next_token.small_decoder(encoder.vocabulary, encoder.length, config.hidden)
    return Decoder(checkpoints.architecture(encoder.source), config.lora_rank)


def model(config: TrainConfig, encoder: TextEncoder, start: Start) -> Model:
    """The same as a `Model`, on its frozen base if it has one."""
    return _model(decoder(config, encoder), encoder.source, config.compute_dtype, start)


def placement(config: TrainConfig, encoder: TextEncoder) -> dict[str, Any]:
    """The keywords of `Federation` that say where clients train, and how many side by side."""
    is_cpu = jax.default_backend() == "cpu"
    if is_cpu and encoder.source is None:
        return {}
    tokens = _TOKENS_ON_A_CPU if is_cpu else _TOKENS_ELSEWHERE
    width = config.chunk_size or max(1, tokens // (config.batch_size * encoder.length))
    # One CPU device spreads products so large over all the cores, and holds the base once.
    is_alone = is_cpu and not hosts.are_several()
    return {"chunk_size": width, "mesh": client_mesh(jax.devices()[:1]) if is_alone else None}


# Small, since each entry keeps its base in memory.
@functools.lru_cache(maxsize=2)
def _model(module: Decoder, source: hub.Pretrained | None, dtype: str, start: Start) -> Model:
    found = adapters.computing_in(dtype, next_token.as_model(module))
    return start.applied_to(checkpoints.with_base(found, source) if source else found)
