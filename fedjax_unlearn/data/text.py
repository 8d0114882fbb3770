"""Text as a data set, and as tokens. A row has a `text`, and a `prompt` that may be empty."""

import collections
import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedjax_unlearn import hub
from fedjax_unlearn.data.dataset import Dataset, Examples, group_rows
from fedjax_unlearn.data.tabular import Columns, owners_of
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.hub import Pretrained
from fedjax_unlearn.tables import TextTable, files

# With no pretrained tokenizer, tokens are UTF-8's bytes, and this one around each text.
_BOUNDARY = 256
_LONGEST_BY_DEFAULT = 256
SPEECH_PIECE = 80


def from_table(table: TextTable, columns: Columns) -> Dataset:
    """One example for each row that has a text. Other columns are not read."""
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
    if len(set(named := list(filter(None, names)))) < len(named):
        raise InputError("--text_column, --prompt_column and --client_column must all differ.")
    texts = table.text(names[0])
    if len(empty := np.flatnonzero(texts == "")):
        raise InputError(f"{table.place(empty[0])}: '{names[0]}' is empty. Delete that row.")
    prompts = table.text(names[1]) if names[1] else np.full(len(table), "", object)
    return _dataset(prompts, texts, owners_of(table, names[2]))


def read_shakespeare(folder: Path) -> Dataset:
    """Each speaker's speeches, joined and cut into pieces of 80 characters."""
    source, content = files.read_bytes(folder / "input.txt" if folder.is_dir() else folder)
    speeches = collections.defaultdict(list)
    play = files.to_utf8(source, content)[1].decode().replace("\r\n", "\n")
    for name, speech in re.findall(r"(?:\A|\n\n)(.+):((?:\n.+)+)", play):
        speeches[name].append(speech.strip())
    if not speeches:
        raise InputError(f"{source} has no speech. Each starts with NAME: on a line of its own.")
    ids, pieces = sorted(speeches), []
    for at, name in enumerate(ids):
        whole = "\n".join(speeches[name])
        pieces += [(at, whole[x : x + SPEECH_PIECE]) for x in range(0, len(whole), SPEECH_PIECE)]
    owners, texts = zip(*pieces, strict=True)
    prompts = np.full(len(texts), "", object)
    return _dataset(prompts, np.array(texts, object), group_rows(np.array(owners), ids))


def _dataset(prompts: np.ndarray, texts: np.ndarray, owners: Any) -> Dataset:
    # The labels come with the tokens.
    return Dataset(Examples({"prompt": prompts, "text": texts}, np.zeros(len(texts))), owners)


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    """Turns text into the inputs and labels of `tasks.NEXT_TOKEN`.

    Attributes:
        source: The pretrained model whose tokenizer it uses, or `None` for bytes.
        length: The positions of an example. A longer one is cut, and a shorter one padded.
        has_prompts: Whether a text follows a prompt, after a space.
    """

    source: Pretrained | None
    length: int = 0
    has_prompts: bool = False
    task: ClassVar[str] = "next_token"

    def fitted(self, examples: Examples) -> "TextEncoder":
        """Unless it has a length, it gets that of the longest of these examples, up to 256."""
        encoder = dataclasses.replace(self, has_prompts=any(examples.inputs["prompt"]))
        if self.length:
            return encoder
        longest = max(len(prompt) + len(text) - 1 for prompt, text in encoder._pairs(examples))
        length = min(-(-longest // 8) * 8, _LONGEST_BY_DEFAULT, self.context)
        return dataclasses.replace(encoder, length=length)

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
        """The tokens that end a text. Training appends the first."""
        found = self.source.config().get("eos_token_id") if self.source else _BOUNDARY
        return [] if found is None else np.ravel(found).tolist()

    def extended(self, dataset: Dataset, rows: np.ndarray, is_strict: bool = True) -> "TextEncoder":
        """The encoder for more rows, which is this one."""
        return self

    def encode(self, examples: Examples, catalogue: Any = None) -> Examples:
        """Neither a prompt nor padding carries a loss."""
        tokens = np.zeros((len(examples.labels), self.length + 1), np.int32)
        counts = np.zeros(tokens.shape, bool)
        for row, (prompt, text) in enumerate(self._pairs(examples)):
            whole = [*prompt, *text][: self.length + 1]
            tokens[row, : len(whole)], counts[row, len(prompt) : len(whole)] = whole, True
        mask = counts[:, 1:]
        inputs = {"tokens": tokens, "mask": mask}
        return Examples(inputs, np.where(mask, tokens[:, 1:], -1).astype(np.int32))

    def warnings(self, examples: Examples) -> list[str]:
        """What a user should hear about these training rows, unless they teach nothing at all."""
        sizes = np.array([list(map(len, pair)) for pair in self._pairs(examples)])
        # An example that loses only the token that ends it has lost nothing of its text.
        cut = np.sum(sizes.sum(1) - bool(self.stops) > self.length + 1)
        idle = np.sum(sizes[:, 0] > self.length)
        if idle == len(sizes):
            raise InputError(f"Every prompt fills --max_tokens={self.length}. Raise it.")
        text = f"{cut:,} of {len(sizes):,} examples are cut at --max_tokens={self.length}"
        return [f"{text}{f', {idle:,} of them within the prompt' * bool(idle)}."] * bool(cut)

    def tokens_of(self, texts: Sequence[str], starts: bool = True) -> list[list[int]]:
        """With any token that `starts` a text. What spells a special token stays plain text."""
        if self.source is None:
            return [[*[_BOUNDARY] * starts, *text.encode(errors="replace")] for text in texts]
        found = _tokenizer(self.source).encode_batch(list(texts), add_special_tokens=starts)
        return [one.ids for one in found]

    def text_of(self, tokens: Sequence[int]) -> str:
        """Undoes `tokens_of`."""
        if self.source is None:
            return bytes(x for x in tokens if x != _BOUNDARY).decode(errors="replace")
        return _tokenizer(self.source).decode(list(tokens))

    def _pairs(self, examples: Examples) -> list[tuple[list[int], list[int]]]:
        prompts, texts = examples.inputs["prompt"], examples.inputs["text"]
        spaced = [" " * bool(prompt) + text for prompt, text in zip(prompts, texts, strict=True)]
        answers = [[*one, *self.stops[:1]] for one in self.tokens_of(spaced, starts=False)]
        return list(zip(self.tokens_of(prompts), answers, strict=True))


@functools.lru_cache(maxsize=4)
def _tokenizer(source: Pretrained) -> Any:
    path, library = source.folder / "tokenizer.json", hub.library("tokenizers")
    try:
        tokenizer = library.Tokenizer.from_file(str(path))
    except Exception as error:  # It has no class of its own.
        raise InputError(f"{path} is damaged ({error}). Get a sound copy.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer
