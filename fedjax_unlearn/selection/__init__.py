"""Which examples a client trains on: FLRD and its baselines, for `fed_avg(selector=...)`.

`flrd_published` is the FLRD paper's selector. `flrd` is ours: the paper's setting, another rule.
"""

from fedjax_unlearn.selection.baselines import oracle, random, small_loss
from fedjax_unlearn.selection.posterior import flrd
from fedjax_unlearn.selection.published import flrd_published
from fedjax_unlearn.selection.registry import compose

__all__ = ["compose", "flrd", "flrd_published", "oracle", "random", "small_loss"]
