"""Reads the pickled dictionary of arrays in PFLlib's files, without running any of its code.

A pickle names the functions that rebuild its objects. Here each of NumPy's names gives a stand-in
that only records its arguments, and any other name is refused.
"""

import pickle
import re
from typing import IO, Any

import numpy as np

_NUMPY = re.compile(r"numpy(\._?core\.multiarray)? (_reconstruct|ndarray|dtype)")


class _Record:
    """What a pickle would have passed to NumPy, to make an array or a dtype."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Record]:
        if not _NUMPY.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return _Record


def read_dictionary(stream: IO[bytes]) -> dict[str, np.ndarray]:
    """Reads what `numpy.save` writes for a dictionary of arrays of numbers.

    Args:
        stream: The `.npy` file, from its start.

    Raises:
        ValueError: If the file holds anything else.
    """
    np.lib.format.read_magic(stream)
    np.lib.format.read_array_header_1_0(stream)
    try:
        (dictionary,) = _Recorder(stream).load().state[-1]
        return {str(name): _array(record) for name, record in dictionary.items()}
    except (pickle.UnpicklingError, AttributeError, LookupError, TypeError, OverflowError) as error:
        raise ValueError(error) from error


def _array(record: _Record) -> np.ndarray:
    _, shape, dtype, is_fortran, content = record.state
    code = f"{dtype.state[1]}{dtype.args[0]}"
    if not re.fullmatch(r"[<>|][biuf][1248]", code):
        raise ValueError(f"it has an array of type {code}")
    return np.frombuffer(content, code).reshape(shape, order="F" if is_fortran else "C")
