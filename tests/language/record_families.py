"""Has `transformers` and PEFT write the small random models in `families/`, with their logits.

    PYTHON tests/language/record_families.py

That Python has `torch`, `transformers` and `peft`. The stored files come from versions 2.13, 5.27
and 0.22. A family that already has a folder is left alone.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("families")
TOKENS = np.random.RandomState(0).randint(16, size=24).tolist()
_SIZES = {"vocab_size": 16, "hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32}
_SIZES |= {"bos_token_id": 1, "eos_token_id": 0}
_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
_LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 2.0}
# In the keys of `transformers` 4, which the models on the hub have. Each window is shorter than
# the text, and Llama's rates lie under, within and over its band.
CONFIGS = {
    "llama": {"head_dim": 16, "rope_theta": 100, "rope_scaling": _LLAMA_3}
    | {"tie_word_embeddings": True},
    "qwen2": {"rope_theta": 200, "use_sliding_window": False, "sliding_window": 3}
    | {"max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 8, "rope_theta": 300, "use_sliding_window": True, "sliding_window": 5}
    | {"max_window_layers": 1},
    "gemma3_text": {"head_dim": 8, "query_pre_attn_scalar": 5, "rope_theta": 400}
    | {"rope_local_base_freq": 20, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    | {"sliding_window": 4, "sliding_window_pattern": 2},
}


def record(family):
    import peft
    import torch
    import transformers

    def shaken(model):
        for one in model.parameters():
            if one.requires_grad:
                one.data += 0.3 * torch.randn_like(one)
        return model

    torch.manual_seed(0)
    folder, loader = FOLDER / family, transformers.AutoModelForCausalLM
    older = _SIZES | CONFIGS[family] | {"model_type": family}
    folder.mkdir(parents=True)
    (folder / "config_4.json").write_text(json.dumps(older) + "\n")
    config = transformers.AutoConfig.from_pretrained(folder / "config_4.json")
    shaken(loader.from_config(config)).bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()

    model = loader.from_pretrained(folder, dtype=torch.float32).eval()
    base = model(torch.tensor([TOKENS])).logits[0].detach()
    lora = peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear")
    model = shaken(peft.get_peft_model(model, lora)).eval()
    tuned = model(torch.tensor([TOKENS])).logits[0].detach()
    np.savez(folder / "logits.npz", base=base.numpy(), tuned=tuned.numpy())
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        shutil.copy(Path(saved, "adapter_model.safetensors"), folder)


if __name__ == "__main__":
    for name in CONFIGS:
        if not (FOLDER / name).exists():
            record(name)
