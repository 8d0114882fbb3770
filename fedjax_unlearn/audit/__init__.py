"""Evidence of forgetting, from models' outputs alone: measures, attacks, verdicts and reports.

`judge` takes NumPy arrays from any framework. Nothing here loads JAX.
"""

from typing import TYPE_CHECKING, Any

from fedjax_unlearn.audit.result import Audit, Judgement

if TYPE_CHECKING:
    from fedjax_unlearn.audit.arrays import judge

__all__ = ["Audit", "Judgement", "judge"]


def __getattr__(name: str) -> Any:
    """Imports `judge` when it is first used, since `status` and `receipt` do without NumPy."""
    if name != "judge":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fedjax_unlearn.audit.arrays import judge

    return judge
