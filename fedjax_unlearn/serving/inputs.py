"""What users give to predict for, as a model takes it. A run and its export read it alike."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.imports import is_a
from fedjax_unlearn.data import ratings, sources, tabular
from fedjax_unlearn.data.dataset import Cells
from fedjax_unlearn.data.encoders import ArrayEncoder
from fedjax_unlearn.tables import TextTable

log = logging.getLogger(__name__)


def read(inputs: Any, reading: int) -> Any:
    """A file or a DataFrame as an array or a table, by the run's rules. The rest is as it is."""
    if isinstance(inputs, str | os.PathLike):
        return sources.load_inputs(Path(inputs), reading)
    return tabular.as_table(inputs, reading) if is_a(inputs, "pandas", "DataFrame") else inputs


def encode(encoder: ArrayEncoder, inputs: Any) -> np.ndarray:
    """`[n, *input_shape]`, from what `read` gives."""
    if isinstance(inputs, TextTable | Mapping):
        encoded = encoder.encode_inputs(Cells(inputs) if isinstance(inputs, TextTable) else inputs)  # type: ignore[arg-type]
        for warning in encoder.schema.strangers(inputs) if encoder.schema else ():  # type: ignore[arg-type]
            log.warning(warning)
    else:
        # float32 would round a large integer.
        kind = np.float64 if encoder.dtype == "int32" else np.float32
        encoded = encoder.encode_inputs(np.atleast_1d(np.asarray(inputs, kind)))
    if len(encoded) == 0 or not np.isfinite(encoded).all():
        raise InputError("The inputs must be at least one row of finite numbers.")
    return encoded


def pairs(inputs: Any, columns: Mapping[str, str | None]) -> tuple[list[str], list[str]]:
    """The users and items to predict for. A table may have the run's own names for those."""
    if isinstance(inputs, TextTable):
        table, inputs = inputs, {}
        for side, flag in (("user", "client_column"), ("item", "item_column")):
            name = own if (own := columns[side]) and own in table else None
            ids, codes = table.ids(ratings.find_column(table, flag, name))
            inputs[side] = np.array(ids)[codes]
    if isinstance(inputs, np.ndarray) or not {"user", "item"} <= set(inputs):
        raise InputError("A recommender predicts for a table with the columns user and item.")
    users, items = ([str(one) for one in inputs[side]] for side in ("user", "item"))
    if not users or len(users) != len(items):
        raise InputError(
            f"There are {len(users)} users and {len(items)} items; give pairs of them."
        )
    return users, items
