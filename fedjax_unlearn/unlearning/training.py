"""The learning rates of a federation's optimizers, which are measured by running the optimizers.

An optax chain is a black box. So a probe feeds it known gradients, for a model with one number in
each leaf, and watches where that model goes.
"""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Federation, ServerState, schedule
from fedjax_unlearn.federated.clients import padded_size
from fedjax_unlearn.federated.optimizers import is_step_count, reset

# A probe runs for at least so many steps, by which even a momentum of 0.99 has died away.
_LONG = 1024
# An optimizer is linear if it answers alike at both of these scales.
_SCALES = 2**-10, 2**20


class Training:
    """How a federation trains. Each figure is measured when it is first read.

    Args:
        state: The trained state.
        initial: The state before round 0, if the history holds it.

    Attributes:
        batch_size: Examples in a local step.
        clients_per_round: The size of a cohort, or `None` for everyone.
        lr_decay: Multiplies `round_lr` each round; `pace` has the schedules too.
    """

    def __init__(
        self, federation: Federation, state: ServerState, initial: ServerState | None
    ) -> None:
        self._initial = initial
        self._federation = federation
        self._state = state
        recipe = federation.recipe
        self.batch_size = recipe.batch_size
        self.clients_per_round = recipe.clients_per_round
        self.lr_decay = recipe.client_lr_decay
        # One number stands for each leaf, so a chain that tells leaves apart still works.
        self._like = jax.tree.map(lambda x: np.zeros((1,) * x.ndim, np.float32), state.params)

    @functools.cached_property
    def initial(self) -> ServerState:
        """The state before round 0."""
        return self._initial or self._federation.init(self._state.seed)

    @property
    def server_gain(self) -> float:
        """How far a unit of aggregate moves the model in the end; 0 if that is not linear."""
        return 0.0 if self._impulse is None else float(self._impulse[-1])

    @functools.cached_property
    def largest_server_gain(self) -> float | None:
        """`server_gain` in the leaf that has the most; `None` if some leaf's is not linear."""
        server = self._federation.recipe.server_optimizer
        small, large = (
            _probe(server, self._like, scale * np.eye(1, _LONG)[0])[0][-1] / scale
            for scale in _SCALES
        )
        return float(small.max()) if np.allclose(small, large, 1e-3) else None

    @property
    def server_is_linear(self) -> bool:
        """Whether the server's moves are sums of multiples of the aggregates, as under momentum."""
        return self._impulse is not None

    @functools.cached_property
    def round_lr(self) -> float | None:
        """The rate of the one gradient step that a round amounts to; `None` if not linear."""
        sizes = self._federation.clients.sizes
        recipe = self._federation.recipe
        sizes = sizes[sizes > 0]
        steps = recipe.local_epochs * schedule.num_batches(sizes, recipe.batch_size)
        reach = _linear_response(*self._client, np.ones(int(steps.max())), holding=True)
        if reach is None or not self.server_is_linear:
            return None
        weights = sizes if recipe.weighting == "examples" else None
        return self.server_gain * float(np.average(reach[steps - 1], weights=weights))

    @property
    def client_lr(self) -> float:
        """How far a client's first step goes for a unit of gradient."""
        return float(_probe(*self._client, np.ones(1), holding=True)[0][0, 0])

    def client_pace(self, round: int) -> float:
        """The factor that the decay and the schedule apply to a round's local steps.

        Args:
            round: The round's number, from 0.
        """
        schedule_fn = self._federation.recipe.client_lr_schedule
        return self.lr_decay**round * (float(schedule_fn(round)) if schedule_fn else 1.0)

    def pace(self, round: int) -> float:
        """A round's learning rate over `round_lr`, from the clients' and the server's schedules.

        Args:
            round: The round's number, from 0.
        """
        return self.client_pace(round) * float(self._server_paces[round])

    @functools.cached_property
    def _server_paces(self) -> np.ndarray:
        count = int(self._state.round) + 1
        nodes = jax.tree.leaves(self._state.opt_state, is_leaf=is_step_count)
        if not any(map(is_step_count, nodes)) or not self.server_is_linear:
            return np.ones(count)
        server = self._federation.recipe.server_optimizer
        steps = _probe(server, self._like, np.zeros(count), range(count), holding=True)[1]
        return steps / steps[0]

    @property
    def server_remembers(self) -> bool:
        """Whether the server optimizer's state holds anything but a schedule's count."""
        nodes = jax.tree.leaves(self._state.opt_state, is_leaf=is_step_count)
        return not all(map(is_step_count, nodes))

    def gains(self, num_rounds: int, resets: Collection[int]) -> np.ndarray:
        """`[rounds]`, how far a unit of each round's aggregate has moved the model by the end.

        Args:
            num_rounds: The number of rounds done.
            resets: The rounds before which the server's optimizer was reset.
        """
        if not self.server_is_linear:
            return np.zeros(num_rounds)
        server = self._federation.recipe.server_optimizer
        return _probe(server, self._like, np.zeros(num_rounds), resets)[1]

    @functools.cached_property
    def _impulse(self) -> Any:
        server = self._federation.recipe.server_optimizer
        return _linear_response(server, self._like, np.eye(1, _LONG)[0])

    @property
    def _client(self) -> tuple[optax.GradientTransformation, PyTree]:
        recipe = self._federation.recipe
        tables = self._federation.model.tables
        apart = dict.fromkeys(table.path for table in tables if recipe.table_lr is not None)
        return recipe.client_optimizer, trees.replace(self._like, apart)


def _linear_response(
    tx: optax.GradientTransformation, like: PyTree, pushes: np.ndarray, holding: bool = False
) -> np.ndarray | None:
    """`[steps]`, how far the pushes have moved a parameter; `None` if not linear in them."""
    small, large = (_probe(tx, like, scale * pushes, (), holding)[0] / scale for scale in _SCALES)
    return small[:, 0] if np.allclose(large, small[:, :1], 1e-3, 1e-6 * abs(small).max()) else None


def _probe(
    tx: optax.GradientTransformation,
    like: PyTree,
    pushes: np.ndarray,
    resets: Collection[int] = (),
    holding: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Feeds an optimizer negated gradients, and records where a model of zeros goes.

    Returns:
        The `[steps, leaves]` path, and the `[steps]` slopes of its end in each push.
    """
    count = len(pushes)
    pushes = trees.grow(pushes.astype(np.float32), [padded_size(max(count, _LONG))])
    flags = np.isin(np.arange(len(pushes)), list(resets))
    path, slopes = jax.device_get(_run(tx, holding, like, pushes, flags, np.int32(count - 1)))
    return path[:count], slopes[:count]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    tx: optax.GradientTransformation,
    holding: bool,
    like: PyTree,
    pushes: jax.Array,
    resets: jax.Array,
    last: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """With `holding`, the optimizer always sees the first parameters, so no penalty acts."""
    fresh = tx.init(like)

    def step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, jax.Array]:
        (params, state), (push, is_reset) = carry, inputs
        state = trees.select(is_reset, reset(state, fresh), state)
        grads = jax.tree.map(lambda x: x - push, like)
        updates, state = tx.update(grads, state, like if holding else params)
        params = optax.apply_updates(params, updates)
        return (params, state), jnp.concatenate([x.ravel() for x in jax.tree.leaves(params)])

    def end(pushes: jax.Array) -> tuple[jax.Array, jax.Array]:
        path = jax.lax.scan(step, (like, fresh), (pushes, resets))[1]
        return path[last, 0], path

    return jax.grad(end, has_aux=True)(pushes)[::-1]
