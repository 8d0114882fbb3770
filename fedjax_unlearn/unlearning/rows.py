"""Resets the table rows that only leavers trained."""

import jax
import numpy as np

from fedjax_unlearn import trees
from fedjax_unlearn.federated import Clients, Model
from fedjax_unlearn.trees import PyTree


def reset_unused_rows(model: Model, params: PyTree, initial: PyTree, retained: Clients) -> PyTree:
    """Gives every row that no retained example indexes its `initial` value."""
    now, start = trees.flatten(jax.device_get(params)), trees.flatten(initial)
    num_examples = int(np.sum(retained.sizes))
    tables = {}
    for table in model.tables:
        used = np.unique(retained.inputs[table.field][:num_examples])
        tables[table.path] = np.array(start[table.path])
        tables[table.path][used] = now[table.path][used]
    return jax.device_put(trees.replace(params, tables))
