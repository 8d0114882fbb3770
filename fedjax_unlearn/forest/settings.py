"""The settings that, with the rows, decide a forest."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from fedjax_unlearn._internal.errors import InputError

_LARGEST = 2**31 - 1
_RANGES = {
    "n_estimators": (1, 100_000),
    "max_depth": (1, _LARGEST),
    "max_thresholds": (1, 10_000),
    "random_depth": (0, _LARGEST),
    "random_state": (0, 2**64 - 1),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The estimator's parameters as plain, checked values, but for `n_jobs`."""

    n_estimators: int
    max_depth: int | None
    max_thresholds: int
    random_depth: int
    row_fraction: float
    max_features: int | float | str | None
    criterion: str
    random_state: int

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> "Settings":
        """Checks the estimator's parameters, and draws a seed if they give none.

        Args:
            params: As `get_params` gives them.
        """
        given = {field.name: params[field.name] for field in dataclasses.fields(cls)}
        given = {name: v.item() if isinstance(v, np.generic) else v for name, v in given.items()}
        if isinstance(given["random_state"], np.random.RandomState | None):
            given["random_state"] = int(check_random_state(given["random_state"]).randint(_LARGEST))
        for name, (low, high) in _RANGES.items():
            value = given[name]
            unlimited = name == "max_depth" and value is None
            if not unlimited and not (type(value) is int and low <= value <= high):
                raise _wrong(name, value, f"a whole number from {low:,} to {high:,}")
        if not _is_share(given["row_fraction"]):
            raise _wrong("row_fraction", given["row_fraction"], "above 0 and at most 1")
        if given["criterion"] not in ("gini", "entropy"):
            raise _wrong("criterion", given["criterion"], "'gini' or 'entropy'")
        value = given["max_features"]
        if not (value in ("sqrt", "log2", None) or _is_share(value) or _is_count(value)):
            raise _wrong("max_features", value, "'sqrt', 'log2', None, a count or a share")
        return cls(**{**given, "row_fraction": float(given["row_fraction"])})

    def features_per_node(self, num_features: int) -> int:
        """How many features a node draws.

        Args:
            num_features: How many the rows have.
        """
        if self.max_features is None:
            return num_features
        if isinstance(self.max_features, str):
            count = (math.sqrt if self.max_features == "sqrt" else math.log2)(num_features)
        else:
            count = self.max_features * (1 if _is_count(self.max_features) else num_features)
        return min(max(1, int(count)), num_features)


def _is_share(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) <= 1


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _wrong(name: str, value: Any, rule: str) -> InputError:
    return InputError(f"{name} is {value!r}; it must be {rule}.")
