"""The backend that holds the clients' examples, and trains a cohort as one sharded program."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import placement, privacy, programs, stepping
from fedjax_unlearn.federated import selector as selectors
from fedjax_unlearn.federated.backend import Backend, Report
from fedjax_unlearn.federated.clients import Clients, lay_out, padded_size
from fedjax_unlearn.federated.feed import Feed, Shipment
from fedjax_unlearn.federated.model import Model, check_batches
from fedjax_unlearn.federated.round import FED_AVG, Recipe, RoundInfo
from fedjax_unlearn.federated.schedule import NOBODY, in_slots
from fedjax_unlearn.federated.selector import Selector
from fedjax_unlearn.federated.state import ServerState

# Outside a whole round, so many clients' updates are on the devices at once.
_SLOTS = 8
# Up to this many numbers in a cohort's updates, fetching them beats compiling a second program.
_FEW_NUMBERS = 2**23
_SLOTS_SCORED = 1024
# Beside its gradient's own memory, a client has its parameters, its update and two moments, and
# each step makes new ones.
_COPIES = 8


class Compiled(Backend):
    """Clients whose examples are at hand. A whole round is one program, the server's half included.

    Args:
        ids: The clients' ids, in text order.
        clients: Their packed examples. A subclass that reads them later overrides `load`.
        selector: What picks the examples that a client trains on.
        stream: Whether to send the devices one cohort at a time. By default, if the data is large.
        rounds_per_dispatch: Rounds in one compiled call. It is chosen for the device by default.
    """

    holds_examples = True

    def __init__(
        self,
        ids: Sequence[str],
        clients: Clients | None = None,
        selector: Selector | None = None,
        stream: bool | None = None,
        rounds_per_dispatch: int | None = None,
    ) -> None:
        self.ids = tuple(ids)
        self._given = (clients, selector)
        self._stream = stream
        self._rounds_per_dispatch = rounds_per_dispatch
        self._feeds: dict[Mesh, Feed] = {}

    def load(self) -> tuple[Any, Selector | None]:
        """The packed examples and the selector. It is called once, when they are first needed."""
        return self._given

    @functools.cached_property
    def _loaded(self) -> tuple[Clients, Selector | None]:
        return self.load()

    @property
    def clients(self) -> Clients:
        """The packed clients. Use `Clients.read`, since the examples may still be on disk."""
        return self._loaded[0]

    @property
    def selector(self) -> Selector | None:
        return self._loaded[1]

    def where(self, chosen: np.ndarray) -> "Compiled":
        owners = np.repeat(np.arange(len(self.clients.sizes)), self.clients.sizes)[chosen]
        members, sizes = np.unique(owners, return_counts=True)
        ids = [self.ids[at] for at in members]
        clients = lay_out(ids, sizes, *self.clients.read(np.flatnonzero(chosen)))
        return Compiled(ids, clients, self.selector, self._stream, self._rounds_per_dispatch)

    def rounds(
        self, model: Model, recipe: Recipe, state: ServerState, guard_state: Any, until: int
    ) -> Iterator[Report]:
        feed = self._feed(recipe)
        sizes = self.clients.sizes[: len(self.ids)]
        state, guard_state = placement.agreed((state, guard_state), feed.mesh)
        fixed = stepping.Fixed(model, guard_state, self.selector and self.selector.data)
        check_batches(state.stats, sizes, recipe.batch_size)
        if recipe.noise_multiplier:
            if not sizes.all():
                raise InputError(
                    f"Client '{self.ids[sizes.argmin()]}' has no example to train on. Private "
                    "training counts on drawing from every client, so leave it out."
                )
            fixed = fixed._replace(secret=privacy.new_secret())
        recipe, state = self._with_selectors(model, recipe, state)
        most = self._rounds_per_dispatch
        for after, info, finite in stepping.dispatch(recipe, state, feed, fixed, until, most):
            by_hash = selectors.keep(after.selectors, self.clients)
            yield after._replace(selectors=by_hash), info, finite

    def train_cohort(  # type: ignore[override]
        self,
        model: Model,
        recipe: Recipe,
        state: ServerState,
        cohort: np.ndarray,
        *,
        sizes: np.ndarray,
        keep: np.ndarray | None,
        work: float | None,
        updates: bool,
        starts: PyTree,
    ) -> list[RoundInfo]:
        """Trains a few cohort slots in each compiled call, and waits for none of them.

        Args:
            model: The model.
            recipe: How the federation trains.
            state: The state to start from.
            cohort: The indices of the clients that train.
            sizes: `[clients]`. Each client trains on only so many of its first examples.
            keep: `[rows]`, the examples that may be trained on.
            work: The share of their usual steps that the clients take.
            updates: Whether the result holds each client's update.
            starts: `[len(cohort), ...]`, each client's own parameters to start from.
        """
        feed = self._feed(recipe)
        recipe = self._sized(model, recipe)
        programs.make_room()
        start = state._replace(opt_state=(), selectors=None, round=np.int32(state.round))
        start = start._replace(params=self.place(recipe, start.params))
        few = len(cohort) * optax.tree.size(start.params) <= _FEW_NUMBERS
        keeps_each = updates or few or starts is not None
        width = max(_SLOTS, feed.mesh.size)
        if not keeps_each:
            width = max(32, padded_size(len(cohort)))
        elif few and width < len(cohort) <= 2 * width:  # A short second call would idle devices.
            width *= 2
        recipe = recipe._replace(server_optimizer=FED_AVG, keep_updates=keeps_each, aggregator=None)
        if recipe.chunk_size:  # An empty slot of a chunk takes as long as a client.
            recipe = recipe._replace(chunk_size=min(recipe.chunk_size, padded_size(len(cohort))))
        settle_fn = jax.block_until_ready if placement.is_lockstep(feed.mesh) else id
        parts = []
        for first in range(0, max(len(cohort), 1), width):
            slots, shipment = _send(recipe, feed, start, cohort[first : first + width], width)
            clients = shipment.clients._replace(keep=None if keep is None else keep[shipment.rows])
            if sizes is not feed.clients.sizes:
                clients = clients._replace(sizes=np.where(slots == NOBODY, 0, sizes[slots]))
            stacked = _stacked(start.params, starts, np.int32(first), width) if keeps_each else None
            settle_fn((start.params, stacked))
            totals, _, done = _train_cohort(
                recipe,
                model,
                start,
                clients,
                np.where(slots == NOBODY, NOBODY, np.arange(width, dtype=np.int32)),
                None if work is None else np.float32(work),
                stacked,
            )
            settle_fn(totals)
            parts.append(RoundInfo(slots, done if updates else done.without_updates(), totals))
        return parts

    def place(self, recipe: Recipe, tree: PyTree) -> PyTree:
        return placement.replicate(tree, self._feed(recipe).mesh)

    def scores(self, model: Model, recipe: Recipe, state: ServerState) -> np.ndarray:
        """`[examples]`, the probability that each example is trained on in its client's next round.

        Args:
            model: The model.
            recipe: How the federation trains.
            state: The server's state.
        """
        feed = self._feed(recipe)
        data = self.selector and self.selector.data
        recipe, state = self._with_selectors(model, recipe, state)
        num_clients = len(self.ids)
        state = jax.device_get(state)
        indices = np.arange(num_clients)
        found = np.zeros(feed.clients.sizes.sum(), np.float32)
        width = min(_SLOTS_SCORED, padded_size(num_clients))
        for part in np.split(indices, indices[_SLOTS_SCORED::_SLOTS_SCORED]):
            slots, shipment = _send(recipe, feed, state, part, width)
            own = state._replace(selectors=trees.nth(state.selectors, slots))
            found += shipment.spread(
                _scores(recipe, model, own, shipment.clients, data), len(found)
            )
        return found

    def _feed(self, recipe: Recipe) -> Feed:
        mesh = recipe.mesh or placement.client_mesh()
        if mesh not in self._feeds:
            self._feeds[mesh] = Feed(self.clients, mesh, self._stream)
        return self._feeds[mesh]

    def _sized(self, model: Model, recipe: Recipe) -> Recipe:
        """On an accelerator, the recipe with as many clients side by side as fit in half of it."""
        mesh = self._feed(recipe).mesh
        if recipe.chunk_size or placement.is_cpu(mesh):
            return recipe
        each, has_convolutions = footprint(model, self.clients, recipe.batch_size)
        share = -(-min(recipe.clients_per_round or math.inf, len(self.clients.sizes)) // mesh.size)
        fitting = placement.memory_of(mesh.local_devices[0]) // 2 // each
        most = (has_convolutions and placement.tactics().most_with_convolutions) or math.inf
        return recipe._replace(chunk_size=int(max(1, min(share, fitting, most))))

    def _with_selectors(
        self, model: Model, recipe: Recipe, state: ServerState
    ) -> tuple[Recipe, ServerState]:
        """The recipe with the selector, and the state with each client's own state in order."""
        recipe = self._sized(model, recipe)
        if self.selector is not None:  # Its data is an argument of the compiled program.
            recipe = recipe._replace(selector=self.selector._replace(data=None))
        elif not recipe.scaffold:
            return recipe, state
        layout = self.clients._replace(inputs=self.clients.read(np.zeros(1, int))[0])
        fresh = init(recipe, model, np.uint32(state.seed), layout).selectors
        return recipe, state._replace(selectors=selectors.stack(state.selectors, fresh, layout))


@functools.partial(jax.jit, static_argnums=0)
def init(recipe: Recipe, model: Model, *args: Any) -> ServerState:
    """`Algorithm.init`, compiled.

    Args:
        recipe: How the federation trains.
        model: The model.
        *args: The seed and, under a selector, the clients.
    """
    return recipe.algorithm(model).init(*args)


def _send(
    recipe: Recipe, feed: Feed, state: ServerState, cohort: np.ndarray, size: int
) -> tuple[Any, Shipment]:
    """Puts a cohort's examples on the devices, in so many slots."""
    slots = in_slots(cohort, size)
    width = placement.chunk_width(recipe.chunk_size, state.params, size, feed.mesh)
    return slots, feed.send(slots, feed.deal(slots, width), coarse=True)


@functools.partial(jax.jit, static_argnums=3)
def _stacked(params: PyTree, starts: PyTree, first: jax.Array, width: int) -> PyTree:
    """The `[width, ...]` parameters that some slots start from."""
    if starts is None:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (width, *x.shape)), params)
    own = jax.tree.map(lambda x: x.at[first + jnp.arange(width)].get(mode="clip"), starts)
    return trees.cast_like(own, params)


@functools.partial(jax.jit, static_argnums=0)
def _train_cohort(recipe: Recipe, model: Model, *args: Any) -> Any:
    return recipe.algorithm(model).train_cohort(*args)


@functools.partial(jax.jit, static_argnums=0)
def _scores(recipe: Recipe, model: Model, *args: Any) -> jax.Array:
    return recipe.algorithm(model).scores(*args)


def footprint(model: Model, clients: Clients, batch_size: int) -> tuple[int, bool]:
    """The bytes of one client's local step by the compiler's count, and whether it convolves.

    Args:
        model: The model.
        clients: The packed clients.
        batch_size: Examples in a local step.
    """
    leaves, structure = jax.tree.flatten((clients.inputs, clients.labels))
    batch = tuple(jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype) for x in leaves)
    return _measured(model, structure, batch)


@functools.lru_cache(maxsize=4)
def _measured(model: Model, structure: Any, batch: tuple[Any, ...]) -> tuple[int, bool]:
    def loss(params: PyTree, model: Model, stats: PyTree, batch: PyTree, key: jax.Array) -> Any:
        inputs, labels = batch
        outputs, _ = model.training_outputs(params, stats, inputs, jnp.ones(len(labels), bool), key)
        return model.loss_fn(outputs, labels).astype(jnp.float32).mean()

    key = jax.random.key(0)
    params = jax.eval_shape(model.init_fn, key)
    stats = model.init_stats_fn and jax.eval_shape(model.init_stats_fn, key)
    lowered = jax.jit(jax.grad(loss)).lower(params, model, stats, structure.unflatten(batch), key)
    found: Any = lowered.compile().memory_analysis()
    size = 4 * sum(leaf.size for leaf in jax.tree.leaves(params))
    activations = found.temp_size_in_bytes if found else _COPIES * size
    return _COPIES * size + activations, "stablehlo.convolution" in lowered.as_text()
