"""Arrays by name, with a JSON note, in an Orbax checkpoint. Nothing else imports Orbax."""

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

from fedjax_unlearn import trees
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.runs.manifest import File
from fedjax_unlearn.runs.store import Store
from fedjax_unlearn.trees import PyTree


def save(store: Store, folder: str, label: str, tree: PyTree, note: Mapping[str, Any]) -> File:
    """Writes the leaves of a tree, and a note about them."""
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
    """Reads the leaves by path, and the note."""
    path = store.checked(file)
    note = read_note(store, file)
    with _checkpointer() as checkpointer:
        arrays = checkpointer.restore(path.absolute() / "arrays")
    return {name: np.asarray(arrays[f"leaf_{i}"]) for i, name in enumerate(note["leaves"])}, note


def read_note(store: Store, file: File) -> dict[str, Any]:
    """Reads the note alone."""
    return json.loads((store.folder / file.path / "note.json").read_text())


def fill(like: PyTree, leaves: Mapping[str, np.ndarray], prefix: str = "") -> PyTree:
    """`like` with the stored leaves, keeping the rows that a table has gained since."""

    def fill_leaf(path: str, initial: Any) -> np.ndarray:
        initial = np.asarray(initial)
        stored = leaves.get(f"{prefix}/{path}".strip("/"), None if initial.size else initial)
        if stored is None or stored.shape[1:] != initial.shape[1:] or stored.size > initial.size:
            raise InputError(
                f"The model has changed since it was stored: it now has {path} of shape "
                f"{initial.shape}, and the run has {name_some(leaves, 4)}. Restore its code."
            )
        stored = stored.astype(initial.dtype, copy=False)
        if stored.shape == initial.shape:
            return stored
        return np.concatenate([stored, initial[len(stored) :]])

    return trees.map_named(fill_leaf, like)


def model_hash(params: PyTree, stats: PyTree) -> str:
    """The SHA-256 of a model's names, shapes and bits."""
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
