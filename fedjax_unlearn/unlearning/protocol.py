"""What a removal method is given, and what it is."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from fedjax_unlearn.federated import Clients, Model, ServerState
from fedjax_unlearn.unlearning.history import Residual


class Request(NamedTuple):
    """What a method may use to remove some clients.

    Attributes:
        model: The model that was trained.
        retained: The clients that stay.
        leavers: The clients that go, or `None` if their rows are already erased.
        residuals: One per round, oldest first. It streams from disk, so it can be read once.
        key: Derived from the run's seed and the request's number.
    """

    model: Model
    retained: Clients
    leavers: Clients | None
    residuals: Iterator[Residual]
    key: jax.Array


class Method(NamedTuple):
    """A removal method. A factory makes it, and the factory's arguments are its settings.

    The method only moves the parameters. Its move is then projected off earlier guards, noise is
    added if asked for, statistics are estimated again and the server's optimizer is reset.

    Attributes:
        remove_fn: `(state, request) -> (state, info)`. `info` holds numbers for the ledger, of
            which `example_gradients` counts towards the cost.
        guard: The guard that follows the removal by default.
        history: The rounds whose residuals it needs: `none`, those since the leavers `joined`,
            or `all`.
        resets_rows: Whether table rows that no retained client touches go back to their start.
        keeps_state: Whether statistics and the server's optimizer stay as they are, which only a
            control that does nothing should ask for.
    """

    remove_fn: Callable[[ServerState, Request], tuple[ServerState, dict[str, float]]]
    guard: str = "none"
    history: str = "none"
    resets_rows: bool = False
    keeps_state: bool = False
