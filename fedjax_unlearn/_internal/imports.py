"""Imports that happen while a program runs: optional dependencies, and users' own factories."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from fedjax_unlearn._internal.errors import InputError


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed. A command reports this as it reports bad input."""


def optional(module: str, extra: str, purpose: str, alternative: str = "") -> Any:
    """Imports a module that is installed with one of this package's extras.

    Args:
        module: The module's full name.
        extra: The extra that installs the module.
        purpose: What needs the module, as the subject of the error's sentence.
        alternative: A sentence on how to do without the module.

    Raises:
        MissingExtraError: If the module cannot be imported.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f'{purpose} needs an extra: pip install "fedjax-unlearn[{extra}]". {alternative}'
        raise MissingExtraError(message.strip()) from error


def load_factory(name: str) -> Callable[..., Any]:
    """Imports a user's own factory of a model or a method.

    Args:
        name: The factory's place, as `package.module:factory`.
    """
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
    """`isinstance` for a class that is slow to import. This imports nothing.

    Args:
        value: The object to test. It can be an instance only if the class's module is loaded.
        module: The full name of the class's module.
        name: The name of the class.
    """
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
