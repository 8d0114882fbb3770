"""The processes of a job, and the devices and versions that they compute with.

When several processes share a run, all take the same steps, and only process 0 writes. In a single
process, the functions that coordinate them neither communicate nor load JAX.
"""

import importlib.metadata
import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from fedjax_unlearn import __version__
from fedjax_unlearn._internal.errors import InputError

DETERMINISTIC_GPU = "--xla_gpu_deterministic_ops"
_MESSAGE_BYTES = 8192


def are_several() -> bool:
    """Whether this process is one of several, joined by `jax.distributed`."""
    jax = sys.modules.get("jax")
    return jax is not None and jax.distributed.is_initialized() and jax.process_count() > 1


def is_writer() -> bool:
    """Whether this is the process that writes files and logs."""
    return not are_several() or sys.modules["jax"].process_index() == 0


def by_writer(fn: Callable[[], Any]) -> Any:
    """Waits for all processes, and calls a function in the writer alone.

    Args:
        fn: A function without arguments. In a job, its result must fit in 8 KiB of JSON.

    Returns:
        The function's result, in every process. An `InputError` or an `OSError` is likewise raised
        in every process.
    """
    if not are_several():
        return fn()
    import numpy as np
    from jax.experimental import multihost_utils

    any_of(False)
    outcome: dict[str, Any] = {}
    if is_writer():
        try:
            outcome["result"] = fn()
        except (InputError, OSError) as error:
            outcome = {"error": str(error)[:1000], "is_input": isinstance(error, InputError)}
    message = np.frombuffer(json.dumps(outcome).encode().ljust(_MESSAGE_BYTES), np.int32)
    outcome = json.loads(np.asarray(multihost_utils.broadcast_one_to_all(message)).tobytes())
    if "error" in outcome:
        raise (InputError if outcome["is_input"] else OSError)(outcome["error"])
    return outcome["result"]


def any_of(*values: int) -> list[int]:
    """The maximum of each value over all processes, so that all react alike to a signal.

    Args:
        *values: This process's values, each of which fits in 32 bits.
    """
    if not are_several():
        return list(values)
    import numpy as np
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def describe_machine() -> dict[str, Any]:
    """The devices, precision and versions of this job as plain data. A run's bits depend on them.

    The entry `repeats` is false on a GPU that may add numbers in any order, and true otherwise.
    """
    import jax

    device = jax.local_devices()[0]
    flags = [one for one in os.environ.get("XLA_FLAGS", "").split() if DETERMINISTIC_GPU in one]
    is_asked = bool(flags) and not flags[-1].endswith(("=false", "=0"))
    versions = {name: importlib.metadata.version(name) for name in ("jax", "optax", "flax")}
    return {
        "platform": device.platform,
        "device_kind": device.device_kind,
        "num_devices": jax.device_count(),
        "precision": str(jax.config.values["jax_default_matmul_precision"] or "default"),
        "repeats": device.platform != "gpu" or is_asked,
        "versions": versions | {"fedjax_unlearn": __version__},
    }


def arithmetic(machine: Mapping[str, Any]) -> list[str]:
    """The part of a description that decides how numbers are rounded.

    On two machines for which this is equal, a client's update differs only by the order of sums.

    Args:
        machine: A result of `describe_machine`.
    """
    return [machine[key] for key in ("platform", "device_kind", "precision")]


def machine_in_words(machine: Mapping[str, Any]) -> str:
    """One line about a machine, for people. This loads no JAX.

    Args:
        machine: A result of `describe_machine`.
    """
    devices = f"{machine['num_devices']} × {machine['device_kind']}"
    return f"{devices}, {machine['precision']} precision, JAX {machine['versions']['jax']}"
