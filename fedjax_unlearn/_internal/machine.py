"""What computes: the devices, precision and versions, on which a run's bits depend."""

import importlib.metadata
import os
from collections.abc import Mapping
from typing import Any

from fedjax_unlearn import __version__

DETERMINISTIC_GPU = "--xla_gpu_deterministic_ops"


def describe() -> dict[str, Any]:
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


def in_words(found: Mapping[str, Any]) -> str:
    """A description, for people. This loads no JAX."""
    devices = f"{found['num_devices']} × {found['device_kind']}"
    return f"{devices}, {found['precision']} precision, JAX {found['versions']['jax']}"
