"""The kinds of data that a run can train on: arrays and images, tables, ratings and text.

Each kind is one subclass of `Encoder`, in one module. Nothing outside those modules asks which kind
a run has. To add a kind, subclass `Encoder` and call `register`; `tests/runs/test_new_kind.py` has
a whole example.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.dataset import Dataset
from fedjax_unlearn.data.sources import Source
from fedjax_unlearn.kinds.arrays import ArrayEncoder
from fedjax_unlearn.kinds.encoder import Encoder
from fedjax_unlearn.kinds.ratings import RatingsEncoder
from fedjax_unlearn.kinds.tables import TableEncoder
from fedjax_unlearn.kinds.text import TextEncoder

__all__ = ["Encoder", "register"]

# A later kind is asked first whether it reads a source.
_KINDS: dict[str, type[Encoder]] = {
    one.kind: one for one in (ArrayEncoder, TableEncoder, TextEncoder, RatingsEncoder)
}


def register(kind: type[Encoder]) -> None:
    """Adds a kind of data. Every process that opens a run of that kind must register it too.

    Args:
        kind: The encoder's class. It is offered each source before the built-in kinds are.

    Examples:
        >>> class Spectra(ArrayEncoder):
        ...     kind = "spectra"
        ...     @classmethod
        ...     def read(cls, source):
        ...         return None  # A real kind returns a `Dataset` for its own files.
        >>> register(Spectra)
        >>> named("spectra") is Spectra
        True
    """
    _KINDS[kind.kind] = kind


def load(*args: Any, **kwargs: Any) -> Dataset:
    """Reads a data set, by the first kind that takes it.

    Args:
        *args: The arguments of `Source`.
        **kwargs: Likewise.
    """
    source = Source(*args, **kwargs)
    readings = ((kind, kind.read(source)) for kind in reversed(_KINDS.values()))
    kind, dataset = next((kind, found) for kind, found in readings if found)
    for use, part in source.held_out(dataset.settled):
        other = kind.read(part)
        if other is None:
            raise InputError(f"The {use} set in {source} is not laid out like the training data.")
        dataset = dataset.with_held_out(use, other)
    return dataclasses.replace(dataset, reading=source.reading)


def named(name: str) -> type[Encoder]:
    """Finds a kind's class.

    Args:
        name: The `kind` of a data set, or of a stored encoder.
    """
    if name not in _KINDS:
        raise InputError(
            f"No kind of data is called {name!r}. Import its module, and call kinds.register."
        )
    return _KINDS[name]


def from_json(stored: Mapping[str, Any]) -> Encoder:
    """Restores an encoder of any kind.

    Args:
        stored: The result of `Encoder.to_json`.
    """
    return _stored_kind(stored).from_json(stored)


def of_export(about: Mapping[str, Any]) -> type[Encoder]:
    """Finds the kind that wrote an exported folder.

    Args:
        about: The content of the folder's `model.json`.
    """
    # A recommender's export has lists of users and items in place of an encoder.
    return _stored_kind(about["encoder"]) if "encoder" in about else RatingsEncoder


def _stored_kind(stored: Mapping[str, Any]) -> type[Encoder]:
    """The run format stores a table's encoder as `arrays` with a schema."""
    is_table = stored["kind"] == ArrayEncoder.kind and stored["schema"]
    return TableEncoder if is_table else named(stored["kind"])
