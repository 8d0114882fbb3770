"""Asks clients for updates or scores outside the loop over rounds, a few slots to a call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import placement, programs, records
from fedjax_unlearn.federated.clients import padded_size
from fedjax_unlearn.federated.feed import Feed, Shipment
from fedjax_unlearn.federated.model import Model
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import FED_AVG, RoundInfo, ServerState
from fedjax_unlearn.federated.schedule import NOBODY
from fedjax_unlearn.federated.stepping import Recipe

# Clients whose updates are on the devices at once.
_SLOTS = 8
# Up to this many numbers in a cohort's updates, fetching them beats compiling a second program.
_FEW_NUMBERS = 2**23
_SLOTS_SCORED = 1024


def train_cohort(
    recipe: Recipe,
    model: Model,
    feed: Feed,
    state: ServerState,
    cohort: np.ndarray,
    *,
    sizes: np.ndarray,
    keep: np.ndarray | None,
    work: float | None,
    updates: bool,
    starts: Sequence[PyTree] | None,
) -> RoundRecord:
    """`Federation.train_cohort`, where the clients have their first `sizes` examples."""
    programs.make_room(state.params)
    start = jax.device_get(state._replace(opt_state=(), selectors=None))
    start = start._replace(round=np.int32(start.round))
    few = len(cohort) * optax.tree.size(start.params) <= _FEW_NUMBERS
    each = updates or few or starts is not None
    width = max(_SLOTS, feed.mesh.size) if each else max(32, padded_size(len(cohort)))
    recipe = recipe._replace(server_optimizer=FED_AVG, keep_updates=each)
    if recipe.chunk_size:  # An empty slot of a chunk takes as long as a client.
        recipe = recipe._replace(chunk_size=min(recipe.chunk_size, padded_size(len(cohort))))
    parts, then = [], feed.clients._replace(sizes=sizes)
    for first in range(0, max(len(cohort), 1), width):
        slots, shipment = _send(recipe, feed, start, cohort[first : first + width], width)
        clients = shipment.clients._replace(keep=None if keep is None else keep[shipment.rows])
        if sizes is not feed.clients.sizes:
            clients = clients._replace(sizes=np.where(slots == NOBODY, 0, sizes[slots]))
        own = [*(starts or ())[first : first + width], *[start.params] * width][:width]
        totals, _, done = _train_cohort(
            recipe,
            model,
            start,
            clients,
            np.where(slots == NOBODY, NOBODY, np.arange(width, dtype=np.int32)),
            None if work is None else np.float32(work),
            jax.tree.map(lambda p, *x: np.stack(x, dtype=p.dtype), start.params, *own)
            if each
            else None,
        )
        done = done if updates else done._replace(updates=None, touched=None)
        info = RoundInfo(slots, done, totals, keep)  # type: ignore[arg-type]
        parts.append(records.record_round(start, info, then))
    return records.join(parts)


def scores(
    recipe: Recipe, model: Model, feed: Feed, state: ServerState, data: PyTree, num_clients: int
) -> np.ndarray:
    """`Federation.scores`, from a state whose selectors are stacked, and the selector's `data`."""
    state, indices = jax.device_get(state), np.arange(num_clients)
    found = np.zeros(feed.clients.sizes.sum(), np.float32)
    width = min(_SLOTS_SCORED, padded_size(num_clients))
    for part in np.split(indices, indices[_SLOTS_SCORED::_SLOTS_SCORED]):
        slots, shipment = _send(recipe, feed, state, part, width)
        own = state._replace(selectors=trees.nth(state.selectors, slots))
        found += shipment.spread(_scores(recipe, model, own, shipment.clients, data), len(found))
    return found


def _send(
    recipe: Recipe, feed: Feed, state: ServerState, cohort: np.ndarray, size: int
) -> tuple[Any, Shipment]:
    """Puts a cohort's examples on the devices, in so many slots."""
    slots = trees.grow(np.array(cohort, np.int32) + 1, [size]) - 1
    width = placement.chunk_width(recipe.chunk_size, state.params, size, feed.mesh)
    return slots, feed.send(slots, feed.deal(slots, width), coarse=True)


@functools.partial(jax.jit, static_argnums=0)
def _train_cohort(recipe: Recipe, model: Model, *args: Any) -> Any:
    return recipe.algorithm(model).train_cohort(*args)


@functools.partial(jax.jit, static_argnums=0)
def _scores(recipe: Recipe, model: Model, *args: Any) -> jax.Array:
    return recipe.algorithm(model).scores(*args)
