# What `__init__.py` imports on first use, for type checkers and editors.
from typing import TYPE_CHECKING

# The guard makes mypy check the packages in the order of their own imports.
if TYPE_CHECKING:
    from fedjax_unlearn import audit as audit
    from fedjax_unlearn import bridge as bridge
    from fedjax_unlearn import cli as cli
    from fedjax_unlearn import data as data
    from fedjax_unlearn import evaluation as evaluation
    from fedjax_unlearn import federated as federated
    from fedjax_unlearn import forest as forest
    from fedjax_unlearn import kinds as kinds
    from fedjax_unlearn import models as models
    from fedjax_unlearn import ogd as ogd
    from fedjax_unlearn import runs as runs
    from fedjax_unlearn import selection as selection
    from fedjax_unlearn import serving as serving
    from fedjax_unlearn import tables as tables
    from fedjax_unlearn import unlearning as unlearning
    from fedjax_unlearn.federated import Federation
    from fedjax_unlearn.runs import Run
    from fedjax_unlearn.unlearning.forget import forget

__version__: str
__all__ = ["Federation", "Run", "forget"]
