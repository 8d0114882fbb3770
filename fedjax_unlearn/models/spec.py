"""What a model is told: about the data when it is made, and about its mode when it is called."""

import inspect
from typing import Any, Literal, NamedTuple

# The usual names of the argument that sets a module's mode, and their values in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class ModelSpec(NamedTuple):
    """The argument of a model factory.

    Attributes:
        input_shape: The shape of one example; inputs are `[n, *input_shape]` float32, or
            int32 if the data's are integers and the model takes those.
        num_outputs: The number of classes, or 1 for regression.
        task: `classification`, with logits as outputs, or `regression`.
    """

    input_shape: tuple[int, ...]
    num_outputs: int
    task: Literal["classification", "regression"]


def mode_arguments(module: Any, train: bool) -> dict[str, Any]:
    """The keyword arguments that put a module in training or evaluation mode."""
    names = inspect.signature(module.__call__).parameters
    return {name: value == train for name, value in _MODE_ARGUMENTS.items() if name in names}
