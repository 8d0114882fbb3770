"""Lays out a chat by a model's Jinja template, and finds the assistant's turns in the result.

Few templates say where a turn starts and ends, and many change a turn's text. So each message gets
a mark, which the template passes on, and which is then taken out again.
"""

import datetime
import functools
import itertools
import json
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2.sandbox

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.hub import Pretrained
from fedjax_unlearn.data.chats import Turn

# A retraining must see the same tokens on any day. Llama 3's template falls back on this date.
_TODAY = datetime.datetime(2024, 7, 26)
_PRIVATE_USE = range(0xF0000, 0x110000)


class Layout(NamedTuple):
    """A chat as the text that a model reads.

    Attributes:
        text: What the template gives.
        answers: The start and the stop in `text` of each turn that is learnt.
        quoted: The positions in `text` at which a message spells a special token.
    """

    text: str
    answers: list[tuple[int, int]]
    quoted: list[int]


class Template(NamedTuple):
    """A chat template. A run stores it, so that its tokens never change.

    Attributes:
        source: The Jinja, which runs in a sandbox.
        tokens: The name and the spelling of each token that it may use, such as `bos_token`.

    Examples:
        >>> turns = [Turn("user", "Tea?"), Turn("assistant", "Yes.", is_learnt=True)]
        >>> PLAIN.layout(turns)
        Layout(text='user: Tea?\\nassistant: Yes.\\n', answers=[(22, 26)], quoted=[])
    """

    source: str
    tokens: tuple[tuple[str, str], ...] = ()

    def layout(
        self, turns: Sequence[Turn], specials: re.Pattern[str] | None = None, asks: bool = False
    ) -> Layout:
        """Lays out a chat as `apply_chat_template` of `transformers` does.

        Args:
            turns: The messages.
            specials: Matches before the spelling of any special token.
            asks: Whether to end with the start of a new turn of the assistant.
        """
        used = set(self.source).union(*(turn.content + turn.reasoning for turn in turns))
        mark = next(one for one in map(chr, _PRIVATE_USE) if one not in used)
        marked = [_marked(turn, at, mark, specials) for at, turn in enumerate(turns)]
        # Between each pair of marks stands the number of a turn that ends there, or nothing.
        pieces = self._render(marked, asks).split(mark)
        text = "".join(pieces[::2])
        places = list(zip(pieces[1::2], itertools.accumulate(map(len, pieces[::2])), strict=False))
        ends = dict(places)
        for at, turn in enumerate(turns):
            if str(at) not in ends:
                _refuse(f"it leaves out message {at + 1}, of the {turn.role}")
        if text != self._render(turns, asks):
            _refuse("its layout depends on how a message ends")

        answers = []
        for at in (at for at, turn in enumerate(turns) if turn.is_learnt):
            stop = ends[str(at)]
            if at:
                # The answer starts where the text departs from a request for that answer.
                request = self._render(marked[:at], True).rpartition(mark)[2]
                before = ends[str(at - 1)]
                same = map(operator.eq, request, text[before:stop])
                start = before + len(list(itertools.takewhile(bool, same)))
            else:
                start = text.rfind(turns[0].content.strip(), 0, stop)
            if not 0 <= start < stop:
                _refuse(f"the start of message {at + 1} cannot be found")
            spaces = turns[at].content[len(turns[at].content.rstrip()) :]
            answers.append((start, stop + len(spaces) * text.startswith(spaces, stop)))
        return Layout(text, answers, [place for label, place in places if not label])

    def _render(self, turns: Sequence[Turn], asks: bool) -> str:
        messages = [
            {"role": turn.role, "content": turn.content}
            | ({"reasoning_content": turn.reasoning} if turn.reasoning else {})
            for turn in turns
        ]
        given = {"messages": messages, "add_generation_prompt": asks}
        try:
            return _compiled(self.source).render(given, tools=None, **dict(self.tokens))
        except Exception as error:  # A template is a program, and can raise anything.
            _refuse(str(error))


PLAIN = Template(
    "{% for one in messages %}{{ one.role }}: {{ one.content }}\n{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
"""The layout for a model that is trained from scratch."""


def of_model(source: Pretrained) -> Template:
    """Finds a pretrained model's template, where `transformers` looks for it.

    Args:
        source: The pretrained model.
    """
    settings = source.chat_settings()
    found = settings.get("chat_template")
    if isinstance(found, list):
        named = (one for one in found if isinstance(one, dict) and one.get("name") == "default")
        found = next(named, {}).get("template")
    if not found or not isinstance(found, str):
        raise InputError(
            f"The data holds chats, and {source.name} has no chat template. Use the model's "
            "instruction-tuned version, or a folder with the model and a chat_template.jinja."
        )
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in sorted(settings.items())
        if name.endswith("_token")
    }
    tokens = tuple((name, one) for name, one in spellings.items() if isinstance(one, str))
    return Template(found, tokens)


def _marked(turn: Turn, number: int, mark: str, specials: re.Pattern[str] | None) -> Turn:
    """Marks each special token's spelling, and the end before any spaces that may be trimmed."""
    content, reasoning = (
        specials.sub(2 * mark, text) if specials else text
        for text in (turn.content, turn.reasoning)
    )
    body = content.rstrip()
    content = f"{body}{mark}{number}{mark}{content[len(body) :]}"
    return turn._replace(content=content, reasoning=reasoning)


def _refuse(why: str) -> NoReturn:
    raise InputError(f"The model's chat template does not take this chat: {why.rstrip('.')}.")


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    """The template, with the settings and the helpers that `transformers` gives it."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment: Any = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": _TODAY.strftime}
    # `generation` is a tag of `transformers` that leaves its body as it is.
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    return environment.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source))
