"""Options that are both flags and keywords, and those that every removal has. Loads no JAX."""

import dataclasses
import math
import numbers
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from fedjax_unlearn._internal.errors import InputError


class Rule(NamedTuple):
    """What a value must satisfy, and how a message says so."""

    holds: Callable[[Any], bool]
    wording: str


def at_least(bound: int) -> Rule:
    return Rule(lambda value: bound <= value < math.inf, f"{bound} or more")


def one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, f"one of {', '.join(choices)}")


POSITIVE = Rule(lambda value: 0 < value < math.inf, "above 0")
FRACTION = Rule(lambda value: 0 <= value < 1, "at least 0 and under 1")
SHARE = Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")
SEED = Rule(lambda value: 0 <= value < 2**32, "from 0 to 4294967295")


def option(default: Any, text: str, rule: Rule | None = None, changeable: bool = False) -> Any:
    """A field with its help, its rule, and whether it may differ from a stored run's."""
    metadata = {"help": text, "rule": rule, "changeable": changeable}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Options:
    """Checks every field against its type and rule."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, rule = getattr(self, field.name), field.metadata["rule"]
            if value is None and field.default is None:
                continue
            object.__setattr__(self, field.name, value := _convert(field, value))
            if rule is not None and not rule.holds(value):
                raise InputError(f"--{field.name} is {value}; it must be {rule.wording}.")


@dataclasses.dataclass(frozen=True)
class RemovalConfig(Options):
    """The noise and the guard of a removal."""

    noise_scale: float | None = option(
        None, "The standard deviation of Gaussian noise, keyed by the run's seed.", at_least(0)
    )
    epsilon: float | None = option(
        None, "Noise for an (epsilon, beta) guarantee, with a key that is not kept.", POSITIVE
    )
    beta: float = option(1e-5, "With --epsilon.", Rule(lambda v: 0 < v < 1, "between 0 and 1"))
    distance_bound: float | None = option(
        None, "With --epsilon: your bound on the distance to the retrained model.", POSITIVE
    )
    noise_seed: int | None = option(None, "Keys the noise; whoever has it can undo it.", SEED)
    guard: str | None = option(
        None,
        "What protects the removal in later rounds; the method's own if not given.",
        one_of("ogd", "direction", "fedosd", "penalty", "none"),
    )
    guard_rounds: int | None = option(
        None,
        "Rounds after which the guard expires and is deleted; never if not given.",
        at_least(1),
    )
    ogd_variant: str = option(
        "margin", "Which outputs the guard protects.", one_of("all", "ave", "gtl", "margin")
    )
    ogd_capacity: int | None = option(
        None,
        "Directions that this request may add: 200, or a tenth of a small model.",
        at_least(1),
    )
    penalty_delta: float = option(0.003, "He's delta, for --guard=penalty.", POSITIVE)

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
    """Builds one dataclass from the options that are its own, and removes them from `options`."""
    names = [field.name for field in dataclasses.fields(part) if field.name in options]
    return part(**{name: options.pop(name) for name in names})


def value_type(field: dataclasses.Field) -> Any:
    """`int`, `float`, `str`, `bool` or `tuple`, whether or not the field is optional."""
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
