"""`InputError`, the checks on ids that raise it, and helpers that word its messages."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# Control characters, and those that reverse the direction of the text after them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(ValueError):
    """Bad flags, data or stored files. The call that raises this error has changed nothing.

    Args:
        message: The cause and the way out. Keywords stand in backticks, as in `history=full`.
        about: The keywords that the error is about, which a command shows as its flags.

    Examples:
        >>> error = InputError("It needs `history=full`.", about=["history"])
        >>> error.in_flags()
        'It needs --history=full.'
    """

    def __init__(self, message: str = "", about: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.about = tuple(about)

    def in_flags(self, **values: object) -> str:
        """The message, with each keyword of `about` written as a flag.

        Args:
            **values: The present values of some keywords. A bare `name` becomes `--name=value`.
        """
        parts = str(self).split("`")  # The parts at odd indices stood in backticks.
        for at in range(1, len(parts) - 1, 2):
            key = parts[at].partition("=")[0]
            if key in self.about:
                parts[at] = f"--{key}={values[key]}" if parts[at] in values else f"--{parts[at]}"
            else:
                parts[at] = f"`{parts[at]}`"
        message = "".join(parts) if len(parts) % 2 else str(self)
        if self.about and len(parts) == 1:
            message += f" See {' and '.join(f'--{key}' for key in self.about)}."
        return message


def name_some(names: Iterable[object], limit: int = 8) -> str:
    """Lists names in quotes for a message, and cuts a long list short.

    Args:
        names: Anything that can be shown as text.
        limit: The most names to show.

    Examples:
        >>> name_some("abc", limit=2)
        "'a', 'b' and 1 more"
    """
    quoted = [repr(str(name)) for name in names]
    rest = len(quoted) - limit
    return ", ".join(quoted[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def printable(text: str, but: str = "") -> str:
    r"""Escapes the characters that could command a terminal or reverse the direction of text.

    Args:
        text: Text that may come from a user's data.
        but: Characters to keep as they are, such as a newline.

    Examples:
        >>> print(printable("shop\x1b[2J"))
        shop\x1b[2J
    """
    return _UNPRINTABLE.sub(lambda hit: hit[0] if hit[0] in but else ascii(hit[0])[1:-1], text)


def in_order(ids: Iterable[str]) -> list[str]:
    """Sorts ids as people do: numbers by their value, and then the other ids as text.

    Args:
        ids: The ids, as text.

    Examples:
        >>> in_order({"10", "b", "9"})
        ['9', '10', 'b']
    """
    return sorted(ids, key=lambda name: (0, len(name), name) if name.isdigit() else (1, 0, name))


def require_among(clients: Iterable[str], known: Iterable[str], where: str, hint: str = "") -> None:
    """Raises `InputError` for unknown client ids, and shows what the known ids look like.

    Args:
        clients: The ids that the user gave.
        known: The ids that exist.
        where: What holds the known ids, such as "this run".
        hint: Text for the end of the message, with a leading space.
    """
    known = set(known)
    strangers = [name for name in clients if name not in known]
    if strangers:
        ids = in_order(known)
        span = name_some(ids) if len(ids) <= 8 else f"'{ids[0]}' to '{ids[-1]}'"
        raise InputError(f"Client {name_some(strangers)} is not in {where} (ids: {span}).{hint}")


def as_list(given: Any, what: str) -> list[Any]:
    """The ids, rows or classes of a request, as a list.

    A single name is a list of one, so `"17"` does not mean 1 and 7. Anything that could be read in
    two ways, such as a mapping or a boolean mask, is refused, so that a request is never widened.

    Args:
        given: One name, or an iterable of names.
        what: What the names are, in the plural. Only "classes" may be truth values.

    Examples:
        >>> as_list("17", "clients"), as_list(range(2), "rows")
        (['17'], [0, 1])
    """
    if isinstance(given, Mapping | bytes) or getattr(given, "ndim", 1) > 1:
        raise InputError(
            f"The {what} are a {type(given).__name__}, which could be read in several ways. Give a "
            "list: of ids for whole clients, or of `rows` for a part of their data."
        )
    if isinstance(given, str | numbers.Number):
        given = [given]
    names = given if isinstance(given, list) else list(given)
    if any(type(name).__name__ in ("bool", "bool_") for name in names) and what != "classes":
        raise InputError(f"The {what} are truth values. List the {what} that go, not a mask.")
    return names


def require_positions(positions: Sequence[Any], size: int, what: str) -> None:
    """Refuses a list with a 0 or a 1 for every row, which is likelier a mask than positions.

    Args:
        positions: What the user gave as the positions of rows.
        size: The number of rows.
        what: The subject of the error's sentence.
    """
    names = set(map(str, positions))
    if len(positions) == size > len(names) and names <= {"0", "1"}:
        raise InputError(
            f"{what} are {size} zeros and ones, which could be positions or a mask. List each "
            "position once."
        )
