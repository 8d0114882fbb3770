"""Chats and texts as people save them: every layout gives the same rows, or a clear error."""

import gzip
import json
import types

import pandas as pd
import pytest

from fedjax_unlearn import kinds
from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.chats import Chat, Turn
from fedjax_unlearn.data.dataset import Columns
from fedjax_unlearn.kinds.text import TextEncoder

SAID = [("system", "Be brief."), ("user", 'It\'s "tea"?\n'), ("assistant", "  Oui, café.")]
CHAT = Chat(tuple(Turn(role, content, role == "assistant") for role, content in SAID))
MESSAGES = [{"role": role, "content": content} for role, content in SAID]
SHARED = [
    {"from": a, "value": b} for a, (_, b) in zip(["system", "human", "gpt"], SAID, strict=True)
]
BODIES = [
    "    return x\n",
    "\tpass ",
    "a  b\n\n  c",
    "007",
    "None",
    '{"n": 1}',
    '[{"role": "user"}]',
]


def write_lines(frame, path):
    frame.to_json(path, orient="records", lines=True)


def write_through_parquet(frame, path):
    """As `datasets` does, which leaves NumPy's `repr` of a list in the cell."""
    frame.to_parquet(path)
    pd.read_parquet(path).to_csv(path, index=False)


def write_folder(frame, path):
    path.mkdir()
    frame[:1].to_csv(path / "a.csv", index=False)
    write_lines(frame[1:], path / "b.jsonl")


WRITERS = {
    "t.jsonl": write_lines,
    "t.jsonl.gz": write_lines,
    "t.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "t.parquet": pd.DataFrame.to_parquet,
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2),
    "numpy.csv": write_through_parquet,
    "folder": write_folder,
}


def read(source, reading=3, **columns):
    columns = Columns(**{"text_column": "text", "client_column": "who"} | columns)
    return kinds.load(source, None, columns, reading=reading)


@pytest.fixture
def lines(tmp_path):
    def lines(*rows):
        text = "".join(json.dumps({"who": "Ann"} | row) + "\n" for row in rows)
        (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(text.encode()))
        return tmp_path / "t.jsonl.gz"

    return lines


@pytest.mark.parametrize("name", [*WRITERS, "frame"])
@pytest.mark.parametrize(("cells", "expected"), [(BODIES, BODIES), ([MESSAGES] * 3, [CHAT] * 3)])
def test_every_format_gives_the_texts_and_chats_as_written(tmp_path, name, cells, expected):
    frame = pd.DataFrame({"who": [f"C{n}" for n in range(len(cells))], "text": cells})
    if name in WRITERS:
        WRITERS[name](frame, tmp_path / name)
    assert (
        read(tmp_path / name if name in WRITERS else frame).train.inputs["text"].tolist()
        == expected
    )


@pytest.mark.parametrize(
    "content",
    [
        'who, text, more\nAnn, a, 1\nBob, "  b", 2\n',
        "who, text, more\nAnn, a, 1\nBob,   b, 2\n",
        " who , text , more \nAnn,a,1\nBob,  b,2\n",
        'who  ,text  ,more\nAnn  ,a     ,1\nBob  ,"  b",2\n',
        'Title\n\nwho,text,more\r\nAnn,a,1\r\n\r\n"Bob",  b,2\r\nwho,text,more\r\n',
    ],
)
def test_spaces_that_pad_the_columns_are_no_part_of_a_text(tmp_path, content):
    (tmp_path / "t.csv").write_text(content)
    assert read(tmp_path / "t.csv").train.inputs["text"].tolist() == ["a", "  b"]


def test_a_quoted_cell_without_padding_leaves_the_others_padded(tmp_path):
    (tmp_path / "t.csv").write_text('who, text\nAnn," a, b"\nBob, c\n')
    assert read(tmp_path / "t.csv").train.inputs["text"].tolist() == [" a, b", "c"]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"text": SHARED}, None),
        ({"text": json.dumps(MESSAGES)}, None),
        ({"text": {"messages": MESSAGES}}, None),
        ({"text": [{"Role": a.upper(), "Content": b, "tool_calls": None} for a, b in SAID]}, None),
        ({"text": {"role": [a for a, _ in SAID], "content": [b for _, b in SAID]}}, None),
        ({"text": [{"role": a, "parts": [{"text": b[:2]}, b[2:]]} for a, b in SAID]}, None),
        ({"text": [{"role": a, "content": [{"type": "text", "text": b}]} for a, b in SAID]}, None),
        ({"text": [{"role": "system", "content": ""}, *MESSAGES, MESSAGES[1]]}, None),
        ({"system": "Be brief.", "text": SHARED[1:]}, None),
        ({"rules": "Be brief.", "text": MESSAGES[1:]}, "rules"),
        ({"q": MESSAGES[:2], "text": MESSAGES[2:]}, "q"),
        ({"q": MESSAGES[:2], "text": MESSAGES[2]}, "q"),
        ({"q": MESSAGES[:2], "text": SAID[2][1]}, "q"),
        ({"q": MESSAGES[:2], "text": MESSAGES}, "q"),
        ({"q": SAID[1][1], "text": MESSAGES}, "q"),
    ],
)
def test_every_layout_gives_the_same_chat(lines, row, prompt):
    inputs = read(lines(row), prompt_column=prompt).train.inputs
    assert (inputs["prompt"].tolist(), inputs["text"].tolist()) == ([""], [CHAT])


def test_answers_in_a_prompt_or_of_no_weight_are_not_learnt(lines):
    later = [MESSAGES[1], MESSAGES[2] | {"weight": 0}, MESSAGES[1], {"role": "ai", "content": 42}]
    (chat,) = read(lines({"q": MESSAGES, "text": later}), prompt_column="q").train.inputs["text"]
    assert [turn.content for turn in chat.turns if turn.is_learnt] == ["42"]
    assert len(chat.turns) == 7


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("Plain.", "line 1 holds a chat, and .* line 2 holds plain text"),
        ([], "line 2: 'text' is empty"),
        (["Tea?", "Yes."], "line 2: 'text' holds a list or an object that is no chat"),
        ({"text": ["Paris"], "start": [3]}, "no chat"),
        (MESSAGES[:2], "line 2: 'text' has no turn of the assistant"),
        ([{"role": "Bob", "content": "Hi"}], "a turn of 'bob'"),
        ([{"role": "assistant", "content": " "}], "an empty turn"),
        ([{"role": "assistant", "message": "Hi"}], 'no "content"'),
        ([{"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}], "call to a tool"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "no text .'image_url'"),
        (json.dumps(MESSAGES)[:60], "line 2: 'text' starts as a chat, and is cut off"),
    ],
)
def test_a_row_that_cannot_be_learnt_is_named(lines, cell, cause):
    with pytest.raises(InputError, match=cause):
        read(lines({"text": MESSAGES}, {"text": cell}))


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("Q:", "a", ("Q:", " a")),
        ("Q:", " a", ("Q:", " a")),
        ("Q: ", "a", ("Q:", " a")),
        ("  def f():\n", "    pass\n", ("  def f():\n", "    pass\n")),
        ("Q:\n", "a", ("Q:\n", "a")),
    ],
)
def test_a_space_is_added_only_where_none_parts_prompt_and_text(lines, prompt, text, expected):
    examples = read(lines({"q": prompt, "text": text}), prompt_column="q").train
    ((tokens, counts),) = TextEncoder(None).tokenized(examples)
    start = counts.index(True)
    assert (bytes(tokens[1:start]).decode(), bytes(tokens[start:-1]).decode()) == expected


@pytest.mark.parametrize(
    ("reading", "prompt", "added", "expected"),
    [
        (3, "Q: ", " a", ("Q:", "a")),
        (3, "def f():", "    pass", ("def f():", "    pass")),
        (3, "  if x:\n", " pass", ("  if x:\n", " pass")),
        (2, "  if x:\n", " pass", ("if x:", "pass")),
    ],
)
def test_generate_parts_prompt_and_text_as_training_did(
    monkeypatch, reading, prompt, added, expected
):
    asked = []

    def continued(self, options, model, state, tokens, count):
        asked.append(self.text_of(tokens))
        return added

    monkeypatch.setattr(TextEncoder, "_continued", continued)
    served = types.SimpleNamespace(options=None, model=None, state=None, reading=reading)
    text = TextEncoder(None, 16, has_prompts=True).generate(served, prompt, 8)
    assert (*asked, text) == expected


def test_a_folders_test_file_is_read_as_written_too(tmp_path):
    write_lines(pd.DataFrame({"who": ["Ann"], "text": [" a"]}), tmp_path / "train.jsonl")
    pd.DataFrame({"text": ["  b"]}).to_parquet(tmp_path / "test.parquet")
    dataset = read(tmp_path)
    assert [one.inputs["text"].tolist() for one in (dataset.train, dataset.test)] == [
        [" a"],
        ["  b"],
    ]


def test_a_stored_run_keeps_its_rows_and_their_hashes(lines):
    path = lines({"text": "  a\n"}, {"text": MESSAGES})
    cells = ["a", json.dumps(MESSAGES, ensure_ascii=False)]
    dataset = read(path, reading=2)
    assert dataset.train.inputs["text"].tolist() == cells
    assert dataset.row_hashes.tolist() == [hashing.hash_of("", cell) for cell in cells]
    assert TextEncoder(None).fitted(dataset.train).template is None


def test_a_chat_is_recognised_by_this_spelling():
    assert str(Chat((Turn("assistant", "Yes.", True),))) == '[["assistant", "Yes.", true, ""]]'
