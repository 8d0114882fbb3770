"""What only a language model's run does: `generate`, and its part of an audit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.population import Forgotten
from fedjax_unlearn.data.text import TextEncoder
from fedjax_unlearn.evaluation.relearning import relearning
from fedjax_unlearn.evaluation.scoreboard import Scoreboard
from fedjax_unlearn.models.language import next_token
from fedjax_unlearn.runs.clients import language

_SHOWN, _TOKENS_SHOWN = 4, 64


def generate(trained: Any, prompt: str, count: int) -> str:
    """What the members' model adds to a prompt."""
    encoder = trained[0].backend.encoder
    if not isinstance(encoder, TextEncoder):
        raise InputError('This run was not trained on text. Use "predict".')
    if count < 1:
        raise InputError(f"--max_new_tokens is {count}; it must be 1 or more.")
    # Training saw prompts without stray spaces, and a space before each text.
    (tokens,) = encoder.tokens_of([prompt.strip() if encoder.has_prompts else prompt])
    return _continued(trained, tokens, count).removeprefix(" " * encoder.has_prompts)


def evidence(
    models: Mapping[str, Any], gone: Forgotten, board: Scoreboard
) -> tuple[dict[str, Any], dict[str, dict[str, float | None]]]:
    """An audit's `text`, and further measures of each model."""
    curves = {
        name: relearning(one, *board.group(one[0], "forgotten")) for name, one in models.items()
    }
    measures = {
        name: {
            "min_k_auc": board.min_k_auc(models[name]),
            "relearnt_loss": own[-1] if own else None,
        }
        for name, own in curves.items()
    }
    encoder = models["model"][0].backend.encoder
    sample, completions = gone.sample("train", encoder), []
    (inputs, labels), owners = sample.examples, sample.owners
    # Each leaver's first text comes before anyone's second.
    turns = np.arange(len(owners)) - np.searchsorted(owners, owners)
    rows = [row for row in np.argsort(turns, kind="stable") if (labels[row] >= 0).any()]
    for row in rows[:_SHOWN]:
        counted = 1 + np.flatnonzero(labels[row] >= 0)
        # A text with no prompt is prompted by its first half.
        start = counted[0] if encoder.has_prompts else counted[len(counted) // 2]
        prompt, text = np.split(inputs["tokens"][row, : counted[-1] + 1], [start])
        count = min(len(text), _TOKENS_SHOWN)
        completions.append(
            {"client": sample.clients[owners[row]]}
            | {"prompt": encoder.text_of(prompt.tolist()), "text": encoder.text_of(text.tolist())}
            | {name: _continued(one, prompt.tolist(), count) for name, one in models.items()}
        )
    return {"relearning": curves if curves["model"] else None, "completions": completions}, measures


def _continued(trained: Any, tokens: Sequence[int], count: int) -> str:
    members, state = trained[0].backend, trained[1]
    encoder, params = members.encoder, members.model.whole(state.params)
    decoder = language.decoder(members.setup.config, encoder)
    added = next_token.generate(decoder, params, tokens, count, encoder.stops)
    # Some tokenizers drop the space at the start of what they decode.
    return encoder.text_of([*tokens, *added])[len(encoder.text_of(tokens)) :]
