"""Removal of clients from a trained model: the methods, and the transforms they are made of."""

from fedjax_unlearn.unlearning.history import Residual
from fedjax_unlearn.unlearning.protocol import Method, Request
from fedjax_unlearn.unlearning.transforms import correction, gaussian_sigma, noise

__all__ = ["Method", "Request", "Residual", "correction", "gaussian_sigma", "noise"]
