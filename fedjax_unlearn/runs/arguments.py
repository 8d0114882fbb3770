"""How `Run` takes its arguments: objects in place of names, moved data, and files to write."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.runs.config import IN_MEMORY
from fedjax_unlearn.runs.storage.store import Store

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def in_flags(server_optimizer: str = "") -> Iterator[None]:
    """Rewords the library's errors, which name keywords in backticks, to name flags.

    Args:
        server_optimizer: The run's value of that flag, which some messages show.
    """
    try:
        yield
    except InputError as error:
        error.args = (error.in_flags(server_optimizer=server_optimizer),)
        error.about = ()
        raise


def take_objects(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that are objects, and leaves `IN_MEMORY` in their place.

    Args:
        options: A call's options, which are changed in place.
    """
    objects = {
        key: options[key]
        for key in ("dataset", "model", "init_from", "public_dataset")
        if not isinstance(options.get(key), str | os.PathLike | None)
    }
    options.update(dict.fromkeys(objects, IN_MEMORY))
    if "model" in objects:
        from fedjax_unlearn.models import registry

        objects["model"] = registry.as_factory(objects["model"])
    return objects


def take_locations(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the options that say where the data is, and returns those that are set.

    Args:
        options: A call's options, which are changed in place.
    """
    locations = {key: options.pop(key, None) for key in ("dataset", "data_dir")}
    return {key: value for key, value in locations.items() if value is not None}


def checked_output(store: Store, output: PathLike, *read: PathLike | None) -> Path:
    """Gives the path to write, unless it is among the run's files, its data or a call's inputs.

    Args:
        store: The run's folder.
        output: The value of `--output`.
        *read: The other files that the call reads.
    """
    from fedjax_unlearn._internal import outputs  # It loads NumPy, which `status` does without.

    dataset = store.manifest().config.data.dataset
    path = outputs.apart_from(output, dataset, *read)
    if path.suffix.lower() in (".csv", ".npz") and path.resolve().parent == Path(dataset):
        raise InputError(f"--output would put {output} among the data. Name another folder.")
    if store.reserves(path) or path.resolve() == store.folder.resolve():
        raise InputError(f"--output would put {output} among the run's files. Name another.")
    return path
