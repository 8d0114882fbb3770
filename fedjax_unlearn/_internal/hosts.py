"""Several processes on one run. All do the same steps, and the first alone writes.

With a single process, which need not have loaded JAX, each function does the obvious thing.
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
    """Waits for all, has the writer call `fn`, and gives all its result (as JSON) or its error."""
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
    """The largest of each value over the processes, so that all act on a clock or signal alike."""
    if not are_several():
        return list(values)
    import numpy as np
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def describe_machine() -> dict[str, Any]:
    """This job's, as plain data. It `repeats` unless a GPU is free to sum in any order."""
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


def arithmetic(found: Mapping[str, Any]) -> list[str]:
    """Where this is equal, a client's update differs by no more than the order of sums."""
    return [found[key] for key in ("platform", "device_kind", "precision")]


def machine_in_words(found: Mapping[str, Any]) -> str:
    """A description, for people. This loads no JAX."""
    devices = f"{found['num_devices']} × {found['device_kind']}"
    return f"{devices}, {found['precision']} precision, JAX {found['versions']['jax']}"
