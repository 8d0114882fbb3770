"""Federated averaging: a `Federation` that trains and keeps a `History`, and its compiled round.

```
Timeline → cohort → Backend (selector, local steps, update transform) → Aggregator
         → server optimizer → guard
```
"""

from fedjax_unlearn._internal.tasks import cross_entropy, squared_error
from fedjax_unlearn.federated.aggregation import Aggregator
from fedjax_unlearn.federated.backend import Backend, Remote
from fedjax_unlearn.federated.clients import Clients, pack_clients
from fedjax_unlearn.federated.federation import Federation
from fedjax_unlearn.federated.history import History
from fedjax_unlearn.federated.model import Model, Table, freeze
from fedjax_unlearn.federated.optimizers import proximal
from fedjax_unlearn.federated.placement import client_mesh
from fedjax_unlearn.federated.robust import krum, median, trimmed_mean
from fedjax_unlearn.federated.round import Algorithm, RoundInfo, fed_avg
from fedjax_unlearn.federated.selector import Selector
from fedjax_unlearn.federated.state import ServerState
from fedjax_unlearn.federated.timeline import Timeline

__all__ = [
    "Aggregator",
    "Algorithm",
    "Backend",
    "Clients",
    "Federation",
    "History",
    "Model",
    "Remote",
    "RoundInfo",
    "Selector",
    "ServerState",
    "Table",
    "Timeline",
    "client_mesh",
    "cross_entropy",
    "fed_avg",
    "freeze",
    "krum",
    "median",
    "pack_clients",
    "proximal",
    "squared_error",
    "trimmed_mean",
]
