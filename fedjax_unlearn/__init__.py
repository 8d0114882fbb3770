"""Federated unlearning in JAX: remove a client without retraining, and keep it out."""
