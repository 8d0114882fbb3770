"""Orthogonal gradient descent (Farajtabar et al., 2020) for any optax optimizer.

`project` and `project_examples` are transforms that take a protected span out of each
update: the first stores an orthonormal basis, the second works from examples. `protect`
and `protect_examples` add to the span, wherever it sits in an optimizer's state.
`protect_nnx` does so for an NNX module, which may have Dropout and BatchNorm.
"""

from fedjax_unlearn.ogd.gradients import VARIANTS, output_gradients
from fedjax_unlearn.ogd.one_shot import project_off
from fedjax_unlearn.ogd.packing import pack, unpack
from fedjax_unlearn.ogd.protection import (
    clear,
    info,
    is_basis,
    protect,
    protect_examples,
    protect_nnx,
)
from fedjax_unlearn.ogd.stored import project
from fedjax_unlearn.ogd.unstored import project_examples

__all__ = [
    "VARIANTS",
    "clear",
    "info",
    "is_basis",
    "output_gradients",
    "pack",
    "project",
    "project_examples",
    "project_off",
    "protect",
    "protect_examples",
    "protect_nnx",
    "unpack",
]
