"""States and guards, as Orbax checkpoints with a JSON note. Nothing else imports Orbax."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.kinds import Encoder
from fedjax_unlearn.runs.storage.manifest import File
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.unlearning.guards import Anchor, Constraint, Directions, Penalty, Protected

_KINDS = {Directions: "directions", Protected: "outputs", Anchor: "anchor", Penalty: "penalty"}


def save_state(
    store: Store,
    encoder: Encoder,
    state: ServerState,
    folder: str = "checkpoints",
    **note: Any,
) -> File:
    """Writes a training state, with the encoder that it was trained under.

    Args:
        store: The run's folder.
        encoder: What was fitted to the data.
        state: The training state.
        folder: `checkpoints` or `references`.
        **note: More to store beside the arrays, as JSON.
    """
    note["encoder"] = encoder.to_json()
    # The stored keys have the server's optimizer as the first of a chain.
    stored = state._replace(opt_state=(state.opt_state,))
    return save(store, folder, f"{int(state.round):06}", stored, note)


def restore_state(initial: ServerState, leaves: Mapping[str, np.ndarray]) -> ServerState:
    """Fills a state with stored leaves.

    Args:
        initial: Gives the structure, and any table rows that the leaves lack.
        leaves: Arrays by path, from `load`.
    """
    state = trees.fill(initial._replace(opt_state=(initial.opt_state,)), leaves)
    state = jax.device_put(state._replace(opt_state=state.opt_state[0]))
    return state._replace(selectors=trees.under(leaves, "selectors") or None)


def save_guard(store: Store, request: int, constraint: Constraint) -> File:
    """Writes the guard that a request adds.

    Args:
        store: The run's folder.
        request: The request's number.
        constraint: The guard.
    """
    arrays = constraint._asdict()
    note = {"kind": _KINDS[type(constraint)], "variant": arrays.pop("variant", None)}
    return save(store, "guards", f"{request:04}", arrays, note)


def load_guard(store: Store, file: File, initial: ServerState) -> Constraint:
    """Reads one request's guard.

    Args:
        store: The run's folder.
        file: The manifest's entry for the file.
        initial: The state before round 0. Stored tables are grown to its size.
    """
    leaves, note = load(store, file)

    def rows(path: str, like: jax.Array) -> np.ndarray:
        stored = leaves[f"directions/{path}".strip("/")]
        return trees.grow(stored, (len(stored), *like.shape))

    if note["kind"] == "directions":
        return Directions(trees.map_named(rows, initial.params))
    if note["kind"] == "anchor":
        return Anchor(trees.fill(initial.params, leaves, "params"))
    stats = trees.fill(initial.stats, leaves, "stats")
    inputs = leaves.get("inputs", trees.under(leaves, "inputs"))
    labels = leaves["labels"]
    if note["kind"] == "penalty":
        return Penalty(stats, inputs, labels, leaves["rates"])
    params = trees.fill(initial.params, leaves, "params")
    return Protected(params, stats, inputs, labels, note["variant"])


def save(store: Store, folder: str, label: str, tree: PyTree, note: Mapping[str, Any]) -> File:
    """Writes the leaves of a tree, and a note about them.

    Args:
        store: The run's folder.
        folder: One of the run's folders.
        label: The start of the new name.
        tree: The arrays.
        note: Plain data to store beside them.
    """
    leaves = {name: np.asarray(leaf) for name, leaf in trees.flatten(tree).items()}
    # Orbax refuses empty arrays, and gives some characters of a name a meaning.
    names = [name for name, leaf in leaves.items() if leaf.size]
    arrays = {f"leaf_{index}": leaves[name] for index, name in enumerate(names)}

    def write(path: Path) -> None:
        path.mkdir()
        (path / "note.json").write_text(json.dumps({"leaves": names, **note}))
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(path.absolute() / "arrays", arrays)
        except ValueError as error:  # How TensorStore reports a full disk.
            raise OSError(f"Could not write {path}: {str(error).split(' [')[0]}") from error
        # Orbax notes the absolute path in this marker, and a run should not name its first home.
        for marker in path.rglob("commit_success.txt"):
            marker.write_text("")

    return store.write(folder, label, write)


def load(store: Store, file: File) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Reads a checkpoint's leaves by path, and its note.

    Args:
        store: The run's folder.
        file: The manifest's entry for the file.
    """
    path = store.checked(file)
    note = read_note(store, file)
    with _checkpointer() as checkpointer:
        arrays = checkpointer.restore(path.absolute() / "arrays")
    return {name: np.asarray(arrays[f"leaf_{i}"]) for i, name in enumerate(note["leaves"])}, note


def read_note(store: Store, file: File) -> dict[str, Any]:
    """Reads a checkpoint's note alone, without checking the checksum.

    Args:
        store: The run's folder.
        file: The manifest's entry for the file.
    """
    return json.loads((store.folder / file.path / "note.json").read_text())


def model_hash(params: PyTree, stats: PyTree) -> str:
    """Gives the SHA-256 of a model's names, shapes and bits.

    Args:
        params: The parameters.
        stats: Any running statistics.
    """
    digest = hashlib.sha256()
    for name, leaf in trees.flatten(jax.device_get({"params": params, "stats": stats})).items():
        digest.update(f"{name} {leaf.dtype} {leaf.shape}".encode() + leaf.tobytes())
    return digest.hexdigest()


@contextlib.contextmanager
def _checkpointer() -> Iterator[ocp.Checkpointer]:
    # Every process holds the whole state, so one that saves or loads waits for no other.
    own = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    # Under `absl.app`, Orbax would log twenty lines for each checkpoint.
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
        with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
            yield checkpointer
    finally:
        logger.setLevel(level)
