"""The approximate removal methods by name. A new one is one file, and one line here."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from fedjax_unlearn import factories
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.unlearning import (
    ascent,
    controls,
    federaser,
    fedosd,
    fedrecover,
    fedrecovery,
    residual,
)
from fedjax_unlearn.unlearning.protocol import Method

METHODS: dict[str, Callable[..., Method]] = {
    "residual": residual.residual,
    "fedrecovery": fedrecovery.fedrecovery,
    "federaser": federaser.federaser,
    "fedrecover": fedrecover.fedrecover,
    "ascent": ascent.ascent,
    "fedosd": fedosd.fedosd,
    "drop": controls.drop,
    "noise": controls.noise,
    "reset_rows": controls.reset_rows,
}


def default_settings(name: str) -> dict[str, Any]:
    """A registered method's settings, named as their flags are, with their defaults.

    Examples:
        >>> default_settings("fedrecovery")
        {'fedrecovery_scale': 1.0, 'fedrecovery_project': False}
    """
    parameters = inspect.signature(METHODS[name]).parameters.values() if name in METHODS else ()
    return {f"{name}_{parameter.name}": parameter.default for parameter in parameters}


def build_method(name: str, settings: Mapping[str, Any]) -> tuple[Method, dict[str, Any]]:
    """Makes a method, and says which settings it has. Other methods' settings are passed over."""
    if unknown := set(settings) - {key for one in METHODS for key in default_settings(one)}:
        raise InputError(f"No method has the setting {name_some(sorted(unknown))}.")
    if ":" in name:
        if not isinstance(method := factories.load_factory(name)(), Method):
            raise InputError(f"{name} gave a {type(method).__name__}, not an unlearning.Method.")
        return method, {}
    if name not in METHODS:
        raise InputError(
            f"There is no method '{name}'. Use retrain, {', '.join(METHODS)} or "
            "package.module:factory."
        )
    used = {key: settings.get(key, default) for key, default in default_settings(name).items()}
    try:
        method = METHODS[name](**{key[len(name) + 1 :]: value for key, value in used.items()})
    except ValueError as error:
        raise InputError(f"--method={name}: {error}") from error
    return method, used
