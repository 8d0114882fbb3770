"""Federated unlearning in JAX: remove a client without retraining, and keep it out."""

__version__ = "0.2.0"
