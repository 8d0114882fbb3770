"""`transformers` and PEFT, for `beside_peft`. It runs in an environment of its own."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers


def logits(name: str, adapters: str, tokens: list[int]) -> dict[str, Any]:
    """Saves those of the base, and of the base with the adapters."""
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    with torch.no_grad():
        plain = base(torch.tensor([tokens])).logits[0].numpy()
        tuned = peft.PeftModel.from_pretrained(base, adapters)(torch.tensor([tokens])).logits[0]
    np.savez(Path(adapters) / "logits.npz", base=plain, tuned=tuned.numpy())
    return {}


def speed(name: str, examples: str, batch_size: int, epochs: int) -> dict[str, Any]:
    """Seconds for each epoch of plain fine-tuning, with no dropout and no federation."""
    off = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, **off)
    config = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 1e-3)
    arrays, seconds = np.load(examples), []
    tokens, labels = (torch.tensor(arrays[key]).long() for key in ("tokens", "labels"))
    for _ in range(epochs):
        started = time.perf_counter()
        for x, y in zip(tokens.split(batch_size), labels.split(batch_size), strict=True):
            found = model(x[:, :-1], use_cache=False).logits.flatten(0, 1)
            torch.nn.functional.cross_entropy(found, y.flatten(), ignore_index=-1).backward()
            optimizer.step()
            optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return {
        "seconds": seconds,
        "versions": [one.__version__ for one in (torch, transformers, peft)],
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
