"""Reads files as data sets, and shares their rows out among clients. Importing this loads no JAX.

What is fitted to each kind of data, and the model that takes it, are in `kinds`.
"""

from fedjax_unlearn.data.dataset import Dataset, Examples
from fedjax_unlearn.data.images import read_digits, read_mnist

__all__ = ["Dataset", "Examples", "read_digits", "read_mnist"]
