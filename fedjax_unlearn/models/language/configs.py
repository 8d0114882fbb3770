"""Reads a pretrained model's `config.json` as an `Architecture`, or refuses it by name.

A key that a file leaves out has the value that `transformers` gives it for that family.
"""

from collections.abc import Mapping
from typing import Any

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.hub import Pretrained
from fedjax_unlearn.models.language.transformers import ACTIVATIONS, Architecture, Reach, Rope

_FULL, _SLIDING = "full_attention", "sliding_attention"
_QWEN = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"activation_function": "gelu_new", "tie_word_embeddings": True},
    "llama": {"max_position_embeddings": 2048},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3_text": {
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
}
# The options that change what a model computes, with the one value of each that is implemented.
_FIXED = {
    "auto_map": None,
    "quantization_config": None,
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


def configured(source: Pretrained) -> Architecture:
    """Gives the architecture that `config.json` describes, without a look at the weights.

    Args:
        source: The pretrained model.
    """
    config = source.config()
    family = config.get("model_type")
    try:
        if family not in _DEFAULTS:
            raise NotImplementedError(f"model_type={family}")
        config = _DEFAULTS[family] | config
        _require_fixed(config)
        found = _gpt2(config) if family == "gpt2" else _rotary(config)
        if found.activation not in ACTIVATIONS:
            raise NotImplementedError(f"the activation {found.activation}")
    except NotImplementedError as error:
        raise InputError(
            f"{source.name} has {error}, which is not implemented. Use a text-only GPT-2, Llama, "
            "Qwen 2, Qwen 3 or Gemma 3 model."
        ) from None
    except KeyError as error:
        raise InputError(f"The config.json of {source.name} has no {error}.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"The config.json of {source.name} is damaged ({error}).") from error
    return found


def _require_fixed(options: Mapping[str, Any]) -> None:
    for key, value in _FIXED.items():
        if options.get(key) not in (None, value):
            raise NotImplementedError(f"{key}={options[key]}")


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
        activation=config["activation_function"],
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        is_tied=config["tie_word_embeddings"],
    )


def _rotary(config: Mapping[str, Any]) -> Architecture:
    """Llama, and the families that vary it."""
    family = config["model_type"]
    is_gemma = family == "gemma3_text"
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    has_bias = family != "qwen2" and config.get("attention_bias", False)
    return Architecture(
        family,
        config["vocab_size"],
        config["max_position_embeddings"],
        width,
        config["num_hidden_layers"],
        heads,
        key_heads=config.get("num_key_value_heads") or heads,
        head_width=config.get("head_dim") or width // heads,
        inner_width=config["intermediate_size"],
        activation=config["hidden_activation"] if is_gemma else config.get("hidden_act") or "silu",
        norm_eps=config.get("rms_norm_eps", 1e-6),
        is_tied=config.get("tie_word_embeddings", False),
        reaches=tuple(_reach(config, kind) for kind in _layer_types(config)),
        qkv_bias=has_bias or family == "qwen2",
        output_bias=has_bias,
        mlp_bias=family == "llama" and config.get("mlp_bias", False),
        has_head_norms=is_gemma or family == "qwen3",
        has_output_norms=is_gemma,
        has_norm_offset=is_gemma,
        embedding_scale=width**0.5 if is_gemma else None,
        score_scale=config["query_pre_attn_scalar"] ** -0.5 if is_gemma else None,
    )


def _layer_types(config: Mapping[str, Any]) -> list[str]:
    """Whether each layer attends to all earlier positions, or to a sliding window of them."""
    family = config["model_type"]
    layers = range(config["num_hidden_layers"])
    if family == "llama":
        if config.get("sliding_window"):
            raise NotImplementedError(f"sliding_window={config['sliding_window']}")
        return [_FULL for _ in layers]
    if config.get("layer_types"):
        if len(config["layer_types"]) != len(layers):
            raise ValueError("layer_types does not have one entry for each layer")
        return config["layer_types"]
    if family == "gemma3_text":
        return [_SLIDING if (at + 1) % config["sliding_window_pattern"] else _FULL for at in layers]
    slides = config.get("use_sliding_window") and config["sliding_window"]
    return [_SLIDING if slides and at >= config["max_window_layers"] else _FULL for at in layers]


def _reach(config: Mapping[str, Any], layer_type: str) -> Reach:
    """`transformers` 4 wrote `rope_theta` and `rope_scaling`, and 5 writes `rope_parameters`."""
    if layer_type not in (_FULL, _SLIDING):
        raise NotImplementedError(f"a layer of type {layer_type}")
    scaling = config.get("rope_scaling") or {}
    parameters = config.get("rope_parameters") or {}
    theta = config.get("rope_theta", 10_000)
    if config["model_type"] != "gemma3_text":
        rope = scaling or parameters
        rope = rope.get(layer_type, rope)
    elif layer_type == _FULL:
        rope = (parameters.get(_FULL) or {}) | scaling
    else:
        rope = parameters.get(_SLIDING) or {}
        theta = config["rope_local_base_freq"]
    window = int(config["sliding_window"]) if layer_type == _SLIDING else None
    return Reach(_rope({"rope_theta": theta} | rope, config), window)


def _rope(rope: Mapping[str, Any], config: Mapping[str, Any]) -> Rope:
    _require_fixed(rope)
    theta = float(rope["rope_theta"])
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, float(rope["factor"]))
    if kind != "llama3":
        raise NotImplementedError(f"rope_type={kind}")
    key = "original_max_position_embeddings"
    context = config.get(key) or rope.get(key) or config["max_position_embeddings"]
    band = rope["low_freq_factor"] / context, rope["high_freq_factor"] / context
    return Rope(theta, float(rope["factor"]), band)
