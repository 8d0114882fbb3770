"""Unlearning for clients that we do not run: record any training loop, and remove clients from it.

`Recorder` keeps the same history as the simulator, in a folder, and serves a request with the same
methods. `flower` attaches a recorder to a Flower strategy. Names are imported on first use, so that
a Flower client, a receipt and a purge load no JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedjax_unlearn.bridge.recorder import Recorder
    from fedjax_unlearn.bridge.requests import Cost, Removal

__all__ = ["Cost", "Recorder", "Removal"]

_MODULE_OF = {"Cost": "requests", "Recorder": "recorder", "Removal": "requests"}


def __getattr__(name: str) -> object:
    if name == "flower":
        return importlib.import_module(f"{__name__}.flower")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
