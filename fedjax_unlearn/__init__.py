"""Federated unlearning in JAX: remove a client without retraining, and keep it out.

`Federation` trains a model in memory, and `forget` removes clients from that model. `Run` does both
for a run that is stored in a folder. These names and the packages are imported on first use, so
`import fedjax_unlearn` loads neither JAX nor NumPy.

Examples:
    >>> import fedjax_unlearn
    >>> fedjax_unlearn.forget is fedjax_unlearn.unlearning.forget
    True
"""

import importlib

__version__ = "0.2.0"

# The packages are left out, since `from fedjax_unlearn import *` must not need the extras.
__all__ = ["Federation", "Run", "forget"]

_PACKAGE_OF = {"Federation": "federated", "Run": "runs", "forget": "unlearning"}
_PACKAGES = (
    *("audit", "bridge", "cli", "data", "evaluation", "federated", "forest", "kinds", "models"),
    *("ogd", "runs", "selection", "serving", "tables", "unlearning"),
)


def __getattr__(name: str) -> object:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _PACKAGE_OF:
        return getattr(__getattr__(_PACKAGE_OF[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_PACKAGES, *_PACKAGE_OF})
