"""Selectors by the names that `--selection` takes."""

import math
from collections.abc import Mapping
from typing import Any

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Selector
from fedjax_unlearn.selection import baselines, composition, posterior, published

_WITH_VALIDATION: dict[str, Any] = {
    "flrd": posterior.flrd,
    "flrd_published": published.flrd_published,
}
_WITH_RATES: dict[str, Any] = {"random": baselines.random, "small_loss": baselines.small_loss}
NAMES = ("none", *_WITH_VALIDATION, *_WITH_RATES, "oracle")


def build_selector(
    name: str,
    *,
    validation: tuple[PyTree, Any] | None = None,
    rates: baselines.Rates | None = None,
    clean: Mapping[Any, Any] | None = None,
) -> Selector | None:
    """The selector of this name, or `None` for `none`. It ignores what it does not need.

    | Name | Needs |
    |---|---|
    | `flrd`, `flrd_published` | `validation` |
    | `random`, `small_loss` | `rates`, or else `clean`, whose shares of false are the rates |
    | `random:0.3`, `small_loss:0.3` | nothing: every client drops that share |
    | `oracle` | `clean` |
    | `a+b` | what its parts need; it is their composition |

    Selectors built from one name are equal once `_replace(data=None)` has stripped their arrays.
    A stripped selector can key a compiled round, whose `step` and `scores` are then given `data`.

    Args:
        name: As in the table.
        validation: The server's `(inputs, labels)`, encoded as the clients' examples are.
        rates: The share of wrong examples: one for all clients, or `{id: rate}`.
        clean: `{id: [n] bool}`, false for each example that is known to be wrong.

    Raises:
        InputError: The name is unknown, or what it needs is missing.

    Examples:
        >>> build_selector("none") is None
        True
        >>> selector = build_selector("small_loss:0.2+random:0.5")
    """
    if name == "none":
        return None
    if rates is None and clean:
        rates = {
            client: 1 - sum(map(bool, mask)) / len(mask)
            for client, mask in clean.items()
            if len(mask)
        }
    parts = [_build(part, validation, rates, clean) for part in name.split("+")]
    return parts[0] if len(parts) == 1 else composition.compose(*parts)


def _build(part: str, validation: Any, rates: Any, clean: Any) -> Selector:
    kind, colon, text = part.partition(":")
    if part in _WITH_VALIDATION:
        if validation is None or not len(validation[1]):
            raise InputError(
                f"--selection={part} needs validation data, whose labels the server can trust. "
                "Add x_val and y_val to an .npz file, or give the server a share of the rows with "
                "--validation_fraction=0.1."
            )
        return _WITH_VALIDATION[part](validation)
    if kind in _WITH_RATES:
        if not colon and rates is None:
            raise InputError(
                f"--selection={kind} needs the share of examples to drop. Write "
                f"--selection={kind}:0.2, or plant noise at known rates with --label_noise."
            )
        return _WITH_RATES[kind](_parse_rate(part, text) if colon else rates)
    if part == "oracle":
        if not clean:
            raise InputError(
                "--selection=oracle must know which examples are wrong. Plant some with "
                "--label_noise, or use --selection=flrd."
            )
        return baselines.oracle(clean)
    raise InputError(
        f"--selection has no {part!r}. Use one of {', '.join(NAMES)}, or join selectors with '+'."
    )


def _parse_rate(part: str, text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 <= rate <= 1:
        raise InputError(f"--selection={part}: the share to drop must be a number from 0 to 1.")
    return rate
