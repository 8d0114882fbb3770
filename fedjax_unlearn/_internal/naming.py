"""What a request names. One that can be read in two ways is refused, and never widened."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from fedjax_unlearn._internal.errors import InputError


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
