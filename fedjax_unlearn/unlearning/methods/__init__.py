"""The removal methods by name. A new method is one factory, and one line in `METHODS`."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fedjax_unlearn._internal import imports
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.unlearning.methods import (
    ascent,
    auto,
    baselines,
    coupled,
    fedrecovery,
    forget_losses,
    rebuilding,
    recovering,
    residual,
    secant,
    staggered,
)
from fedjax_unlearn.unlearning.protocol import KEYWORDS, Method, Policy

METHODS: dict[str, Callable[..., Method | Policy]] = {
    "auto": auto.auto,
    "retrain": baselines.retrain,
    "secant": secant.secant,
    "coupled": coupled.coupled,
    "staggered": staggered.staggered,
    "residual": residual.residual,
    "fedrecovery": fedrecovery.fedrecovery,
    "federaser": rebuilding.federaser,
    "fedrecover": rebuilding.fedrecover,
    "ascent": ascent.ascent,
    "fedosd": ascent.fedosd,
    "finetune": recovering.finetune,
    "neggrad_plus": forget_losses.neggrad_plus,
    "negate": recovering.negate,
    "puf": recovering.puf,
    "fedquit": recovering.fedquit,
    "grad_diff": forget_losses.grad_diff,
    "npo": forget_losses.npo,
    "simnpo": forget_losses.simnpo,
    "drop": baselines.drop,
    "noise": baselines.add_noise,
    "reset_rows": baselines.reset_rows,
}


class Setting(NamedTuple):
    """An argument of a method's factory, as a flag with its default and its help."""

    flag: str
    default: bool | int | float | str | None
    kind: str
    text: str


def settings_of(name: str) -> dict[str, Setting]:
    """A method's settings, by the name of its factory's argument.

    A setting is an argument that has a default, and is a number, a truth value or text.

    Args:
        name: A built-in method's name, or `package.module:factory`.

    Examples:
        >>> settings_of("fedrecovery")["scale"][:3]
        ('fedrecovery_scale', 1.0, 'float')
    """
    make_fn = _factory(name)
    prefix = re.split("[:.]", name)[-1]
    texts = dict(re.findall(r"^ {4}(\w+): (.+)$", inspect.getdoc(make_fn) or "", re.MULTILINE))
    settings = {}
    for key, one in inspect.signature(make_fn).parameters.items():
        declared = f"{one.annotation} {type(one.default)}"
        kind = re.search(r"\b(bool|float|int|str)\b", declared)
        if kind and isinstance(one.default, bool | int | float | str | None):
            text = texts.get(key, f"A setting of {prefix}.")
            settings[key] = Setting(f"{prefix}_{key}", one.default, kind[1], text)
    return settings


def build(name: Method | Policy | str, given: Mapping[str, Any]) -> Method | Policy:
    """Makes a method from its name and its flags.

    Args:
        name: A built-in method's name, or `package.module:factory`. A `Method` or a `Policy` is
            returned as it is.
        given: Values by flag, such as `coupled_witnesses`. Other methods' flags are ignored.
    """
    if isinstance(name, Method | Policy):
        return name
    if not isinstance(name, str):
        raise InputError(f"The method is {name!r}. Give a name, or call the factory for a Method.")
    used = {key: given.get(one.flag, one.default) for key, one in settings_of(name).items()}
    try:
        method = _factory(name)(**used)
    except ValueError as error:
        raise InputError(f"`method={name}`: {error}", about=KEYWORDS) from error
    if not isinstance(method, Method | Policy):
        raise InputError(f"{name} gave a {type(method).__name__}, not an unlearning.Method.")
    settings = {one.flag: used[key] for key, one in settings_of(name).items()}
    return method._replace(name=name, settings=settings)


def _factory(name: str) -> Callable[..., Method | Policy]:
    if ":" in name:
        return imports.load_factory(name)
    if name not in METHODS:
        raise InputError(
            f"There is no method '{name}'. Use {', '.join(METHODS)} or package.module:factory."
        )
    return METHODS[name]
