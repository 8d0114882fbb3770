"""Predictions from an exported folder, with neither the run nor its data."""

from fedjax_unlearn.serving.exported import Exported

__all__ = ["Exported"]
