"""Checks what users pass in, and brings it to one form, before anything is changed."""

import collections
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array, column_or_1d

from fedjax_unlearn._internal import hashing, limits
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.forest.store import Id

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_WRITTEN_INTEGER = re.compile(r"\s*([+-]?)0*([0-9]{1,18})(\.0*)?\s*")
_NUMBER = (int, float, np.integer, np.floating, np.bool_)
_INFERRED_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")
_LABEL_TYPES = {"U": "text", "S": "bytes", "M": "dates", "m": "durations", "O": "objects"}


def to_matrix(x: Any) -> Any:
    """Returns a DataFrame as it is, and anything else as a 2-D array of floats.

    Args:
        x: `[n, features]`, dense or sparse.
    """
    if sparse.issparse(x):
        what = f"A sparse x of shape {x.shape}, which a forest keeps as a dense one,"
        limits.require_memory(16 * math.prod(x.shape), what, "Pass categories in a DataFrame.")
        x = x.toarray()
    if not isinstance(x, pd.DataFrame):
        return check_array(x, dtype=[np.float64, np.float32], ensure_all_finite=False)
    if 0 in x.shape:
        raise InputError(f"x has {x.shape[0]} rows and {x.shape[1]} columns; it needs one of each.")
    return x


def to_inputs(
    x: Any, is_category: np.ndarray | None = None, is_typed: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`[n, features]` floats, and which features are categories.

    Args:
        x: The result of `to_matrix`.
        is_category: `[features]`, which are categories in the forest, if it is fitted.
        is_typed: `[features]`, which have any value in the forest. For the others, `x` decides.
    """
    is_frame = isinstance(x, pd.DataFrame)
    own = np.zeros(x.shape[1], bool)
    if is_frame:
        own[:] = [_holds_categories(column) for _, column in x.items()]
    if is_category is not None and is_typed is not None:
        own = np.where(is_typed, is_category, own)
    inputs = x
    if is_frame or own.any():
        inputs = np.empty(x.shape, order="F")
        for at, (name, column) in enumerate(pd.DataFrame(x).items()):
            inputs[:, at] = _category_keys(column) if own[at] else _numbers(name, column)
    if np.isinf(inputs).any():
        row, at = np.argwhere(np.isinf(inputs))[0].tolist()
        raise InputError(
            f"x has an infinity in row {row}, column {x.columns[at] if is_frame else at!r}. "
            "Use NaN for a missing value."
        )
    return inputs, own


def to_labels(y: Any, num_rows: int, classes: np.ndarray | None = None) -> np.ndarray:
    """Checks labels, and returns them in a dtype that depends on their values alone.

    Args:
        y: `[n]` labels.
        num_rows: What `n` must be.
        classes: The forest's classes, if it is fitted. The labels must be of the same type.
    """
    if y is None:
        raise InputError("A forest requires y to be passed, but the target y is None.")
    # Left to NumPy, a list of numbers and text would all become text.
    plain = isinstance(y, list | tuple)
    labels = column_or_1d(np.array(y, object) if plain else np.asarray(y), warn=True)
    _require_length("y", len(labels), num_rows)
    gaps = pd.isna(labels)
    if gaps.any():
        raise InputError(f"y has a missing label (NaN or None) in row {gaps.argmax()}.")
    if labels.dtype.kind not in "Mm":
        labels = _narrowest(labels)
    if labels.dtype.kind == "f":
        wrong = np.isinf(labels) | (labels != np.round(labels))
        if wrong.any():
            raise InputError(
                f"Unknown label type: y is continuous or holds an infinity ({labels[wrong][0]} in "
                f"row {wrong.argmax()}). A forest predicts classes."
            )
        labels = labels + 0.0  # Minus zero is zero.
    if classes is None:
        return labels
    given, known = (_LABEL_TYPES.get(one.dtype.kind, "numbers") for one in (labels, classes))
    if given == known == "numbers" and (labels.astype(classes.dtype) == labels).all():
        return labels.astype(classes.dtype)
    if given != known or known == "numbers":
        raise InputError(f"y holds {given} that are not like the classes {name_some(classes)}.")
    return labels


def require_unweighted(sample_weight: Any = None) -> None:
    """Refuses weights that differ between rows.

    Args:
        sample_weight: `[n]`, or `None`.
    """
    if sample_weight is not None and len(np.unique(sample_weight)) > 1:
        raise InputError(
            "A forest takes no sample_weight: it stays exact by counting whole rows. Repeat rows "
            "under ids of their own, or move the threshold on predict_proba."
        )


def to_list(values: Any, name: str) -> list[Any]:
    """Returns ids as they were given, in a list.

    Args:
        values: One id, or an array or an iterable of ids.
        name: The argument's name, for errors.
    """
    if isinstance(values, pd.DataFrame):
        raise InputError(f"{name} is a DataFrame. Pass one of its columns, or its index.")
    if isinstance(values, Mapping):
        raise InputError(f"{name} is a mapping, whose keys or values could be meant. Pass a list.")
    if isinstance(values, str | bytes | bytearray) or not isinstance(values, Iterable):
        return [values]
    return np.atleast_1d(values).tolist() if isinstance(values, np.ndarray) else list(values)


def require_one_spelling(given: Iterable[Any], known: Iterable[Id], name: str) -> None:
    """Refuses a number, such as 7, that could have been parsed from a known id such as `"007"`.

    Args:
        given: The ids of a request, as the user passed them.
        known: The ids that the forest has.
        name: The argument's name, for errors.
    """
    numbers_given = {int(one) for one in given if not isinstance(one, str)}
    for one in known if numbers_given else ():
        written = _WRITTEN_INTEGER.fullmatch(one) if isinstance(one, str) else None
        if written and int(written[1] + written[2]) in numbers_given:
            number = int(written[1] + written[2])
            raise InputError(
                f"{name} holds the number {number}, which could mean the id '{number}' or the id "
                f"{one!r}. Pass the id as text."
            )


def misplaced_labels(x: Any) -> frozenset[int]:
    """The numbers that are one row's position in a DataFrame, and another row's index label.

    Args:
        x: What `fit` was given. The result is empty unless it is a DataFrame with a numeric index.
    """
    if not isinstance(x, pd.DataFrame) or not pd.api.types.is_any_real_numeric_dtype(x.index):
        return frozenset()
    labels, positions = x.index.to_numpy(np.float64, na_value=np.nan), np.arange(len(x))
    return frozenset(positions[np.isin(positions, labels[labels != positions])].tolist())


def to_ids(values: Any, name: str, num_rows: int | None = None, unique: bool = True) -> list[Id]:
    """Ids as whole numbers or text. `7`, `7.0` and `"7"` are one id, and `"007"` is another.

    Args:
        values: One id, or an array or an iterable of ids.
        name: The argument's name, for errors.
        num_rows: How many ids there must be, if that is fixed.
        unique: Whether a repeated id is an error.
    """
    values = to_list(values, name)
    ids = [one if type(one) is int and abs(one) < 10**18 else _to_id(one, name) for one in values]
    if num_rows is not None:
        _require_length(name, len(ids), num_rows)
    if unique and len(set(ids)) < len(ids):
        repeated = [one for one, count in collections.Counter(ids).items() if count > 1]
        raise InputError(f"{name} has repeated ids: {name_some(repeated)}. Give each id once.")
    return ids


def _to_id(value: Any, name: str) -> Id:
    if isinstance(value, bool | np.bool_):
        raise InputError(f"{name} is a boolean mask. Pass the ids themselves, as in ids[mask].")
    if isinstance(value, float | np.floating):
        # A float this large has lost digits, and may stand for a neighbour of the id that is meant.
        if not float(value).is_integer() or np.spacing(np.abs(value)) > 1:
            raise InputError(f"{name} holds {value}, a fractional or inexact number, as an id.")
    elif not isinstance(value, str | numbers.Integral):
        raise InputError(
            f"{name} holds {value!r}. It must be a flat list of whole numbers or text."
        )
    text = str(value if isinstance(value, str) else int(value))
    return int(text) if _PLAIN_INTEGER.fullmatch(text) else text


def _require_length(name: str, length: int, num_rows: int) -> None:
    if length != num_rows:
        raise InputError(f"x has {num_rows:,} rows and {name} has {length:,}; the lengths differ.")


def _narrowest(labels: np.ndarray) -> np.ndarray:
    """The labels in the dtype that NumPy gives the same Python values."""
    values = labels.tolist()
    try:
        distinct = sorted(set(values))
    except TypeError as error:
        raise InputError(f"Unknown label type: y cannot be sorted ({error}).") from error
    if isinstance(distinct[0], np.generic):
        values = [one.item() if isinstance(one, np.generic) else one for one in values]
    return (
        np.array(values)
        if isinstance(distinct[0], str | bytes | numbers.Real | np.bool_)
        else labels
    )


def _holds_categories(column: pd.Series) -> bool:
    dtype = column.dtype
    if dtype == np.dtype(object):
        return pd.api.types.infer_dtype(column.dropna()) not in _INFERRED_NUMBERS
    return isinstance(dtype, pd.CategoricalDtype) or pd.api.types.is_string_dtype(dtype)


def _numbers(name: Any, column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "Mmc":
        raise InputError(f"Column {name!r} holds {column.dtype}. Convert it to numbers or text.")
    try:
        return column.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"Column {name!r} held numbers when fitted, and now: {error}.") from error


def _category_keys(column: pd.Series) -> np.ndarray:
    """A 53-bit hash of each value, which a float holds exactly. Codes depend on other rows."""
    codes, values = pd.factorize(column)
    # A column of whole numbers turns into floats as soon as one is missing.
    plain = (
        int(one) if isinstance(one, _NUMBER) and float(one).is_integer() else one for one in values
    )
    keys = [hashing.hash_of("category", one) >> 11 for one in plain]
    return np.array([*keys, np.nan])[codes]
