"""Writes a model as a folder: its parameters, a description, and a `jax.export` program."""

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
from fedjax_unlearn.federated import Model, ServerState
from fedjax_unlearn.kinds.encoder import Served

FORMAT = 1
ABOUT = "model.json"
PARAMS = "params.npz"
PROGRAM = "program.jaxexport"
_PLATFORMS = ("cpu", "cuda", "tpu")


def parameters(
    model: Model, state: ServerState, adapters_only: bool = False
) -> dict[str, np.ndarray]:
    """Gives one array for each leaf, keyed by path. Statistics, if any, are under `stats/`.

    Args:
        model: The model.
        state: The training state.
        adapters_only: Whether to leave out all but the LoRA adapters.
    """
    leaves = trees.flatten(model.whole(state.params)) | trees.flatten({"stats": state.stats})
    leaves = {path: x for path, x in leaves.items() if "/lora_" in path or not adapters_only}
    return {path or "params": leaf for path, leaf in trees.widen(jax.device_get(leaves)).items()}


def write(
    folder: Path,
    served: Served,
    inputs_fn: Callable[[PyTree], PyTree],
    example: PyTree,
    about: Mapping[str, Any],
) -> None:
    """Writes the folder that `serving.Exported` reads.

    Args:
        folder: Where to write. An earlier export there is replaced.
        served: The trained model.
        inputs_fn: Converts one example of the program's inputs to the model's, in JAX.
        example: The shape and type of such an example, as a tree of `jax.ShapeDtypeStruct`.
        about: What the kind needs to predict again, with the `classes` or `None`.
    """
    model, state = served.model, served.state
    like = model.whole(state.params)
    arrays = parameters(model, state)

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
    stream = io.BytesIO()
    np.savez(stream, **arrays)  # type: ignore[arg-type]
    files = {PROGRAM: program, PARAMS: stream.getvalue()}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    versions = {"version": __version__, "jax_version": jax.__version__}
    whole = {"format": FORMAT, **versions, "sha256": digests, "reading": served.reading, **about}
    outputs.write_folder(folder, files | {ABOUT: json.dumps(whole, indent=1).encode()})
