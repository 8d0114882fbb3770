"""Text from a file to tokens, the measures of what is known by heart, and the rivals' losses."""

import json
import types

import jax
import numpy as np
import pytest

from fedjax_unlearn import federated, kinds, unlearning
from fedjax_unlearn._internal import tasks
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.audit import metrics
from fedjax_unlearn.data.dataset import Columns
from fedjax_unlearn.kinds.text import TextEncoder
from fedjax_unlearn.unlearning.methods import forget_losses
from tests import samples

COLUMNS = Columns(text_column="a", prompt_column="Q", client_column="who")
ROWS = [{"who": 7, "q": "é?", "a": "NA"}, {"a": 'x,\n"y"', "who": "007", "more": [1]}]


def test_json_lines_and_a_table_give_the_same_tokens(tmp_path):
    (tmp_path / "t.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)))
    (tmp_path / "t.csv").write_text('who;q;a\n7;é?;NA\n007;;"x,\n""y"""\n')
    one, other = (kinds.load(tmp_path / name, None, COLUMNS) for name in ("t.jsonl", "t.csv"))
    assert one.row_hashes.tolist() == other.row_hashes.tolist() and list(one.owners) == ["007", "7"]
    encoder = TextEncoder(None).fitted(one.train)
    inputs, labels = encoder.encode(one.train)
    assert inputs["tokens"][0].tolist() == [256, *"é? NA".encode(), 256, 0]
    assert labels.tolist() == [[-1, -1, -1, *b" NA", 256, -1], [*b'x,\n"y"', 256, -1]]
    assert "2 of 2 examples are cut" in TextEncoder(None, 4).warnings(one.train)[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"a": "x"', "line 2 is not one JSON"),
        ("[1]", "line 2 is not one JSON"),
        (r'{"a": "\ud800", "who": 1}', "line 2 is not one JSON"),
        ('{"who": 1}', "line 2: 'a' is empty"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "t.jsonl").write_text(f"{json.dumps(ROWS[0])}\n{line}\n")
    with pytest.raises(InputError, match=cause):
        kinds.load(tmp_path / "t.jsonl", None, COLUMNS)


def test_a_file_named_as_json_lines_is_read_as_json_or_not_at_all(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps(ROWS, indent=1))
    texts = kinds.load(tmp_path / "t.jsonl", None, COLUMNS).train.inputs["text"]
    assert texts.tolist() == [row["a"] for row in ROWS]
    (tmp_path / "t.jsonl").write_text("who,q,a\n7,Tea?,Yes.\n")
    with pytest.raises(InputError, match="line 1 is not one JSON"):
        kinds.load(tmp_path / "t.jsonl", None, COLUMNS)


def test_shakespeares_speakers_are_clients(real_data):
    play = kinds.load("shakespeare", real_data / "shakespeare")
    texts = play.train.inputs["text"]
    assert texts[play.owners["First Citizen"][0]].startswith("Before we proceed any further")
    assert max(map(len, texts)) == 80
    assert sum(len("".join(texts[rows])) >= 2000 for rows in play.owners.values()) == 99


def test_the_measures_leave_out_the_prompt_and_the_last_token():
    labels = np.array([[-1, 0, 0, 0, 0, 0, 0, -1]])
    chances = np.array([0.9, 0.8, 0.2, 0.4, 0.7, 0.9, 0.1, 0.5])
    logits = np.log([[chances, 1 - chances]]).swapaxes(1, 2)
    losses = tasks.next_token_loss(tasks.token_scores(logits, labels), labels)
    loss = -np.log(chances[1:7]).mean()
    expected = {"loss": loss, "perplexity": np.exp(loss), "exact_memorisation": 3 / 5}
    expected |= {"extraction_strength": 2 / 5, "min_k": np.log([0.2, 0.4]).mean()}
    assert metrics.summarize(metrics.Outputs(logits, losses, labels)) == pytest.approx(expected)


def test_the_rivals_losses_are_the_papers():
    total, start, count = np.array([6.0, 1, 0]), np.array([2.0, 3, 0]), np.array([3, 2, 0])

    def bounded(rise, beta):
        return 2 / beta * np.log1p(np.exp(-beta * np.array(rise))).mean()

    assert forget_losses._ascent(total, count, None) == pytest.approx(-7 / 5)
    assert forget_losses._preference(total, count, lambda: start, 0.1) == pytest.approx(
        bounded([4, -2], 0.1)
    )
    found = forget_losses._simple_preference(total, count, None, 4.5, 1)
    assert found == pytest.approx(bounded([1, -0.5], 4.5))


@pytest.mark.parametrize("name", ["grad_diff", "npo", "simnpo"])
def test_a_rival_raises_the_leavers_loss_and_spares_the_others(name):
    rows = {one: (np.eye(2, dtype="f4")[[n] * 4], np.ones(4, "f4")) for n, one in enumerate("ab")}
    line = federated.Model(lambda key: np.zeros(2, "f4"), jax.numpy.inner, federated.squared_error)
    trained = samples.trained(samples.line_federation(rows, line), 20)
    removal = unlearning.forget(*trained, "a", getattr(unlearning, name)(lr=0.02))
    before, after = (abs(one.params - 1) for one in (trained[1], removal.state))
    assert after[0] > before[0] + 0.05 and after[1] < before[1]


def test_the_default_retrains_once_an_approximation_has_harmed_the_others():
    request = types.SimpleNamespace(options=RemovalConfig())
    choose_fn, info = unlearning.auto().choose_fn, {"estimated_error": 0.1}
    assert choose_fn(request, [(unlearning.coupled(), info | {"harm": 0.04})]) is None
    method, why = choose_fn(request, [(unlearning.coupled(), info | {"harm": 0.5})])
    assert method.exact and "50%" in why
