"""What a removal method is given, and what it is."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from fedjax_unlearn.federated import Clients, Model, ServerState
from fedjax_unlearn.unlearning.group import Group
from fedjax_unlearn.unlearning.history import Residual
from fedjax_unlearn.unlearning.records import RoundRecord


class Training(NamedTuple):
    """What a method may need to know of how the run trains.

    Attributes:
        initial: The state before round 0.
        batch_size: Examples in a local step.
        clients_per_round: The size of a cohort, or `None` for everyone.
        server_gain: How far a unit of aggregate moves the model in the end; 0 if adaptive.
        server_momentum: The momentum with which it does so.
        round_lr: To first order, a round is one step of gradient descent at this rate. It is
            `None` under an adaptive optimizer.
        lr_decay: Multiplies that rate each round.
    """

    initial: ServerState
    batch_size: int
    clients_per_round: int | None
    server_gain: float
    server_momentum: float
    round_lr: float | None
    lr_decay: float


class Request(NamedTuple):
    """What a method may use to remove some clients, or some of their examples.

    Attributes:
        model: The model that was trained.
        retained: The clients that stay. What they train counts towards the cost.
        leavers: The examples that go, by client, or `None` if they are already erased.
        residuals: One per round, oldest first. It streams from disk, so it can be read once.
        key: Derived from the run's seed and the request's number.
        training: How the run trains.
        records_fn: Streams the stored rounds as they are, with the leavers in them.
        log_fn: Appends a round to the new history of a method that `rebuilds`.
    """

    model: Model
    retained: Group
    leavers: Group | None
    residuals: Iterator[Residual]
    key: jax.Array
    training: Training
    records_fn: Callable[[], Iterator[RoundRecord]]
    log_fn: Callable[[RoundRecord], None]

    def leaving_examples(self) -> Clients:
        """The leavers' examples, for a method that `needs_leavers`."""
        assert self.leavers is not None
        return self.leavers.clients


class Method(NamedTuple):
    """A removal method. A factory makes it, and the factory's arguments are its settings.

    The method only moves the parameters. Its move is then projected off earlier guards, noise is
    added if asked for, statistics are estimated again and the server's optimizer is reset.

    Attributes:
        remove_fn: `(state, request) -> (state, info)`. `info` holds numbers for the ledger, of
            which `example_gradients` and `messages` (vectors sent) count towards the cost.
        guard: The guard that follows the removal by default.
        history: The rounds that it needs: `none`, the `last`, those since the leavers `joined`,
            `all`, or all in `full`, with every client's update.
        needs_leavers: Whether it reads the leavers' examples.
        rebuilds: Whether it trains again from round 0, and logs a history of its own.
        resets_rows: Whether table rows that no retained client touches go back to their start.
        keeps_state: Whether statistics and the server's optimizer stay as they are, which only a
            control that does nothing should ask for.
    """

    remove_fn: Callable[[ServerState, Request], tuple[ServerState, dict[str, float]]]
    guard: str = "none"
    history: str = "none"
    needs_leavers: bool = False
    rebuilds: bool = False
    resets_rows: bool = False
    keeps_state: bool = False
