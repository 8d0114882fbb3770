"""Reads text as a data set, and tokenizes it. A row has a `text`, and may have a `prompt`."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn._internal import hashing, hub, imports
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.hub import Pretrained
from fedjax_unlearn.data.dataset import Columns, Dataset, Examples, group_rows
from fedjax_unlearn.data.tabular import owners_of
from fedjax_unlearn.tables import TextTable, files

# With no pretrained tokenizer, tokens are UTF-8's bytes, and this one around each text.
_BOUNDARY = 256
_SPEECH_CHUNK = 80


class Texts(Dataset):
    """A data set whose inputs are a `prompt` and a `text` for each row."""

    kind = "text"

    @functools.cached_property
    def row_hashes(self) -> np.ndarray:
        pairs = zip(self.train.inputs["prompt"], self.train.inputs["text"], strict=True)
        return np.array([hashing.hash_of(*pair) for pair in pairs], np.uint64)


def from_table(table: TextTable, columns: Columns) -> Dataset:
    """Makes one example of each row's text and prompt. Other columns are not read.

    Args:
        table: The table as it was read.
        columns: What the table's columns mean.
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
    return _dataset(prompts, texts, owners_of(table, names[2]))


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


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Converts between text and tokens.

    Attributes:
        source: The pretrained model whose tokenizer is used, or `None` for UTF-8's bytes.
    """

    source: Pretrained | None

    @property
    def context(self) -> int:
        """The most positions that the model takes."""
        config = self.source.config() if self.source else {}
        return config.get("n_positions") or config.get("max_position_embeddings") or 2**14

    @property
    def vocabulary(self) -> int:
        """The number of tokens."""
        return _tokenizer(self.source).get_vocab_size() if self.source else _BOUNDARY + 1

    @functools.cached_property
    def stops(self) -> list[int]:
        """The model's tokens that end a text. Training appends the first of them."""
        if self.source is None:
            return [_BOUNDARY]
        config = self.source.config()
        named = config.get("eos_token_id")
        size = config["vocab_size"]
        if named is None or named == []:
            return []
        listed = named if isinstance(named, list) else [named]
        if self._is_first_reading:  # Such a run has trained on the last token for any beyond it.
            return [min(token, size - 1) for token in listed]
        found = [token for token in listed if type(token) is int and 0 <= token < size]
        if not found:
            raise InputError(
                f"The config.json of {self.source.name} has eos_token_id={named!r}, and the "
                f"model's tokens are 0 to {size - 1}. Set it to the token that ends a text, or to "
                "null."
            )
        return found

    def require_tokens_under(self, size: int) -> None:
        """Refuses a pretrained tokenizer that can give a token which its model lacks.

        Args:
            size: The model's number of tokens.
        """
        assert self.source is not None
        tokenizer = _tokenizer(self.source)
        # No text gives a special token. Gemma 3's text models lack their tokenizer's image token.
        added = tokenizer.get_added_tokens_decoder()
        plain = set(tokenizer.get_vocab().values()) - {x for x in added if added[x].special}
        tokens = [*plain, *self.tokens_of([""])[0], *self.stops]
        if max(tokens) >= size:
            raise InputError(
                f"The tokenizer of {self.source.name} has tokens that its model lacks: up to "
                f"{max(tokens)}, where vocab_size is {size}."
            )

    def tokens_of(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenizes texts, each with any token that starts a text.

        Args:
            texts: The spelling of a special token in these is taken as plain text.
        """
        if self.source is None:
            return [[_BOUNDARY, *text.encode(errors="replace")] for text in texts]
        if self._is_first_reading:
            return [one.ids for one in _tokenizer(self.source).encode_batch(list(texts))]
        return [[*_starts(self.source), *one.ids] for one in self._bare(texts)]

    def text_of(self, tokens: Sequence[int]) -> str:
        """Undoes `tokens_of`.

        Args:
            tokens: The tokens of one text.
        """
        if self.source is None:
            return bytes(x for x in tokens if x != _BOUNDARY).decode(errors="replace")
        return _tokenizer(self.source).decode(list(tokens))

    @property
    def _is_first_reading(self) -> bool:
        return self.source is not None and self.source.reading == hub.FIRST_READING

    def _bare(self, texts: Sequence[str]) -> list[Any]:
        """The pretrained tokenizer's encodings, with no special token around them."""
        return _tokenizer(self.source).encode_batch(list(texts), add_special_tokens=False)

    def pairs(self, examples: Examples) -> list[tuple[list[int], list[int]]]:
        """Gives each example's prompt tokens, which carry no loss, and the text's tokens, which do.

        Args:
            examples: Some of the data's examples, as they were read.
        """
        prompts = examples.inputs["prompt"]
        texts = examples.inputs["text"]
        spaced = [" " * bool(prompt) + text for prompt, text in zip(prompts, texts, strict=True)]
        if self.source is None:
            answers = [list(text.encode(errors="replace")) for text in spaced]
            pairs = list(zip(self.tokens_of(prompts), answers, strict=True))
        elif self._is_first_reading:
            answers = [one.ids for one in self._bare(spaced)]
            pairs = list(zip(self.tokens_of(prompts), answers, strict=True))
        else:
            # A tokenizer may mark the start of its input, or merge across the space.
            joined = self._bare([one + text for one, text in zip(prompts, spaced, strict=True)])
            pairs = []
            for prompt, encoding in zip(prompts, joined, strict=True):
                count = _tokens_within(len(prompt), encoding.offsets)
                pairs.append(([*_starts(self.source), *encoding.ids[:count]], encoding.ids[count:]))
        return [(prompt, [*text, *self.stops[:1]]) for prompt, text in pairs]


def _tokens_within(num_characters: int, offsets: Sequence[tuple[int, int]]) -> int:
    """How many tokens lie wholly within a text's first characters, given the span of each."""
    for count, (_, stop) in enumerate(offsets):
        if stop > num_characters or not num_characters:
            return count
    return len(offsets)


@functools.lru_cache(maxsize=4)
def _starts(source: Pretrained) -> list[int]:
    """The special tokens that the tokenizer puts before a text, and not those that it appends."""
    probe = _tokenizer(source).encode("a")
    leading = itertools.takewhile(lambda sequence: sequence is None, probe.sequence_ids)
    return probe.ids[: len(list(leading))]


@functools.lru_cache(maxsize=4)
def _tokenizer(source: Pretrained) -> Any:
    path = source.tokenizer_file()
    library = imports.optional("tokenizers", "text", "A pretrained model")
    try:
        tokenizer = library.Tokenizer.from_file(str(path))
    except Exception as error:  # It has no class of its own.
        raise InputError(f"{path} is damaged ({error}). Get a sound copy.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer
