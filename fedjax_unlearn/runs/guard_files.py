"""Guard pieces on disk, one checkpoint for each request."""

import jax
import numpy as np

from fedjax_unlearn import trees
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs import checkpoints
from fedjax_unlearn.runs.manifest import File
from fedjax_unlearn.runs.store import Store
from fedjax_unlearn.unlearning.guards import Directions, Outputs, Piece
from fedjax_unlearn.unlearning.steering import Anchor, Penalty

_KINDS = {Directions: "directions", Outputs: "outputs", Anchor: "anchor", Penalty: "penalty"}


def save_piece(store: Store, request: int, piece: Piece) -> File:
    """Writes the piece that a request adds."""
    arrays = piece._asdict()
    note = {"kind": _KINDS[type(piece)], "variant": arrays.pop("variant", None)}
    return checkpoints.save(store, "guards", f"{request:04}", arrays, note)


def load_piece(store: Store, file: File, initial: ServerState) -> Piece:
    """Reads a piece, with tables grown to the size that they have in `initial`."""
    leaves, note = checkpoints.load(store, file)

    def rows(path: str, like: jax.Array) -> np.ndarray:
        stored = leaves[f"directions/{path}".strip("/")]
        return trees.grow(stored, (len(stored), *like.shape))

    if note["kind"] == "directions":
        return Directions(trees.map_named(rows, initial.params))
    if note["kind"] == "anchor":
        return Anchor(checkpoints.fill(initial.params, leaves, "params"))
    stats = checkpoints.fill(initial.stats, leaves, "stats")
    inputs, labels = leaves.get("inputs", trees.under(leaves, "inputs")), leaves["labels"]
    if note["kind"] == "penalty":
        return Penalty(stats, inputs, labels, leaves["rates"])
    params = checkpoints.fill(initial.params, leaves, "params")
    return Outputs(params, stats, inputs, labels, note["variant"])
