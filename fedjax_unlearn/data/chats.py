"""Reads a cell as a conversation, in the layouts of OpenAI, Hugging Face, ShareGPT and Gemini."""

import ast
import dataclasses
import json
import re
import unicodedata
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from fedjax_unlearn._internal.errors import InputError, name_some

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human", "prompter"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "model", "bot", "ai"), ASSISTANT),
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_LIST_KEYS = ("messages", "conversations", "conversation", "contents")
_TOOL_KEYS = ("tool_calls", "function_call")
_TOOL_ROLES = ("tool", "function", "ipython", "observation", *_TOOL_KEYS)
# Text that opens a list of objects and names a speaker's role, even if the rest has been cut off.
_SPELLS_TURNS = re.compile(
    rf"""\s*(\{{\s*["']({"|".join(_LIST_KEYS)})["']\s*:\s*)?\[\s*\{{"""
    rf""".*?["']({"|".join(_ROLE_KEYS)})["']\s*:\s*["']({"|".join(_ROLES)})["']""",
    re.DOTALL | re.IGNORECASE,
)


class Turn(NamedTuple):
    """One message.

    Attributes:
        role: `system`, `user` or `assistant`.
        content: Its text.
        is_learnt: Whether it carries a loss.
        reasoning: What the assistant thought first. Some templates show that, and most do not.
    """

    role: str
    content: str
    is_learnt: bool = False
    reasoning: str = ""


@dataclasses.dataclass(frozen=True)
class Chat:
    """A conversation. Its `str` is hashed to recognise a row, and so is part of the run format.

    Attributes:
        turns: The messages.
        place: Its file and line, for errors.
    """

    turns: tuple[Turn, ...]
    place: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return json.dumps(self.turns)


def parse(cell: Any) -> str | Chat:
    """Gives a cell's conversation, or its text if it holds none.

    Args:
        cell: Text, or lists and dictionaries. A CSV file has those as JSON, or as Python's `repr`.

    Raises:
        InputError: With a sentence that goes on from the name of the cell's column.

    Examples:
        >>> parse('[{"from": "gpt", "value": "Yes."}]').turns
        (Turn(role='assistant', content='Yes.', is_learnt=True, reasoning=''),)
        >>> parse('[{"role": "admin"}]')
        '[{"role": "admin"}]'
    """
    if isinstance(cell, str):
        if not _SPELLS_TURNS.match(cell):
            return unicodedata.normalize("NFC", cell)
        spelt = _literal(cell)
        # A list of people and their roles is text to learn, if nobody in it says anything.
        if isinstance(spelt, list) and all(_first(one, _CONTENT_KEYS) is None for one in spelt):
            return unicodedata.normalize("NFC", cell)
        cell = spelt
    inner = _first(cell, _LIST_KEYS)
    listed = cell if inner is None else inner
    if isinstance(listed, Mapping):
        listed = _rows(listed)
    if not isinstance(listed, list) or any(_first(one, _ROLE_KEYS) is None for one in listed):
        raise InputError(
            "holds a list or an object that is no chat. Save it as text, or as a list of "
            'messages that each have a "role" and a "content".'
        )
    turns = tuple(turn for turn in map(_turn, listed) if turn.content or turn.role != SYSTEM)
    return Chat(turns) if turns else ""


def joined(prompt: str | Chat, text: str | Chat, place: str) -> Chat:
    """Makes one conversation of a row's prompt and text, of which at least one is a chat.

    Args:
        prompt: Carries no loss. As text, it is the user's turn before an answer, and otherwise the
            system's turn, unless the chat repeats it.
        text: As text, it is the assistant's turn.
        place: The row's file and line.
    """
    last = text.turns if isinstance(text, Chat) else (Turn(ASSISTANT, text, True),)
    if isinstance(prompt, Chat):
        first = tuple(turn._replace(is_learnt=False) for turn in prompt.turns)
        # Some data sets repeat the prompt's turns before the answer.
        if [turn[:2] for turn in last[: len(first)]] == [turn[:2] for turn in first]:
            last = last[len(first) :]
    elif not prompt.strip() or prompt.strip() in (turn.content.strip() for turn in last):
        first = ()
    else:
        first = (Turn(USER if last[0].role == ASSISTANT else SYSTEM, prompt),)
    turns = first + last
    learnt = [at for at, turn in enumerate(turns) if turn.is_learnt]
    if not learnt:
        raise InputError("has no turn of the assistant to learn. Delete that row.")
    return Chat(turns[: learnt[-1] + 1], place)


def _literal(text: str) -> Any:
    """The value that a text spells, as JSON or as pandas writes lists and arrays to CSV."""
    try:
        try:
            found = json.loads(text, strict=False)
        except ValueError:
            # NumPy puts a line break and no comma between objects. Their texts hold no line break.
            with warnings.catch_warnings(action="ignore"):
                found = ast.literal_eval(re.sub(r"\}\r?\n +\{", "}, {", text.strip()))
        json.dumps(found, ensure_ascii=False).encode()  # An escape may spell half of a character.
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(
            "starts as a chat, and is cut off or damaged. Save the chats as JSON Lines."
        ) from error
    return found


def _first(value: Any, keys: tuple[str, ...]) -> Any:
    """What an object has under the first of these keys, in any letter case, or `None`."""
    found = {str(key).lower(): value[key] for key in value} if isinstance(value, Mapping) else {}
    return next((found[key] for key in keys if found.get(key) is not None), None)


def _rows(columns: Mapping[str, Any]) -> list[Any]:
    """The messages in an object: it is one message, or has a list of roles and one of contents."""
    sizes = {len(one) if isinstance(one, list) else None for one in columns.values()}
    if len(sizes) != 1 or None in sizes:
        return [columns]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _turn(message: Mapping[str, Any]) -> Turn:
    name = str(_first(message, _ROLE_KEYS)).strip().lower()
    if name in _TOOL_ROLES or _first(message, _TOOL_KEYS):
        raise InputError("has a call to a tool. Only text is learnt, so write the call as text.")
    if name not in _ROLES:
        raise InputError(f"has a turn of {name[:40]!r}. Use one of {name_some(_ROLES, 12)}.")
    role = _ROLES[name]
    content = _text(_first(message, _CONTENT_KEYS))
    # OpenAI's `weight` and Axolotl's `train` take a turn out of the loss.
    is_learnt = role == ASSISTANT and _first(message, ("weight", "train")) not in (0, "0", "0.0")
    if is_learnt and not content.strip():
        raise InputError("has an empty turn of the assistant. Delete that turn or that row.")
    reasoning = _first(message, ("reasoning_content", "reasoning", "thinking"))
    return Turn(role, content, is_learnt, _text(reasoning) if reasoning else "")


def _text(content: Any) -> str:
    """A message's content, which may be a list of parts."""
    if isinstance(content, list):
        return "".join(map(_text, content))
    if content is None:
        raise InputError('has a message with no "content". Give each message its text.')
    if not isinstance(content, Mapping):
        return unicodedata.normalize("NFC", str(content))
    kind = str(content.get("type") or "text")
    text = _first(content, _CONTENT_KEYS)
    if text is None or kind not in ("text", "input_text", "output_text"):
        shown = name_some(content) if kind == "text" else repr(kind[:40])
        raise InputError(f"has a message with a part that is no text ({shown}). Take it out.")
    return _text(text)
