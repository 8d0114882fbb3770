"""What a transform was built with, carried in its state for `protect` to find."""

import dataclasses
import numbers

import jax

from fedjax_unlearn.ogd.gradients import ApplyFn


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BasisConfig:
    """The arguments of `project` or `project_examples`: a pytree with no leaves."""

    capacity: int
    name: str | None
    apply_fn: ApplyFn | None = dataclasses.field(default=None, hash=False)
    refresh: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.capacity, jax.Array):
            raise TypeError(
                "capacity sets the size of the state, so it must be a Python integer. "
                'Under `optax.inject_hyperparams`, pass `static_args="capacity"`.'
            )
        if not isinstance(self.capacity, numbers.Integral) or self.capacity < 1:
            raise ValueError(f"capacity must be a positive integer, not {self.capacity!r}.")
