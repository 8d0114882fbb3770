"""Dataclass fields that are both flags and keywords, and the options that every removal has.

A field carries its help and the rule for its values, so it is declared only once. Importing this
module loads no JAX.
"""

import dataclasses
import math
import numbers
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from fedjax_unlearn._internal.errors import InputError


class Rule(NamedTuple):
    """A condition on an option's value.

    Attributes:
        holds: Whether a value satisfies the condition.
        wording: The end of a sentence that starts with "it must be".
    """

    holds: Callable[[Any], bool]
    wording: str


def at_least(bound: int) -> Rule:
    """The rule for a finite number with a lower bound.

    Args:
        bound: The least value allowed.
    """
    return Rule(lambda value: bound <= value < math.inf, f"{bound} or more")


def one_of(*choices: str) -> Rule:
    """The rule for a choice among names.

    Args:
        *choices: The values allowed.
    """
    return Rule(lambda value: value in choices, f"one of {', '.join(choices)}")


POSITIVE = Rule(lambda value: 0 < value < math.inf, "above 0")
FRACTION = Rule(lambda value: 0 <= value < 1, "at least 0 and under 1")
SHARE = Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")
SEED = Rule(lambda value: 0 <= value < 2**32, "from 0 to 4294967295")


def option(default: Any, text: str, rule: Rule | None = None, changeable: bool = False) -> Any:
    """Declares a field of an `Options` dataclass.

    Args:
        default: The value when the option is not given.
        text: The help of the option's flag.
        rule: The condition on the option's value.
        changeable: Whether the value may differ from the value that a stored run has.
    """
    metadata = {"help": text, "rule": rule, "changeable": changeable}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Options:
    """A base class that converts each field to its type, and checks the field's rule."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            rule = field.metadata["rule"]
            if value is None and field.default is None:
                continue
            value = _convert(field, value)
            object.__setattr__(self, field.name, value)
            if rule is not None and not rule.holds(value):
                raise InputError(f"--{field.name} is {value}; it must be {rule.wording}.")


@dataclasses.dataclass(frozen=True)
class RemovalConfig(Options):
    """The noise that a removal adds, and the guard that protects the removal in later rounds."""

    noise_scale: float | None = option(
        None, "Add Gaussian noise of this standard deviation, keyed by the run's seed.", at_least(0)
    )
    epsilon: float | None = option(
        None,
        "Add the noise that an (epsilon, beta) guarantee needs, from a key that is not kept.",
        POSITIVE,
    )
    beta: float = option(
        1e-5,
        "The beta of the guarantee of --epsilon.",
        Rule(lambda v: 0 < v < 1, "between 0 and 1"),
    )
    distance_bound: float | None = option(
        None, "With --epsilon: your bound on the distance to the retrained model.", POSITIVE
    )
    noise_seed: int | None = option(
        None, "The seed of the noise. Whoever has the seed can undo the noise.", SEED
    )
    guard: str | None = option(
        None,
        "What protects the removal in later rounds. By default, the method's own guard.",
        one_of("ogd", "direction", "fedosd", "penalty", "none"),
    )
    guard_rounds: int | None = option(
        None,
        "Rounds after which the guard expires and is deleted. By default it never expires.",
        at_least(1),
    )
    ogd_variant: str = option(
        "margin",
        "Which of the model's outputs the OGD guard protects.",
        one_of("all", "ave", "gtl", "margin"),
    )
    ogd_capacity: int | None = option(
        None,
        "Directions that this request may add to the OGD guard. By default 200, or a tenth of "
        "a small model's parameters.",
        at_least(1),
    )
    penalty_delta: float = option(
        0.003, "The delta in He's penalty term, for --guard=penalty.", POSITIVE
    )

    @property
    def alters_the_model(self) -> bool:
        """Whether noise or a guard is asked for, neither of which an exact removal takes."""
        return bool(self.noise_scale or self.epsilon or self.guard not in (None, "none"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon is not None and self.noise_scale is not None:
            raise InputError("Give --noise_scale or --epsilon, not both.")
        if (self.epsilon is None) != (self.distance_bound is None):
            raise InputError(
                "--epsilon and --distance_bound go together: the noise depends on your bound on "
                "the distance to the retrained model."
            )


def take_options(part: Any, options: dict[str, Any]) -> Any:
    """Builds one dataclass from the options that are its fields.

    Args:
        part: A subclass of `Options`.
        options: Values by name. The entries that are used are removed from this dictionary.
    """
    names = [field.name for field in dataclasses.fields(part) if field.name in options]
    return part(**{name: options.pop(name) for name in names})


def value_type(field: dataclasses.Field) -> Any:
    """The type of a field's values: `int`, `float`, `str`, `bool` or `tuple`.

    Args:
        field: A field of an `Options` dataclass. The field may also allow `None`.
    """
    return typing.get_origin(_required(field)) or _required(field)


def _required(field: dataclasses.Field) -> Any:
    return typing.get_args(field.type)[0] if field.default is None else field.type


def _convert(field: dataclasses.Field, value: Any) -> Any:
    """The value as the field's own type, so that equal options compare and store alike."""
    kind = value_type(field)
    try:
        if kind is tuple:
            element = typing.get_args(_required(field))[0]
            values = tuple(map(element, [value] if isinstance(value, str | int) else value))
            return tuple(sorted(set(values))) if element is str else values
        if kind is int and not isinstance(value, numbers.Integral):
            raise TypeError
        return kind(value)
    except (TypeError, ValueError) as error:
        wanted = "a list of whole numbers" if kind is tuple else f"of type {kind.__name__}"
        raise InputError(f"--{field.name} is {value!r}; it must be {wanted}.") from error
