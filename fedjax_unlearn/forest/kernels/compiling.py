"""How kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

try:
    import numba
except ImportError as error:
    raise ImportError('Forests need Numba: pip install "fedjax-unlearn[forest]".') from error

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime nothing counts references, which costs more than a small node's work.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:12]


def inner(function: Function) -> Function:
    """Compiles a function that only kernels call."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def inlined(function: Function) -> Function:
    """Compiles a short function into each kernel that calls it."""
    options = {"no_cpython_wrapper": True, "forceinline": True, **_OPTIONS}
    return cast(Function, numba.njit(function, **options))


def reduction(function: Function) -> Function:
    """Like `inlined`, and promises no NaN or minus zero, so that a minimum can be vectorised."""
    options = {"no_cpython_wrapper": True, "forceinline": True, **_OPTIONS}
    return cast(Function, numba.njit(function, fastmath={"nnan", "nsz"}, **options))


def entry(function: Function) -> Function:
    """Compiles a function that Python calls. It releases the GIL, and is cached on disk."""
    # Numba sees a change only in the function's own file, but names its cache by this.
    function.__qualname__ += f"_{_VERSION}"
    try:
        return cast(Function, numba.njit(function, nogil=True, cache=True, **_OPTIONS))
    except RuntimeError:  # No folder for the cache is writable.
        return cast(Function, numba.njit(function, nogil=True, **_OPTIONS))
