"""A run on disk, and all that can be done with it. Importing this loads no JAX."""

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.runs.run import Run

__all__ = ["InputError", "Run"]
