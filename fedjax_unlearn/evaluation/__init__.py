"""Removal methods side by side, scored against doing nothing and retraining, in memory."""

from fedjax_unlearn.evaluation.comparison import compare

__all__ = ["compare"]
