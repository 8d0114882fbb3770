"""Our logits, adapters, speed and memory, beside `transformers` with PEFT.

    python -m experiments.language.beside_peft --tofu=full.jsonl --peer=PYTHON

The peer's Python has `torch`, `transformers` and `peft`.
"""

import json
import resource
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags

from experiments import recording
from experiments.language import tofu
from fedjax_unlearn._internal import hub, outputs, trees
from fedjax_unlearn.kinds.text import TextEncoder
from fedjax_unlearn.models.language import checkpoints, next_token
from fedjax_unlearn.models.language.transformers import Decoder

_TOFU = flags.DEFINE_string("tofu", None, "TOFU's full split, as JSON Lines.", required=True)
_PEER = flags.DEFINE_string("peer", None, "The peer's Python.", required=True)
_PARTS = flags.DEFINE_list("parts", "speed,agreement", "What to measure.")

MODELS = tofu.DISTILGPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"
_COHORT, _ROWS, _TOKENS, _ROUNDS = 16, 8, 32, 3


def _peer(function: str, *args: Any) -> Any:
    command = [_PEER.value, str(Path(__file__).with_name("peer.py")), function, json.dumps(args)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def agreement(folder: Path) -> dict[str, Any]:
    """The largest difference of a logit, without adapters and with random ones."""
    found = {}
    for name in MODELS:
        source = hub.pin(name)
        decoder = Decoder(checkpoints.architecture(source), 8)
        model = checkpoints.with_base(next_token.as_model(decoder), source)
        (tokens,) = TextEncoder(source).tokens_of(["People have a right to be forgotten, and so"])
        like = jax.eval_shape(model.init_fn, jax.random.key(0))
        random = optax.tree.scale(0.02, optax.tree.random_like(jax.random.key(0), like))
        files = checkpoints.adapter_files(decoder, source, trees.flatten(jax.device_get(random)))
        outputs.write_folder(folder / "adapters", files)
        _peer("logits", name, str(folder / "adapters"), tokens)
        theirs, logits_fn = (
            np.load(folder / "adapters/logits.npz"),
            jax.jit(next_token.logits, static_argnums=0),
        )
        found[name] = {"effect_of_adapters": float(abs(theirs["tuned"] - theirs["base"]).max())}
        for key, adapters in (("base", optax.tree.zeros_like(random)), ("tuned", random)):
            ours = logits_fn(decoder, model.whole(adapters), np.array([tokens]))[0]
            found[name][key] = float(abs(ours - theirs[key]).max())
    return found


def speed(folder: Path) -> dict[str, Any]:
    """Steady tokens a second on the same padded batches, and this process's peak memory."""
    options = {"batch_size": _ROWS, "max_tokens": _TOKENS, "client_optimizer": "adam"}
    federation, _ = tofu.federation(
        Path(_TOFU.value), range(_COHORT), _ROWS, client_lr=1e-3, **options
    )
    ends = [time.perf_counter() for _ in federation.rounds(federation.init(0), _ROUNDS)]
    inputs, labels = federation.clients.read(np.arange(_COHORT * _ROWS))
    path = folder / "examples.npz"
    np.savez(path, tokens=inputs["tokens"], labels=labels)
    theirs = _peer("speed", tofu.DISTILGPT2, str(path), _ROWS, _ROUNDS)
    return {
        "ours": labels.size / np.diff(ends).mean(),
        "peft": labels.size / np.mean(theirs["seconds"][1:]),
        "versions": theirs["versions"],
        "peak_gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def main(_: Sequence[str]) -> None:
    for part in (one for one in (speed, agreement) if one.__name__ in _PARTS.value):
        with tempfile.TemporaryDirectory() as folder:
            recording.record("language", part.__name__, part(Path(folder)))


if __name__ == "__main__":
    app.run(main)
