"""Converts texts and chats to tokens, and says which of the tokens carry a loss."""

import bisect
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedjax_unlearn._internal import hub, imports
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.hub import Pretrained
from fedjax_unlearn.data.chats import ASSISTANT, USER, Turn
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.data.templates import Layout, Template

# With no pretrained tokenizer, tokens are UTF-8's bytes, and this one around each text.
_BOUNDARY = 256


class Tokenized(NamedTuple):
    """One example: its tokens, and whether each of them carries a loss."""

    tokens: list[int]
    counts: list[bool]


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
        # No text gives a special token. Gemma 3's text models lack their tokenizer's image token.
        plain = set(_tokenizer(self.source).get_vocab().values()) - _specials(self.source).keys()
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

    def tokenized(self, examples: Examples) -> list[Tokenized]:
        """Gives each example's tokens. Those of its prompt carry no loss.

        Args:
            examples: Some of the data's examples of plain text, as they were read.
        """
        parts = list(map(_separated, examples.inputs["prompt"], examples.inputs["text"]))
        prompts = [prompt for prompt, _ in parts]
        texts = [text for _, text in parts]
        if self.source is None:
            answers = [list(text.encode(errors="replace")) for text in texts]
            pairs = list(zip(self.tokens_of(prompts), answers, strict=True))
        elif self._is_first_reading:
            answers = [one.ids for one in self._bare(texts)]
            pairs = list(zip(self.tokens_of(prompts), answers, strict=True))
        else:
            # A tokenizer may mark the start of its input, or merge across the space.
            joined = self._bare([prompt + text for prompt, text in parts])
            pairs = []
            for prompt, encoding in zip(prompts, joined, strict=True):
                count = _tokens_within(len(prompt), encoding.offsets)
                pairs.append(([*_starts(self.source), *encoding.ids[:count]], encoding.ids[count:]))
        end = self.stops[:1]
        return [
            Tokenized([*prompt, *text, *end], [False] * len(prompt) + [True] * len(text + end))
            for prompt, text in pairs
        ]

    def chat_tokens(self, template: Template, turns: Sequence[Turn]) -> Tokenized:
        """Gives a chat's tokens, up to the one that ends its last answer.

        An answer carries a loss, and so does the token that closes it. If the template has no such
        token, the model's end token is added.

        Args:
            template: The model's chat template.
            turns: The messages, of which at least one is learnt.
        """
        layout = template.layout(turns, _spellings(self.source))
        tokens, stops = self._laid_out(layout)
        found = Tokenized([], [])
        for start, stop in layout.answers:
            first = bisect.bisect_right(stops, start)
            last = bisect.bisect_left(stops, stop)
            # A character of several bytes may be several tokens.
            last = bisect.bisect_right(stops, stops[min(last, len(stops) - 1)])
            closer = self._closer(tokens, last)
            answer = tokens[first:last] + self.stops[:1] if closer is None else tokens[first:closer]
            found.tokens.extend(tokens[:first] + answer)
            found.counts.extend([False] * first + [True] * len(answer))
            tokens, stops = tokens[closer or last :], stops[closer or last :]
        if self.source and max(found.tokens) >= _model_size(self.source):
            raise InputError(f"The chat template of {self.source.name} has tokens that it lacks.")
        return found

    def request_tokens(self, template: Template, turns: Sequence[Turn]) -> list[int]:
        """Gives the tokens that ask for the assistant's next turn.

        Args:
            template: The model's chat template.
            turns: The messages so far.
        """
        if not any(turn.is_learnt for turn in turns):
            return self._laid_out(template.layout(turns, _spellings(self.source), asks=True))[0]
        # Earlier answers are closed as they were in training.
        tokens, counts = self.chat_tokens(template, [*turns, Turn(ASSISTANT, "?", True)])
        return tokens[: len(counts) - counts[::-1].index(False)]

    def chat_stops(self, template: Template) -> list[int]:
        """Lists the tokens that end an answer. A base model's `stops` may lack the template's.

        Args:
            template: The model's chat template.
        """
        probe = self.chat_tokens(template, [Turn(USER, "?"), Turn(ASSISTANT, "?", True)])
        return [*self.stops, *(x for x in probe.tokens[-1:] if self._closer([x], 0))]

    def _laid_out(self, layout: Layout) -> tuple[list[int], list[int]]:
        """The tokens of a chat, and the position in its text at which each of them stops."""
        if self.source is None:
            encoded = [letter.encode(errors="replace") for letter in layout.text]
            stops = [at for at, some in enumerate(encoded, 1) for _ in some]
            return [_BOUNDARY, *b"".join(encoded)], [0, *stops]
        encoding = _tokenizer(self.source, True).encode(layout.text, add_special_tokens=False)
        specials = _specials(self.source)
        tokens: list[int] = []
        stops = []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            # Only the template may open or close a turn. What a message spells stays text.
            is_quoted = token in specials and any(start <= at < stop for at in layout.quoted)
            some = self._bare([layout.text[start:stop]])[0].ids if is_quoted else [token]
            tokens += some
            stops += [stop] * len(some)
        return tokens, stops

    def _closer(self, tokens: Sequence[int], start: int) -> int | None:
        """The position after the added token that comes next, apart from spaces, if one does."""
        if self.source is None:
            return None
        for at in range(start, len(tokens)):
            if _tokenizer(self.source).decode([tokens[at]], skip_special_tokens=False).strip():
                return at + 1 if tokens[at] in _added(self.source) else None
        return None


def _separated(prompt: str, text: str) -> tuple[str, str]:
    """Puts a space between a prompt and its text, unless there is white space already.

    Spaces that end the prompt pass to the text, since tokenizers join a space to the next word.
    """
    is_spaced = not prompt or prompt[-1].isspace() or text[:1].isspace()
    kept = prompt.rstrip(" ")
    return kept, (prompt[len(kept) :] if is_spaced else " ") + text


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
def _model_size(source: Pretrained) -> int:
    return source.config()["vocab_size"]


@functools.lru_cache(maxsize=4)
def _added(source: Pretrained) -> dict[int, Any]:
    """The tokens that are matched whole before a text is split, special or not."""
    return _tokenizer(source).get_added_tokens_decoder()


@functools.lru_cache(maxsize=4)
def _specials(source: Pretrained) -> dict[int, str]:
    """The spelling of each special token."""
    return {token: one.content for token, one in _added(source).items() if one.special}


@functools.lru_cache(maxsize=4)
def _spellings(source: Pretrained | None) -> re.Pattern[str] | None:
    """Matches before each spelling of a special token."""
    spellings = "|".join(map(re.escape, _specials(source).values())) if source else ""
    return re.compile(f"(?={spellings})") if spellings else None


@functools.lru_cache(maxsize=4)
def _tokenizer(source: Pretrained, finds_specials: bool = False) -> Any:
    path = source.tokenizer_file()
    library = imports.optional("tokenizers", "text", "A pretrained model")
    try:
        tokenizer = library.Tokenizer.from_file(str(path))
    except Exception as error:  # It has no class of its own.
        raise InputError(f"{path} is damaged ({error}). Get a sound copy.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = not finds_specials
    return tokenizer
