"""The built-in networks, and the way from a Flax module or a factory to a `federated.Model`."""

from fedjax_unlearn.models.adapters import ModelSpec, as_model
from fedjax_unlearn.models.convolutions import convolve
from fedjax_unlearn.models.networks import MLP, LeNet, ResNet18

__all__ = ["MLP", "LeNet", "ModelSpec", "ResNet18", "as_model", "convolve"]
