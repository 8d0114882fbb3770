"""The one exception that means "this is the input's fault, and nothing was changed"."""

from collections.abc import Iterable


class InputError(ValueError):
    """Bad flags, data or run. The message names the cause and the way out."""


def name_some(names: Iterable[object], limit: int = 8) -> str:
    """Lists names for a message, cutting a long list short.

    Examples:
        >>> name_some("abc", limit=2)
        "'a', 'b' and 1 more"
    """
    quoted = [repr(str(name)) for name in names]
    rest = len(quoted) - limit
    return ", ".join(quoted[:limit]) + (f" and {rest:,} more" if rest > 0 else "")
