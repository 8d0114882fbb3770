"""Writes a model as a folder: its parameters, what reads its inputs, and a `jax.export` program."""

import hashlib
import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn import __version__
from fedjax_unlearn._internal import outputs, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.data import encoders
from fedjax_unlearn.data.dataset import Catalogue, Examples, Item
from fedjax_unlearn.data.encoders import ArrayEncoder, RatingsEncoder
from fedjax_unlearn.federated import Model, ServerState
from fedjax_unlearn.serving.exported import ABOUT, FORMAT, PARAMS, PROGRAM

_PLATFORMS = ("cpu", "cuda", "tpu")


def parameters(
    model: Model, state: ServerState, adapters_only: bool = False
) -> dict[str, np.ndarray]:
    """One array for each leaf, keyed by path. Statistics, if any, are under `stats/`."""
    leaves = trees.flatten(model.whole(state.params)) | trees.flatten({"stats": state.stats})
    leaves = {path: x for path, x in leaves.items() if "/lora_" in path or not adapters_only}
    return {path or "params": leaf for path, leaf in trees.widen(jax.device_get(leaves)).items()}


def export_arrays(
    folder: Path, model: Model, state: ServerState, encoder: ArrayEncoder, facts: Mapping[str, Any]
) -> None:
    """The program takes a table's encoded rows, or arrays as they were given to training."""

    def scaled(inputs: jax.Array) -> jax.Array:
        if not encoder.divisor:
            return inputs
        # As a constant, it would become a product with its reciprocal, which rounds otherwise.
        divisor = jax.lax.optimization_barrier(jnp.array(encoder.divisor, jnp.float32))
        return (inputs - np.array(encoder.shift, np.float32)) / divisor

    about = {"classes": encoder.classes, "encoder": encoders.encoder_to_json(encoder)}
    example = jax.ShapeDtypeStruct(encoder.input_shape, encoder.dtype)
    _write(folder, model, state, scaled, example, {**facts, **about})


def export_ratings(
    folder: Path,
    model: Model,
    state: ServerState,
    encoder: RatingsEncoder,
    catalogue: Catalogue,
    facts: Mapping[str, Any],
) -> None:
    """The program takes positions among the `users` and `items` of this catalogue, or -1."""
    trained = dict(encoder.vocabularies)["item"]
    items = dict.fromkeys(trained, Item()) | dict(catalogue.items)
    # The last of each stands for a stranger, and no id is empty.
    padded = Catalogue(dict(catalogue.users) | {"": {}}, items | {"": Item()})
    sizes = {"user": len(padded.users), "item": len(padded.items)}
    everyone = {side: np.arange(size) for side, size in sizes.items()}
    fields = encoder.encode(Examples(everyone, np.empty(0)), padded).inputs

    def joined(pair: Mapping[str, jax.Array]) -> PyTree:
        return {
            field: jnp.asarray(ids)[pair["user" if field.startswith("user") else "item"]]
            for field, ids in fields.items()
        }

    about = {"classes": None, "users": list(catalogue.users), "items": list(items)}
    about["titles"] = [items[name].title for name in trained]
    example = dict.fromkeys(sizes, jax.ShapeDtypeStruct((), jnp.int32))
    _write(folder, model, state, joined, example, {**facts, **about})


def _write(
    folder: Path,
    model: Model,
    state: ServerState,
    inputs_fn: Callable[[PyTree], PyTree],
    example: PyTree,
    about: Mapping[str, Any],
) -> None:
    like, arrays = model.whole(state.params), parameters(model, state)

    def predict(flat: Mapping[str, jax.Array], one: PyTree) -> jax.Array:
        params = trees.map_named(lambda path, x: flat[path or "params"].astype(x.dtype), like)
        stats = trees.map_named(lambda path, x: flat[path].astype(x.dtype), {"stats": state.stats})
        apply_fn = model._replace(frozen=None).bind(stats["stats"])
        found = apply_fn(params, jax.tree.map(lambda x: x[None], inputs_fn(one)))[0]
        found = found.astype(jnp.float32)
        return found.reshape(()) if about["classes"] is None else jax.nn.softmax(found)

    # Mapped over single examples, a model need not be written for a batch of unknown size.
    (size,) = jax.export.symbolic_shape("batch")
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), example)
    try:
        exporter = jax.export.export(jax.jit(jax.vmap(predict, (None, 0))), platforms=_PLATFORMS)
        program = bytes(exporter(arrays, batch).serialize())
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(
            f"jax.export cannot take this model ({error}). --output=F.npz writes its parameters."
        ) from error
    np.savez(stream := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    files = {PROGRAM: program, PARAMS: stream.getvalue()}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    versions = {"version": __version__, "jax_version": jax.__version__}
    whole = {"format": FORMAT, **versions, "sha256": digests, **about}
    outputs.write_folder(folder, files | {ABOUT: json.dumps(whole, indent=1).encode()})
