"""One round of FedAvg, as a pure function of state and data."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import aggregation, controls, optimizers, placement, privacy, schedule
from fedjax_unlearn.federated.aggregation import Aggregator, Totals
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.cohort import CohortResult, CohortTrainer, Slots
from fedjax_unlearn.federated.local import Broadcast, LocalTrainer
from fedjax_unlearn.federated.model import Model, check_labels
from fedjax_unlearn.federated.selector import Selector
from fedjax_unlearn.federated.state import ServerState
from fedjax_unlearn.federated.subsets import SubsetTrainer

WEIGHTINGS = ("uniform", "examples")
FED_AVG = optax.sgd(1.0)
"""The server optimizer that adds the aggregate to the model."""


class RoundInfo(NamedTuple):
    """What a round reports.

    Attributes:
        cohort: `[slots]`, the index of each client that trained, or -1 for an empty slot.
        slots: For each slot, its client's weight, update norm and loss.
        totals: The sums behind the aggregate, before the server optimizer. Under another rule than
            the mean, they are the aggregate times the cohort's weight.
        keep: `[rows]`, whether each example of the cohort was trained on; `None` if all were.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> federation, state, _ = samples.trained()
        >>> info = next(federation.rounds(state, until=11, keep_updates=True)).info
        >>> federation.ids[info.cohort[info.slots.losses.argmax()]]  # The client that fits worst.
        'C1'
    """

    cohort: jax.Array
    slots: Slots
    totals: Totals
    keep: Any = None

    @property
    def left_out(self) -> jax.Array:
        """`[slots]`, true for a client whose update was not finite."""
        unused = (self.cohort != schedule.NOBODY) & (self.slots.weights == 0)
        return unused if self.slots.num_kept is None else unused & (self.slots.num_kept > 0)


class Algorithm(NamedTuple):
    """A federated algorithm as pure functions: jit them, scan them, or vmap them over seeds.

    Attributes:
        init: `(seed, clients=None) -> state`. A selector's states need the clients.
        step: `(state, clients, data=None) -> (state, info)`, one round. `data` replaces
            `selector.data`, which is otherwise a constant of the compiled program. A private round
            needs `secret=`, two random `uint32` that nobody learns. With `keep_updates`,
            `totals_fn=` may turn `(params, info.slots)` into other totals for the server to apply.
        train_cohort: `(state, clients, cohort, work=None, starts=None) -> result`, the clients'
            half of a round for a cohort of your choice. `work` is the share of their usual steps,
            and `starts` has `[slots, ...]` parameters for them to start from. It honours
            `clients.keep` and calls no selector.
        scores: `(state, clients, data=None) -> [rows]`, the probability that each example is
            trained on if its client takes part in the next round. It is 0 for padding.

    Examples:
        >>> from fedjax_unlearn import federated
        >>> line = Model(lambda key: jnp.zeros(1), lambda w, x: x @ w, federated.squared_error)
        >>> clients = federated.pack_clients({"a": (jnp.ones((4, 1)), jnp.full(4, 2.0))})
        >>> init, step, *_ = fed_avg(line, client_optimizer=optax.sgd(0.25), batch_size=4)
        >>> state, infos = jax.lax.scan(lambda state, _: step(state, clients), init(0), length=3)
        >>> infos.slots.losses[:, 0].tolist()
        [4.0, 1.0, 0.25]
    """

    init: Callable[..., ServerState]
    step: Callable[..., tuple[ServerState, RoundInfo]]
    train_cohort: Callable[..., CohortResult]
    scores: Callable[..., jax.Array]


class Recipe(NamedTuple):
    """The keywords of `fed_avg`. Equal recipes share their compiled programs."""

    client_optimizer: optax.GradientTransformation
    server_optimizer: optax.GradientTransformation
    batch_size: int
    local_epochs: int = 1
    clients_per_round: int | None = None
    weighting: str = "examples"
    client_lr_decay: float = 1.0
    table_lr: float | None = None
    chunk_size: int | None = None
    mesh: Mesh | None = None
    update_transform: optax.GradientTransformation | None = None
    keep_updates: bool = False
    selector: Selector | None = None
    client_lr_schedule: optax.Schedule | None = None
    clip_norm: float | None = None
    noise_multiplier: float = 0.0
    aggregator: Any = None
    scaffold: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether a round is the weighted mean of updates that depend on the model alone."""
        return self.aggregator is None and not self.scaffold

    def algorithm(self, model: Model) -> Algorithm:
        """The round that these keywords describe.

        Args:
            model: The model. Pass it as an argument of the compiled function, so that its arrays
                are not compiled in.
        """
        return fed_avg(model, **self._asdict())


def fed_avg(
    model: Model,
    *,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    batch_size: int,
    local_epochs: int = 1,
    clients_per_round: int | None = None,
    weighting: str | None = None,
    client_lr_decay: float = 1.0,
    table_lr: float | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    keep_updates: bool = False,
    selector: Selector | None = None,
    update_transform: optax.GradientTransformation | None = None,
    client_lr_schedule: optax.Schedule | None = None,
    clip_norm: float | None = None,
    noise_multiplier: float = 0.0,
    aggregator: Aggregator | Callable[[PyTree, Any], PyTree] | None = None,
    scaffold: bool = False,
) -> Algorithm:
    """Federated averaging, with any optax optimizer on the clients and on the server.

    A client whose update is not finite is left out of that round and shows in `info.left_out`.
    A client without examples is never sampled, and a round without updates changes only `round`
    and the selectors. A client that keeps no example has no weight, and is not `left_out`.
    `ogd.protect(state, directions)` finds a basis in either optimizer.

    Args:
        model: What to train.
        client_optimizer: Starts afresh for each client in each round.
        server_optimizer: Gets the negated aggregate as its gradient. The default is SGD at 1.
        batch_size: A batch's loss is the mean over its real examples; the last may be partial.
        local_epochs: Passes over a client's examples in one round.
        clients_per_round: The size of a cohort. By default everyone takes part.
        weighting: Whether clients count by their `examples` or are `uniform`. The default is
            the first, except with noise.
        client_lr_decay: Local steps of round t are scaled by this to the power t.
        table_lr: If given, plain SGD at this rate trains the model's tables on the rows of each
            batch alone, and `client_optimizer` trains the rest. This is much faster.
        chunk_size: Clients trained side by side on one device. Chosen for you by default.
        mesh: The devices that share a cohort, from `client_mesh`. The default is all of them.
        keep_updates: Whether `info.slots` holds each client's update.
        selector: Picks the examples that each client trains on, among those that `clients.keep`
            allows. The others are masked out of their batches, and an empty batch is no step.
        update_transform: Applied to each client's update before it is aggregated, with a fresh
            state.
        client_lr_schedule: `round -> factor` for that round's local steps, such as
            `optax.cosine_decay_schedule(1.0, rounds)`. The server's goes in its optimizer.
        clip_norm: The largest norm of an update, after any `update_transform`.
        noise_multiplier: Above 0, this is DP-FedAvg, with noise of so many `clip_norm` on the sum.
            `info` is from before the noise, and is not private.
        aggregator: In place of the weighted mean: an `Aggregator`, or any function of the
            `[slots, ...]` updates and their `[slots]` weights. An empty slot has a weight of 0.
        scaffold: Whether to correct the clients' drift as SCAFFOLD does. The control variates are
            kept in `state.selectors`, so `init` needs the clients.

    Examples:
        >>> from fedjax_unlearn import federated
        >>> line = Model(lambda key: jnp.zeros(1), lambda w, x: x @ w, federated.squared_error)
        >>> clients = federated.pack_clients({"a": (jnp.ones((4, 1)), jnp.full(4, 2.0))})
        >>> algorithm = fed_avg(line, client_optimizer=optax.sgd(0.25), batch_size=4)
        >>> state, info = jax.jit(algorithm.step)(algorithm.init(seed=0), clients)
        >>> state.params.tolist()
        [1.0]
    """
    weighting = weighting or default_weighting(noise_multiplier)
    if weighting not in WEIGHTINGS:
        raise ValueError(f"weighting is {weighting!r}; use one of {WEIGHTINGS}.")
    counts = {
        "batch_size": batch_size,
        "local_epochs": local_epochs,
        "clients_per_round": clients_per_round,
        "chunk_size": chunk_size,
    }
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} is {count}; it must be at least 1.")
    if len({table.field for table in model.tables}) < len(model.tables):
        raise ValueError("Two tables are indexed by one field; give each a field of its own.")
    if not (clip_norm is None or 0 < clip_norm < math.inf) or not 0 <= noise_multiplier < math.inf:
        raise ValueError("clip_norm must be above 0, noise_multiplier 0 or more, and both finite.")
    rule = aggregation.as_aggregator(aggregator)
    if rule.without_each_fn and model.tables:
        raise InputError(
            "A robust `aggregator` would drop every embedding row that few clients train.",
            ["aggregator"],
        )
    if scaffold:
        controls.require_possible(model, selector, noise_multiplier)
    if noise_multiplier:
        privacy.require_accountable(model, clip_norm, weighting, selector, rule is aggregation.MEAN)
        rule = privacy.private_mean(noise_multiplier * (clip_norm or 0))
    if clip_norm is not None:
        clip = optax.clip_by_global_norm(clip_norm)
        update_transform = optax.chain(update_transform or optax.identity(), clip)

    server = FED_AVG if server_optimizer is None else server_optimizer
    optimizer = optax.with_extra_args_support(client_optimizer)
    rate = optimizers.round_factor(client_lr_decay, client_lr_schedule)
    local = LocalTrainer(model, optimizer, batch_size, local_epochs, rate, table_lr)
    mesh = placement.client_mesh() if mesh is None else mesh
    needs_each = keep_updates or not rule.is_linear
    trainer = CohortTrainer(local, weighting, chunk_size, mesh, needs_each, update_transform)
    subsets = None if selector is None else SubsetTrainer(selector, trainer)

    def init(seed: Any, clients: Clients | None = None) -> ServerState:
        seed = jnp.asarray(seed, jnp.uint32)
        key = jax.random.key(seed, impl="threefry2x32")
        params = model.init_fn(key)
        stats = None if model.init_stats_fn is None else model.init_stats_fn(key)
        # A weakly typed leaf would change its type in the first round, and compile it twice.
        params, stats = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), (params, stats))
        missing = {table.path for table in model.tables} - set(trees.flatten(params))
        if missing:
            raise ValueError(f"The model's parameters have no table at {sorted(missing)}.")
        client_state = local.init_optimizer(params)
        optimizers.check_client_optimizer(client_state)
        if clients is not None:
            check_labels(model, params, stats, clients)
        client_bases = optimizers.only_bases(client_state)
        state = ServerState(params, stats, server.init(params), client_bases, seed, jnp.int32(0))
        if scaffold and clients is not None:
            return state._replace(selectors=controls.init(params, clients))
        if subsets is None or clients is None:
            return state
        return state._replace(selectors=subsets.init(_broadcast(state), _checked(clients)))

    def train_cohort(
        state: ServerState,
        clients: Clients,
        cohort: jax.Array,
        work: Any = None,
        starts: PyTree = None,
    ) -> CohortResult:
        sent = _broadcast(state, work)._replace(starts=jax.tree.map(jnp.asarray, starts))
        return trainer.train(sent, _checked(clients), jnp.asarray(cohort))

    def scores(state: ServerState, clients: Clients, data: PyTree = None) -> jax.Array:
        if subsets is None:
            everything = SubsetTrainer(Selector(lambda *_: jnp.float32(1)), trainer)
            return everything.scores(_broadcast(state), _checked(clients), None)
        return subsets.scores(_broadcast(state, data=data), _checked(clients), state.selectors)

    def step(
        state: ServerState,
        clients: Clients,
        data: PyTree = None,
        *,
        secret: Any = None,
        totals_fn: Callable[[PyTree, Slots], Totals] | None = None,
    ) -> tuple[ServerState, RoundInfo]:
        clients = _checked(clients)
        if not noise_multiplier:
            cohort = schedule.choose_cohort(clients, state.seed, state.round, clients_per_round)
        elif secret is None:
            raise ValueError("A private round needs `secret`: two random uint32, not the seed.")
        else:
            cohort = privacy.choose_cohort(clients, secret, state.round, clients_per_round)
        keep = clients.keep
        if scaffold:
            result, own = controls.train(
                trainer, _broadcast(state), clients, cohort, state.selectors, data
            )
            state = state._replace(selectors=own)
        elif subsets is None:
            result = train_cohort(state, clients, cohort)
        else:
            result, keep, selectors = subsets.train(
                _broadcast(state, data=data), clients, cohort, state.selectors
            )
            state = state._replace(selectors=selectors)
        totals, stats_sum, slots = result

        applied = totals if totals_fn is None else totals_fn(state.params, slots)
        key = privacy.noise_key(secret, state.round) if noise_multiplier else None
        num_drawn = (cohort != schedule.NOBODY).sum()
        tables = tuple(model.tables)
        given = aggregation.Updates(applied, slots.weights, slots.updates, tables, num_drawn, key)
        aggregate = rule.aggregate_fn(given)
        if aggregator is not None and rule is not aggregation.MEAN:
            totals, effective = aggregation.as_mean(rule, given, aggregate)
            slots = slots._replace(effective=effective)
        params, opt_state = server_step(server, state.params, state.opt_state, aggregate)
        if not keep_updates:
            slots = slots.without_updates()
        stats = jax.tree.map(
            lambda total, old: (total / totals.weight).astype(old.dtype), stats_sum, state.stats
        )
        new = state._replace(params=params, stats=stats, opt_state=opt_state)
        new = new if noise_multiplier else trees.select(totals.weight > 0, new, state)
        return new._replace(round=state.round + 1), RoundInfo(cohort, slots, totals, keep)

    return Algorithm(init, step, train_cohort, scores)


@functools.partial(jax.jit, static_argnums=0)
def aggregated(
    aggregator: Any, parts: Sequence[tuple[Totals, Slots]], num_drawn: Any
) -> tuple[Totals, Slots]:
    """Applies another rule than the mean outside the compiled round, as a history keeps it.

    Args:
        aggregator: As for `fed_avg`.
        parts: The totals and the slots of each part of a cohort.
        num_drawn: How many clients were sampled.
    """
    rule = aggregation.as_aggregator(aggregator)
    totals = functools.reduce(optax.tree.add, (own for own, _ in parts))
    slots = jax.tree.map(lambda *own: jnp.concatenate(own), *(own for _, own in parts))
    given = aggregation.Updates(totals, slots.weights, slots.updates, num_drawn=num_drawn)
    totals, effective = aggregation.as_mean(rule, given, rule.aggregate_fn(given))
    return totals, slots._replace(effective=effective)


def default_weighting(noise_multiplier: float) -> str:
    """`examples`, or `uniform` in private training, which cannot weigh a client by its size.

    Args:
        noise_multiplier: As for `fed_avg`.
    """
    return "uniform" if noise_multiplier else "examples"


@functools.partial(jax.jit, static_argnums=0)
def server_step(
    server: optax.GradientTransformation, params: PyTree, opt_state: PyTree, aggregate: PyTree
) -> tuple[PyTree, optax.OptState]:
    """The server's half of a round: its optimizer takes the negated aggregate as a gradient.

    Args:
        server: The server optimizer.
        params: The model's parameters.
        opt_state: The server optimizer's state.
        aggregate: The cohort's combined update, a tree like the parameters.

    Returns:
        The new parameters, and the optimizer's new state.
    """
    grads = jax.tree.map(lambda mean, p: -mean.astype(p.dtype), aggregate, params)
    updates, opt_state = server.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def _broadcast(state: ServerState, work: Any = None, data: PyTree = None) -> Broadcast:
    sent = Broadcast(state.params, state.stats, state.client_bases, state.seed, state.round, work)
    return jax.tree.map(jnp.asarray, sent._replace(data=data))


def _checked(clients: Clients) -> Clients:
    """The clients as JAX arrays. It refuses a short `keep`, which JAX would index past its end."""
    clients = jax.tree.map(jnp.asarray, clients)
    keep, num_rows = clients.keep, len(clients.labels)
    if keep is not None and (keep.shape, keep.dtype) != ((num_rows,), bool):
        raise ValueError(
            f"clients.keep is {keep.dtype}{list(keep.shape)}; it must be bool[{num_rows}], one bit "
            "for each packed row, padding included."
        )
    return clients
