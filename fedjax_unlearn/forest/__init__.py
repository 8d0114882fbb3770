"""DaRE forests, where deleting rows gives the same bits as refitting. NumPy and Numba; no JAX."""

from fedjax_unlearn.forest.estimator import DareForestClassifier

__all__ = ["DareForestClassifier"]
