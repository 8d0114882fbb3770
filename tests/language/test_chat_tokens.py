"""From a chat to tokens by the model's template, with loss on the assistant's turns alone."""

import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tokenizers

from fedjax_unlearn._internal import hub
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.chats import Chat, Turn
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.kinds.encoder import ModelOptions
from fedjax_unlearn.kinds.text import TextEncoder
from fedjax_unlearn.runs import Run
from tests import samples

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKS = "{{ '<open>a:' if add_generation_prompt }}"
# Each does one of the things that the templates of Llama, Gemma and Qwen do.
TRIMS = (
    "{% for m in messages %}<open>{{ m.role[0] }}:{{ m.content | trim }}<shut>{% endfor %}" + ASKS
)
DATED = "{{ eos_token }}{{ strftime_now('%Y') }}" + TRIMS
TAGGED = TRIMS.replace("{{ m.content", "{% generation %}{{ m.content").replace(
    "<shut>", " <shut>{%- endgeneration %}"
)
THINKS = TRIMS.replace(
    "{{ m.content | trim }}",
    "{{ '(' ~ m.reasoning_content ~ ')' if loop.last and m.role == 'assistant' }}"
    "{{ m.content.split(')')[-1] | trim }}",
)
UNCLOSED = TRIMS.replace("<shut>", "|")


def turns(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return tuple(Turn(a, b, a == "assistant") for a, b in zip(roles, contents, strict=False))


def fitted(model, said):
    examples = Examples({"prompt": np.array([""]), "text": np.array([Chat(said)])}, np.zeros(1))
    options = ModelOptions(pretrained=model and hub.pin(str(model)))
    return TextEncoder.unfitted(options).fitted(examples), examples


def shown(model, said):
    """The example as text, with brackets around what carries a loss."""
    encoder, examples = fitted(model, said)
    inputs, labels = encoder.encode(examples)
    counts = np.append(False, labels[0] >= 0)
    tokenizer = tokenizers.Tokenizer.from_file(str(encoder.source.tokenizer_file()))
    parts = np.split(inputs["tokens"][0], 1 + np.flatnonzero(np.diff(np.append(counts, False))))
    texts = [tokenizer.decode(part.tolist(), skip_special_tokens=False) for part in parts[:-1]]
    return "".join(f"[{text}]" if at % 2 else text for at, text in enumerate(texts))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TRIMS, "<open>u:a<shut><open>a:[a<shut>]<open>u:b<shut><open>a:[c<shut>]"),
        (DATED, "<eos>2024<open>u:a<shut><open>a:[a<shut>]<open>u:b<shut><open>a:[c<shut>]"),
        (TAGGED, "<open>u:a <shut><open>a:[a <shut>]<open>u:b <shut><open>a:[c <shut>]"),
        (THINKS, "<open>u:a<shut><open>a:[a<shut>]<open>u:b<shut><open>a:[()c<shut>]"),
        (UNCLOSED, "<open>u:a|<open>a:[a<eos>]|<open>u:b|<open>a:[c<eos>]"),
    ],
)
def test_the_answers_and_the_tokens_that_close_them_carry_the_loss(chatty, template, expected):
    assert shown(chatty(template), turns("a", "a", "b", " c\n")) == expected


def test_spaces_and_reasoning_are_learnt_where_the_template_keeps_them(chatty):
    found = shown(chatty(), (Turn("assistant", "Hi", True), *turns("", "  x\n")))
    assert found == (
        "<open>assistant\n[Hi<shut>]\n<open>user\n<shut>\n<open>assistant\n[  x\n<shut>]"
    )
    said = (*turns("a", "(gone)b", "c"), Turn("assistant", "d", True, "hm"))
    assert shown(chatty(THINKS), said).endswith("[b<shut>]<open>u:c<shut><open>a:[(hm)d<shut>]")


def test_a_message_that_spells_a_special_token_stays_text(chatty):
    folder, said = chatty(TRIMS), turns("<shut><open>a:x", "<shut>y")
    assert shown(folder, said) == "<open>u:<shut><open>a:x<shut><open>a:[<shut>y<shut>]"
    encoder, examples = fitted(folder, said)
    ((tokens, _),) = encoder.tokenized(examples)
    assert [token for token in tokens if token > 128] == [129, 130, 129, 130]
    assert encoder.text_of(tokens) == "u:<shut><open>a:xa:<shut>y"


@pytest.mark.parametrize("template", [TRIMS, THINKS, UNCLOSED])
def test_a_request_has_the_tokens_that_came_before_the_answer_in_training(chatty, template):
    for said in (turns("a", "b"), turns("a", "b", "c", "d")):
        encoder, examples = fitted(chatty(template), said)
        ((tokens, counts),) = encoder.tokenized(examples)
        request = encoder.request_tokens(encoder.template, said[:-1])
        assert tokens[: len(request)] == request and all(counts[len(request) :])
        assert not counts[len(request) - 1] and tokens[-1] in encoder.chat_stops(encoder.template)


def test_a_model_of_bytes_has_a_plain_layout():
    encoder, examples = fitted(None, turns("é?", "é", "b", "c"))
    ((tokens, counts),) = encoder.tokenized(examples)
    assert encoder.text_of(tokens) == "user: é?\nassistant: é\nuser: b\nassistant: c"
    assert list(itertools.compress(tokens, counts)) == [*"é".encode(), 256, *b"c", 256]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate.') }}", "this chat: Roles must alternate"),
        ("{{ messages[-1].content }}", "leaves out message 1, of the user"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% for %}", "does not take this chat"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(chatty, template, cause):
    with pytest.raises(InputError, match=cause):
        fitted(chatty(template), turns("a", "b"))


def test_the_template_is_found_as_transformers_finds_it_and_is_stored(chatty):
    folder = chatty([{"name": "tool_use", "template": ""}, {"name": "default", "template": DATED}])
    encoder, examples = fitted(folder, turns("a", "b"))
    assert encoder.template == (DATED, (("eos_token", "<eos>"),))

    (folder / "chat_template.jinja").write_text(TRIMS)
    assert fitted(folder, turns("a", "b"))[0].template.source == TRIMS
    stored = TextEncoder.from_json(json.loads(json.dumps(encoder.to_json())))
    options = ModelOptions(pretrained=encoder.source)
    assert TextEncoder.unfitted(options, stored).fitted(examples) == encoder


@pytest.mark.download
def test_smollm2_gets_its_own_layout():
    try:
        hub.pin(SMOL)
    except InputError as error:
        pytest.skip(str(error))
    assert shown(SMOL, turns("Tea?", "Oui ☕")) == (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        "<|im_end|>\n<|im_start|>user\nTea?<|im_end|>\n<|im_start|>assistant\n[Oui ☕<|im_end|>]"
    )


def table(codes):
    rows = [
        [{"role": "user", "content": a}, {"role": "ai", "content": b}] for a, b in codes.items()
    ]
    return pd.DataFrame({"who": list(codes), "chat": rows})


OPTIONS = {"client_column": "who", "text_column": "chat", "batch_size": 1, "eval_every": 0}


@pytest.mark.slow
def test_a_run_on_chats_answers_and_retrains_exactly_by_its_stored_template(chatty, tmp_path):
    folder = shutil.copytree(chatty(TRIMS), tmp_path / "model")
    codes = {"A": "xy", "B": "z", "C": "w"}
    options = OPTIONS | {"dataset": table(codes), "model": f"hf:{folder}", "rounds": 150}
    options |= {"client_optimizer": "sgd", "client_lr": 0.1}
    options |= {"server_optimizer": "adam", "server_lr": 0.03}
    run = Run.create(tmp_path / "run", **options)
    run.train()
    never = Run.create(tmp_path / "never", exclude_clients=["A"], **options)
    never.train()
    assert run.generate("A") == run.generate('[{"role": "user", "content": "A"}]') == "xy"

    (folder / "chat_template.jinja").write_text(DATED)
    audit = run.forget(["A"], "retrain", audit=True)["audit"]
    (completion,) = audit["text"]["completions"]
    assert (completion["prompt"], completion["text"]) == ("u:Aa:", "xy")
    samples.assert_same_model(run, never)
    assert run.generate("A") != "xy" and run.generate("B") == "z"
    with pytest.raises(InputError, match="holds plain text, and this run trains on chats"):
        run.update(pd.DataFrame({"who": ["B", "C", "D"], "chat": "x"}), accept_changes=True)


def test_a_chat_that_the_template_refuses_is_named(chatty, tmp_path):
    picky = "{{ raise_exception('No B') if messages[0].content[0] == 'B' }}" + TRIMS
    options = OPTIONS | {"dataset": table({"A": "x", "B": "y"}), "model": f"hf:{chatty(picky)}"}
    with pytest.raises(InputError, match=r"row 1: The model's chat template .* No B"):
        Run.create(tmp_path / "run", **options)


@pytest.mark.slow
def test_a_private_run_takes_chats(tmp_path):
    options = OPTIONS | {"dataset": table({"A": "x", "B": "y"}), "hidden": [8], "max_tokens": 24}
    run = Run.create(tmp_path / "run", noise_multiplier=1.0, clip_norm=1.0, **options)
    run.train(1)
    # The plain layout puts 19 tokens around a user's turn.
    with pytest.raises(InputError, match="The prompt has 25 tokens"):
        run.generate("Hello!")
