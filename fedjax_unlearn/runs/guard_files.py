"""Guard pieces on disk, one checkpoint for each request."""

import jax
import numpy as np

from fedjax_unlearn import trees
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs import checkpoints
from fedjax_unlearn.runs.manifest import File
from fedjax_unlearn.runs.store import Store
from fedjax_unlearn.unlearning.guards import Directions, Outputs, Piece


def save_piece(store: Store, request: int, piece: Piece) -> File:
    """Writes the piece that a request adds."""
    arrays = piece._asdict()
    note = {"variant": arrays.pop("variant", None)}
    return checkpoints.save(store, "guards", f"{request:04}", arrays, note)


def load_piece(store: Store, file: File, initial: ServerState) -> Piece:
    """Reads a piece, with tables grown to the size that they have in `initial`."""
    leaves, note = checkpoints.load(store, file)
    if note["variant"] is None:

        def rows(path: str, like: jax.Array) -> np.ndarray:
            stored = leaves[f"directions/{path}".strip("/")]
            return trees.grow(stored, (len(stored), *like.shape))

        return Directions(trees.map_named(rows, initial.params))
    fields = {name[7:]: leaf for name, leaf in leaves.items() if name.startswith("inputs/")}
    return Outputs(
        checkpoints.fill(initial.params, leaves, "params"),
        checkpoints.fill(initial.stats, leaves, "stats"),
        fields or leaves["inputs"],
        leaves["labels"],
        note["variant"],
    )
