"""The one exception that means "this is the input's fault, and nothing was changed"."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# Control characters, and those that reverse the direction of the text after them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(ValueError):
    """Bad flags, data or run. The message names the cause and the way out.

    Args:
        message: It writes a keyword in backticks, as in `history` or `history=full`.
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
        """The message for someone who uses flags. `values` has the present values of some."""
        parts, unnamed = str(self).split("`"), list(self.about)
        for at in range(1, len(parts) - 1, 2):
            key = parts[at].partition("=")[0]
            if key in self.about:
                parts[at] = f"--{key}={values[key]}" if parts[at] in values else f"--{parts[at]}"
            else:
                parts[at] = f"`{parts[at]}`"
        message = "".join(parts) if len(parts) % 2 else str(self)
        if unnamed and len(parts) == 1:
            message += f" See {' and '.join(f'--{key}' for key in unnamed)}."
        return message


def name_some(names: Iterable[object], limit: int = 8) -> str:
    """Lists names for a message, cutting a long list short.

    Examples:
        >>> name_some("abc", limit=2)
        "'a', 'b' and 1 more"
    """
    quoted = [repr(str(name)) for name in names]
    rest = len(quoted) - limit
    return ", ".join(quoted[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def printable(text: str, but: str = "") -> str:
    r"""Text for a terminal, with any character that would command it written as its escape.

    Examples:
        >>> print(printable("shop\x1b[2J"))
        shop\x1b[2J
    """
    return _UNPRINTABLE.sub(lambda x: x[0] if x[0] in but else ascii(x[0])[1:-1], text)


def in_order(ids: Iterable[str]) -> list[str]:
    """Ids as people sort them: numbers by value, then the rest as text.

    Examples:
        >>> in_order({"10", "b", "9"})
        ['9', '10', 'b']
    """
    return sorted(ids, key=lambda name: (0, len(name), name) if name.isdigit() else (1, 0, name))


def require_among(clients: Iterable[str], known: Iterable[str], where: str, hint: str = "") -> None:
    """Refuses ids that are not among the known ones, and shows what those look like."""
    known = set(known)
    if strangers := [name for name in clients if name not in known]:
        ids = in_order(known)
        span = name_some(ids) if len(ids) <= 8 else f"'{ids[0]}' to '{ids[-1]}'"
        raise InputError(f"Client {name_some(strangers)} is not in {where} (ids: {span}).{hint}")


def as_list(given: Any, what: str) -> list[Any]:
    """The ids, rows or classes of a request. One name is a list of one: `"17"` is not 1 and 7.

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
    """Refuses a list of 0 and 1, one for each of `size` rows, which is likelier to be a mask."""
    names = set(map(str, positions))
    if len(positions) == size > len(names) and names <= {"0", "1"}:
        raise InputError(
            f"{what} are {size} zeros and ones, which could be positions or a mask. List each "
            "position once."
        )
