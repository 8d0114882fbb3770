"""What a model factory is told about the data."""

from typing import Literal, NamedTuple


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
