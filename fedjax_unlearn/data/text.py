"""Reads text as a data set. A row has a `text`, which may follow a `prompt` or be a chat."""

import collections
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data import chats, verbatim
from fedjax_unlearn.data.chats import Chat
from fedjax_unlearn.data.dataset import Columns, Dataset, Examples, group_rows
from fedjax_unlearn.data.tabular import owners_of
from fedjax_unlearn.tables import TextTable, files

VERBATIM_READING = 3
"""The first reading that keeps the spaces around a text, and knows chats."""

_SPEECH_CHUNK = 80
# ShareGPT files keep a chat's system turn in a column of this name.
_SYSTEM_COLUMN = "system"


class Texts(Dataset):
    """A data set whose inputs are a `prompt` and a `text` for each row.

    Either every `text` is a `str`, or every one is a `Chat` and has an empty `prompt`.
    """

    kind = "text"

    @functools.cached_property
    def row_hashes(self) -> np.ndarray:
        pairs = zip(self.train.inputs["prompt"], self.train.inputs["text"], strict=True)
        return np.array([hashing.hash_of(*pair) for pair in pairs], np.uint64)


def holds_chats(examples: Examples) -> bool:
    """Whether examples are chats.

    Args:
        examples: Some of a `Texts`' examples, as they were read.
    """
    return any(isinstance(text, Chat) for text in examples.inputs["text"][:1])


def from_table(table: TextTable, columns: Columns, origin: Any, reading: int) -> Dataset:
    """Makes one example of each row's text and prompt.

    Args:
        table: The table as it was read.
        columns: What the table's columns mean.
        origin: The path or the DataFrame that the table was read from.
        reading: The number of the rules to read by.
    """
    for flag in ("label_column", "item_column", "task"):
        if getattr(columns, flag):
            raise InputError(
                f"--{flag} does not go with --text_column, which is what is predicted."
            )
    names = [
        name and table.find(name, flag)
        for flag in ("text_column", "prompt_column", "client_column")
        for name in [getattr(columns, flag)]
    ]
    named = list(filter(None, names))
    if len(set(named)) < len(named):
        raise InputError("--text_column, --prompt_column and --client_column must all differ.")
    texts = table.text(names[0])
    empty = np.flatnonzero(texts == "")
    if len(empty):
        raise InputError(f"{table.place(empty[0])}: '{names[0]}' is empty. Delete that row.")
    prompts = table.text(names[1]) if names[1] else np.full(len(table), "", object)
    if reading >= VERBATIM_READING:
        prompts, texts = _as_written(table, origin, *names)
    return _dataset(prompts, texts, owners_of(table, names[2]))


def _as_written(
    table: TextTable, origin: Any, text: str, prompt: str | None, client: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """The prompts and the texts with all their spaces, or as chats."""

    def for_each_row(name: str, row_fn: Callable[..., Any], *columns: Any) -> np.ndarray:
        found = np.empty(len(table), object)
        for row, cells in enumerate(zip(*columns, strict=True)):
            try:
                found[row] = row_fn(*cells)
            except InputError as error:
                raise InputError(f"{table.place(row)}: '{name}' {error}") from error
        return found

    def parsed(name: str) -> np.ndarray:
        return for_each_row(name, chats.parse, verbatim.column(table, origin, name))

    nothing = np.full(len(table), "", object)
    texts = for_each_row(text, _filled, parsed(text))
    prompts = parsed(prompt) if prompt else nothing
    is_chat = np.array([Chat in map(type, row) for row in zip(prompts, texts, strict=True)])
    if not is_chat.any():
        return prompts, texts
    if not is_chat.all():
        raise InputError(
            f"{table.place(int(is_chat.argmax()))} holds a chat, and "
            f"{table.place(int(is_chat.argmin()))} holds plain text. Write all rows in one way."
        )
    if not prompt and _SYSTEM_COLUMN in table and table.find(_SYSTEM_COLUMN) not in (text, client):
        prompts = parsed(table.find(_SYSTEM_COLUMN))
    places = map(table.place, range(len(table)))
    return nothing, for_each_row(text, chats.joined, prompts, texts, places)


def _filled(text: str | Chat) -> str | Chat:
    if isinstance(text, str) and not text.strip():
        raise InputError("is empty. Delete that row.")
    return text


def read_shakespeare(folder: Path) -> Dataset:
    """Joins each speaker's speeches, and cuts them into chunks of 80 characters.

    Args:
        folder: Holds `input.txt`, or is that file.
    """
    source, content = files.read_bytes(folder / "input.txt" if folder.is_dir() else folder)
    speeches = collections.defaultdict(list)
    play = files.to_utf8(source, content)[1].decode().replace("\r\n", "\n")
    for name, speech in re.findall(r"(?:\A|\n\n)(.+):((?:\n.+)+)", play):
        speeches[name].append(speech.strip())
    if not speeches:
        raise InputError(f"{source} has no speech. Each starts with NAME: on a line of its own.")
    ids = sorted(speeches)
    chunks = []
    for at, name in enumerate(ids):
        whole = "\n".join(speeches[name])
        chunks += [(at, whole[x : x + _SPEECH_CHUNK]) for x in range(0, len(whole), _SPEECH_CHUNK)]
    owners, texts = zip(*chunks, strict=True)
    prompts = np.full(len(texts), "", object)
    return _dataset(prompts, np.array(texts, object), group_rows(np.array(owners), ids))


def _dataset(prompts: np.ndarray, texts: np.ndarray, owners: Any) -> Dataset:
    # The labels come with the tokens.
    return Texts(Examples({"prompt": prompts, "text": texts}, np.zeros(len(texts))), owners)
