"""Loads a user's own model or method from `package.module:factory`."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from fedjax_unlearn._internal.errors import InputError


def load_factory(name: str) -> Callable[..., Any]:
    """Imports the module and returns the callable that the name points to."""
    try:
        factory = pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(
            f"Cannot load {name}: {error!r}. Write it as package.module:factory, with the module "
            "installed, in the current folder or on PYTHONPATH."
        ) from error
    if not callable(factory):
        raise InputError(f"{name} is a {type(factory).__name__}, not a function.")
    return factory


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class that is slow to import. If that is not loaded, nothing is one."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
