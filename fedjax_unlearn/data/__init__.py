"""Data sets: readers, downloads, partitions, encoders and planted backdoors. Loads no JAX."""

from fedjax_unlearn.data.images import read_digits, read_mnist

__all__ = ["read_digits", "read_mnist"]
