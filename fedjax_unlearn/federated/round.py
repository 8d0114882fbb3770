"""One round of FedAvg, as a pure function of state and data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from fedjax_unlearn import trees
from fedjax_unlearn.federated import aggregation, bases, placement, schedule
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.cohort import CohortResult, CohortTrainer, Seats
from fedjax_unlearn.federated.local import Broadcast, LocalTrainer
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.trees import PyTree

WEIGHTINGS = ("uniform", "examples")


class ServerState(NamedTuple):
    """All that is carried from round to round.

    Attributes:
        params: The global model.
        stats: Its running statistics, which are averaged and never optimised.
        opt_state: The server optimizer's state.
        client_bases: The OGD bases of the client optimizer, whose other state starts afresh.
        seed: With `round` and a client's id, the source of all randomness.
        round: The number of rounds done.
    """

    params: PyTree
    stats: PyTree
    opt_state: optax.OptState
    client_bases: list[PyTree]
    seed: Any
    round: Any


class RoundInfo(NamedTuple):
    """What a round reports.

    Attributes:
        cohort: `[seats]`, the index of each client that trained, or -1 for an empty seat.
        seats: Each one's weight, update norm and loss.
        totals: The sums behind the aggregate, before the server optimizer.
    """

    cohort: jax.Array
    seats: Seats
    totals: Totals

    @property
    def left_out(self) -> jax.Array:
        """`[seats]`, true for a client whose update was not finite."""
        return (self.cohort != schedule.NOBODY) & (self.seats.weights == 0)


class Algorithm(NamedTuple):
    """A federated algorithm as pure functions: jit them, scan them, or vmap them over seeds.

    Attributes:
        init: `seed -> state`.
        step: `(state, clients) -> (state, info)`, one round.
        train_cohort: `(state, clients, cohort, work=None) -> result`, the clients' half of a round
            for a cohort of your choice, with that share of their usual steps. Replay uses it to
            recompute a leaver's updates.
    """

    init: Callable[[Any], ServerState]
    step: Callable[[ServerState, Clients], tuple[ServerState, RoundInfo]]
    train_cohort: Callable[..., CohortResult]


def fed_avg(
    model: Model,
    *,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    batch_size: int,
    local_epochs: int = 1,
    clients_per_round: int | None = None,
    weighting: str = "examples",
    client_lr_decay: float = 1.0,
    table_lr: float | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    keep_updates: bool = False,
) -> Algorithm:
    """Federated averaging, with any optax optimizer on the clients and on the server.

    A client whose update is not finite is left out of that round and shows in `info.left_out`.
    A client without examples is never sampled, and a round without updates changes only `round`.
    `ogd.protect(state, directions)` finds a basis in either optimizer.

    Args:
        model: What to train.
        client_optimizer: Starts afresh for each client in each round.
        server_optimizer: Gets the negated aggregate as its gradient. The default is SGD at 1.
        batch_size: A batch's loss is the mean over its real examples; the last may be partial.
        local_epochs: Passes over a client's examples in one round.
        clients_per_round: The size of a cohort. By default everyone takes part.
        weighting: Whether clients count by their `examples` or are `uniform`.
        client_lr_decay: Local steps of round t are scaled by this to the power t.
        table_lr: If given, plain SGD at this rate trains the model's tables on the rows of each
            batch alone, and `client_optimizer` trains the rest. This is much faster.
        chunk_size: Clients trained side by side on one device. Chosen for you by default.
        mesh: The devices that share a cohort, from `client_mesh`. The default is all of them.
        keep_updates: Whether `info.seats` holds each client's update.

    Examples:
        >>> from fedjax_unlearn import federated
        >>> line = Model(lambda key: jnp.zeros(1), lambda w, x: x @ w, federated.squared_error)
        >>> clients = federated.pack_clients({"a": (jnp.ones((4, 1)), jnp.full(4, 2.0))})
        >>> algorithm = fed_avg(line, client_optimizer=optax.sgd(0.25), batch_size=4)
        >>> state, info = jax.jit(algorithm.step)(algorithm.init(seed=0), clients)
        >>> state.params.tolist()
        [1.0]
    """
    if weighting not in WEIGHTINGS:
        raise ValueError(f"weighting is {weighting!r}; use one of {WEIGHTINGS}.")
    counts = {"batch_size": batch_size, "local_epochs": local_epochs}
    counts |= {"clients_per_round": clients_per_round, "chunk_size": chunk_size}  # type: ignore[dict-item]
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} is {count}; it must be at least 1.")
    if len({table.field for table in model.tables}) < len(model.tables):
        raise ValueError("Two tables are indexed by one field; give each a field of its own.")

    server = optax.sgd(1.0) if server_optimizer is None else server_optimizer
    optimizer = optax.with_extra_args_support(client_optimizer)
    local = LocalTrainer(model, optimizer, batch_size, local_epochs, client_lr_decay, table_lr)
    mesh = placement.client_mesh() if mesh is None else mesh
    trainer = CohortTrainer(local, weighting, chunk_size, mesh, keep_updates)

    def init(seed: Any) -> ServerState:
        seed = jnp.asarray(seed, jnp.uint32)
        key = jax.random.key(seed, impl="threefry2x32")
        params = model.init_fn(key)
        stats = None if model.init_stats_fn is None else model.init_stats_fn(key)
        # A weakly typed leaf would change its type in the first round, and compile it twice.
        params, stats = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), (params, stats))
        if missing := {table.path for table in model.tables} - set(trees.flatten(params)):
            raise ValueError(f"The model's parameters have no table at {sorted(missing)}.")
        client_bases = bases.only_bases(local.init_optimizer(params))
        return ServerState(params, stats, server.init(params), client_bases, seed, jnp.int32(0))

    def train_cohort(
        state: ServerState, clients: Clients, cohort: jax.Array, work: Any = None
    ) -> CohortResult:
        sent = Broadcast(
            state.params, state.stats, state.client_bases, state.seed, state.round, work
        )
        return trainer.train(*jax.tree.map(jnp.asarray, (sent, clients, cohort)))

    def step(state: ServerState, clients: Clients) -> tuple[ServerState, RoundInfo]:
        clients = jax.tree.map(jnp.asarray, clients)
        cohort = schedule.choose_cohort(clients, state.seed, state.round, clients_per_round)
        totals, stats_sum, seats = train_cohort(state, clients, cohort)

        mean = aggregation.aggregate(totals, model.tables)
        grads = jax.tree.map(lambda m, p: -m.astype(p.dtype), mean, state.params)
        updates, opt_state = server.update(grads, state.opt_state, state.params)
        stats = jax.tree.map(
            lambda total, old: (total / totals.weight).astype(old.dtype), stats_sum, state.stats
        )
        params = optax.apply_updates(state.params, updates)
        new = state._replace(params=params, stats=stats, opt_state=opt_state)
        new = trees.select(totals.weight > 0, new, state)
        return new._replace(round=state.round + 1), RoundInfo(cohort, seats, totals)

    return Algorithm(init, step, train_cohort)
