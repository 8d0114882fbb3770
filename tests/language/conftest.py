"""Tiny random models in Hugging Face's layout, written without any of our code."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = [
    "<end>",
    "<unk>",
    *[
        "who",
        "is",
        "where",
        "lives",
        "in",
        "Ann",
        "Bob",
        "Cy",
        "Di",
        "Rome",
        "Oslo",
        "Bern",
        "Lima",
        "?",
    ],
]
CONFIGS = {
    "gpt2": {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 16},
    "llama": {"hidden_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    | {"num_hidden_layers": 1, "intermediate_size": 12, "rope_theta": 50, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 16},
}
CHAT_ML = (
    "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}<shut>{{ '\n' }}{% endfor %}"
    "{{ '<open>assistant\n' if add_generation_prompt }}"
)
_GPT2 = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
_GPT2 = {f"h.0.{name}": shape for name, shape in (_GPT2 | {"ln_1": (8,), "ln_2": (8,)}).items()}
_LLAMA = {f"self_attn.{x}_proj": (n, 8) for x, n in zip("qkvo", (8, 4, 4, 8), strict=True)}
_LLAMA |= {"mlp.gate_proj": (12, 8), "mlp.up_proj": (12, 8), "mlp.down_proj": (8, 12)}
_LLAMA |= {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
SHAPES = {
    "gpt2": {f"{name}.weight": shape for name, shape in (_GPT2 | {"ln_f": (8,)}).items()}
    | {f"{name}.bias": shape[-1:] for name, shape in (_GPT2 | {"ln_f": (8,)}).items()}
    | {"wte.weight": (16, 8), "wpe.weight": (16, 8), "h.0.attn.bias": (1, 1, 16, 16)},
    "llama": {f"model.layers.0.{name}.weight": shape for name, shape in _LLAMA.items()}
    | {"model.embed_tokens.weight": (16, 8), "model.norm.weight": (8,), "lm_head.weight": (16, 8)},
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a model's folder, and returns it with the weights."""

    def tiny(family, **changes):
        folder, rng = tmp_path_factory.mktemp(family), np.random.default_rng(0)
        config = CONFIGS[family] | {"model_type": family, "vocab_size": 16, "eos_token_id": 0}
        (folder / "config.json").write_text(json.dumps(config | changes))
        weights = {
            key: np.float32(rng.normal(float("weight" in key and len(shape) == 1), 0.4, shape))
            for key, shape in SHAPES[family].items()
        }
        save_file(weights, folder / "model.safetensors")
        tokenizer = Tokenizer(models.WordLevel({x: n for n, x in enumerate(WORDS)}, "<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder, weights

    return tiny


@pytest.fixture(scope="session")
def chatty(tiny):
    """Makes the folder of a model whose tokens are ASCII characters and three special ones."""

    def chatty(template=CHAT_ML):
        folder, weights = tiny("llama", vocab_size=131, max_position_embeddings=128)
        rng = np.random.default_rng(0)
        for key in ("model.embed_tokens.weight", "lm_head.weight"):
            # Rows of one length, so that each token is the likeliest in some direction.
            rows = rng.normal(size=(131, 8))
            weights[key] = np.float32(3 * rows / np.linalg.norm(rows, axis=1, keepdims=True))
        save_file(weights, folder / "model.safetensors")
        pieces = {"<eos>": 0} | {chr(code): code for code in range(1, 129)}
        tokenizer = Tokenizer(models.BPE(pieces, []))
        tokenizer.decoder = decoders.Fuse()
        tokenizer.add_special_tokens(["<eos>", "<open>", "<shut>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"chat_template": template, "eos_token": {"content": "<eos>"}}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    return chatty
