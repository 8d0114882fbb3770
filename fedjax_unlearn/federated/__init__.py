"""Federated averaging as one compiled round.

```
cohort → selector → local steps with the client optimizer → aggregate → server optimizer
```
"""

from fedjax_unlearn.federated.clients import Clients, pack_clients
from fedjax_unlearn.federated.model import Model, Table, cross_entropy, squared_error
from fedjax_unlearn.federated.placement import client_mesh
from fedjax_unlearn.federated.proximal import proximal
from fedjax_unlearn.federated.round import Algorithm, RoundInfo, ServerState, fed_avg
from fedjax_unlearn.federated.selector import Selector

__all__ = [
    "Algorithm",
    "Clients",
    "Model",
    "RoundInfo",
    "Selector",
    "ServerState",
    "Table",
    "client_mesh",
    "cross_entropy",
    "fed_avg",
    "pack_clients",
    "proximal",
    "squared_error",
]
