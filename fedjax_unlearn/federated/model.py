"""A model as pure functions, and its uses outside a round: evaluation, statistics and checks."""

import fnmatch
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from fedjax_unlearn._internal import tasks, trees
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import programs, schedule
from fedjax_unlearn.federated.clients import Clients

# Examples evaluated at once. More would push a convolution's activations out of a CPU's cache.
_BLOCK = 256
# Likewise for sequences, each of whose positions has its own logits.
_POSITIONS = 256


class Table(NamedTuple):
    """An embedding leaf, whose rows are averaged over the clients that touched them.

    A row's aggregate is `gain * sum / (count + prior)`. Each client that touched the row counts
    once, whatever the weighting, since a client's size says little about how much it knows of one
    row.

    Attributes:
        path: The leaf's path in the parameters, such as `tables/item`.
        field: The key of the inputs that holds row numbers. The model may only index the table with
            them, and compare them with 0, which can stand for padding.
        gain: Scales the aggregate.
        prior: Damps rows that few clients touched.
        private: Whether each row belongs to one client. A guard never moves such rows.

    Examples:
        >>> from fedjax_unlearn.federated import aggregation
        >>> updates = {"items": jnp.array([[2.0, 4.0], [4.0, 0.0]])}
        >>> touched = {"items": jnp.array([[True, True], [True, False]])}
        >>> totals = aggregation.sum_updates(updates, touched, weights=jnp.ones(2))
        >>> aggregation.aggregate(totals, (Table("items", field="item"),))["items"].tolist()
        [3.0, 4.0]
    """

    path: str
    field: str
    gain: float = 1.0
    prior: float = 0.0
    private: bool = False


class Model(NamedTuple):
    """A model as pure functions. Most models need only the first three.

    Whatever a function closes over is compiled in, and JAX may cache compiled programs on disk. So
    bind anything that is fitted to data with `jax.tree_util.Partial`: its arrays and numbers are
    arguments of the compiled programs, and other values need no new compile.

    Attributes:
        init_fn: `key -> params`.
        apply_fn: `(params, inputs) -> [n, classes]` logits or `[n]` values, for evaluation. A
            model with statistics takes them as a third argument.
        loss_fn: `(outputs, labels) -> [n]`, one loss per example.
        tables: The embedding leaves.
        train_fn: `(params, stats, inputs, mask, key) -> (outputs, stats)`, if training differs
            from evaluation. `mask` is `[n]`, false for padding, which must not enter `stats`.
        init_stats_fn: `key -> stats`, for a model with running statistics such as BatchNorm's.
        frozen: The leaves that are never trained, by path. `freeze` sets it.

    Examples:
        >>> line = Model(lambda key: jnp.ones(2), lambda w, x: x @ w, lambda out, y: abs(out - y))
        >>> line.apply_fn(line.init_fn(None), jnp.ones((1, 2))).tolist()
        [2.0]
    """

    init_fn: Callable[[jax.Array], PyTree]
    apply_fn: Callable[..., jax.Array]
    loss_fn: Callable[[jax.Array, jax.Array], jax.Array]
    tables: tuple[Table, ...] = ()
    train_fn: Callable[..., tuple[jax.Array, PyTree]] | None = None
    init_stats_fn: Callable[[jax.Array], PyTree] | None = None
    frozen: dict[str, Any] | None = None

    def bind(self, stats: PyTree, held: tuple[Table, ...] = ()) -> Callable[..., jax.Array]:
        """The model as `(params, inputs) -> outputs`, the form that `ogd` takes.

        Equal arguments share their compiled programs.

        Args:
            stats: The model's running statistics, or `None`.
            held: Tables that get no gradient.
        """
        return Partial(_holding(held), self.without_start(), stats)

    def without_start(self) -> "Model":
        """The model without its `init_fn`, whose data only initialisation needs."""
        return self._replace(init_fn=None)  # type: ignore[arg-type]

    def whole(self, params: PyTree) -> PyTree:
        """The trained parameters together with the frozen ones, as `apply_fn` takes them.

        Args:
            params: A state's parameters, with `None` for each frozen leaf.
        """
        return trees.replace(params, self.frozen) if self.frozen else params

    def training_outputs(
        self, params: PyTree, stats: PyTree, inputs: PyTree, mask: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """The outputs and the new statistics, from `train_fn` if there is one, or else `apply_fn`.

        Args:
            params: The model's parameters.
            stats: The model's running statistics, or `None`.
            inputs: `[n, ...]` leaves.
            mask: `[n]`, false for padding.
            key: For dropout and the like.
        """
        if self.train_fn is None:
            return self.bind(stats)(params, inputs), stats
        return self.train_fn(self.whole(params), stats, inputs, mask, key)

    # Arrays have no hash, and a model should serve as a key for compiled functions.
    def __hash__(self) -> int:
        return hash(self[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self[:-1] == other[:-1] and self.frozen is other.frozen

    def __ne__(self, other: object) -> bool:
        return not self == other


def _flatten(model: Model) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Frozen parameters and `Partial` functions are data. The other fields are static."""
    *fields, frozen = model._replace(tables=tuple(model.tables))
    data = [field if isinstance(field, Partial) else None for field in fields]
    static = tuple(None if isinstance(field, Partial) else field for field in fields)
    return (*data, frozen), static


def _unflatten(static: tuple[Any, ...], data: tuple[Any, ...]) -> Model:
    pairs = zip((*static, None), data, strict=True)
    return Model._make(child if field is None else field for field, child in pairs)


jax.tree_util.register_pytree_node(Model, _flatten, _unflatten)


def freeze(model: Model, params: PyTree, *patterns: str) -> Model:
    """A model that starts from `params`, and never trains the leaves that match a pattern.

    A state has `None` in place of a frozen leaf, so it is not copied for each client, stored in a
    history, projected or noised. No removal can reach what `params` had already learnt.

    Args:
        model: The model.
        params: The starting parameters, whatever the seed.
        *patterns: Globs for leaves' paths, such as `Dense_0/*`.

    Examples:
        >>> line = Model(None, lambda p, x: p["slope"] * x + p["bias"], None)
        >>> line = freeze(line, {"slope": 2.0, "bias": 1.0}, "slope")
        >>> params = line.init_fn(None)
        >>> params, float(line.bind(None)(params, 3.0))
        ({'bias': 1.0, 'slope': None}, 7.0)
    """
    leaves = trees.flatten(params)
    frozen = dict(model.frozen or {})
    for pattern in patterns:
        paths = fnmatch.filter(leaves, pattern)
        if not paths:
            raise InputError(f"No parameter matches {pattern!r}. They are {name_some(leaves)}.")
        frozen |= {path: jnp.asarray(leaves[path]) for path in paths}
    trained = trees.replace(params, dict.fromkeys(frozen))
    if not jax.tree.leaves(trained):
        raise InputError(f"{name_some(patterns)} freezes every parameter. Leave some to train.")
    tables = tuple(table for table in model.tables if table.path not in frozen)
    return model._replace(init_fn=lambda key: trained, tables=tables, frozen=frozen or None)


def evaluate(
    model: Model, params: PyTree, stats: PyTree, inputs: PyTree, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The outputs and the `[n]` losses on host examples, computed in blocks of one shape.

    Args:
        model: The model.
        params: The model's parameters.
        stats: The model's running statistics, or `None`.
        inputs: `[n, ...]` leaves.
        labels: `[n]`, or `[n, positions]` for text.
    """
    programs.make_room()
    params, stats = jax.device_put((params, stats))
    size, blocks = len(labels), []
    block = _BLOCK if np.ndim(labels) < 2 else max(1, _POSITIONS // np.shape(labels)[1])
    for start in range(0, size, block):
        # The last block is filled with its last row, and cut again.
        rows = np.arange(start, start + block).clip(max=size - 1)
        blocks.append(_evaluate(model, params, stats, *trees.nth((inputs, labels), rows)))
    outputs, losses = (np.concatenate(part)[:size] for part in zip(*blocks, strict=True))
    return outputs, losses


@jax.jit
def _evaluate(
    model: Model, params: PyTree, stats: PyTree, inputs: PyTree, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    outputs = model.bind(stats)(params, inputs)
    return outputs.astype(jnp.float32), model.loss_fn(outputs, labels).astype(jnp.float32)


@functools.cache
def _holding(tables: tuple[Table, ...]) -> Callable[..., jax.Array]:
    def outputs(model: Model, stats: PyTree, params: PyTree, inputs: PyTree) -> jax.Array:
        if tables:
            leaves = trees.flatten(params)
            held = {table.path: jax.lax.stop_gradient(leaves[table.path]) for table in tables}
            params = trees.replace(params, held)
        extra = () if model.init_stats_fn is None else (stats,)
        return model.apply_fn(model.whole(params), inputs, *extra)

    return outputs


@functools.partial(jax.jit, static_argnames="batch_size")
def estimate_stats(
    model: Model, params: PyTree, initial: PyTree, clients: Clients, batch_size: int
) -> PyTree:
    """Estimates running statistics, such as BatchNorm's, from scratch.

    The result is where the running averages would settle on the clients' batches. A running average
    maps `s` to `m * s + (1 - m) * b`. Running a batch from all zeros and from all ones gives both
    `m` and `b`, so one pass is enough for any momentum, and the result owes nothing to the
    statistics so far.

    Args:
        model: The model.
        params: The model's parameters.
        initial: The statistics before training. A leaf that is no running average keeps this value.
        clients: The packed clients.
        batch_size: Examples in a local step.
    """
    zeros = optax.tree.zeros_like(initial)
    ones = optax.tree.ones_like(initial)
    bits = schedule.client_bits(np.uint32(0), np.int32(0), clients.hashes)

    def add_client(client: jax.Array, sums: PyTree) -> PyTree:
        def add_batch(step: jax.Array, sums: PyTree) -> PyTree:
            size, own = clients.sizes[client], bits[client]
            positions, mask = schedule.batch_positions(own, size, step, batch_size)
            inputs, _ = clients.take(clients.offsets[client] + positions)
            key = schedule.step_key(own, step)
            low, high = (
                trees.widen(model.training_outputs(params, start, inputs, mask, key)[1])
                for start in (zeros, ones)
            )
            rate = jax.tree.map(lambda a, b: 1 - (b - a), low, high)
            return optax.tree.add_scale(sums, mask.sum().astype(jnp.float32), (low, rate))

        num_steps = schedule.num_batches(clients.sizes[client], batch_size)
        return jax.lax.fori_loop(0, num_steps, add_batch, sums)

    lows, rates = jax.lax.fori_loop(0, len(clients.sizes), add_client, trees.widen((zeros, zeros)))
    floor = 1e-5 * clients.sizes.sum().astype(jnp.float32)
    return jax.tree.map(
        lambda low, rate, old: jnp.where(rate > floor, (low / rate).astype(old.dtype), old),
        lows,
        rates,
        initial,
    )


def check_labels(model: Model, params: PyTree, stats: PyTree, clients: Clients) -> None:
    """Refuses classes for which the model has no output. Under a user's own loss, it only warns.

    Args:
        model: The model.
        params: The model's parameters.
        stats: The model's running statistics, or `None`.
        clients: The packed clients.
    """
    labels = clients.labels
    if isinstance(labels, jax.core.Tracer) or labels.dtype.kind not in "iu" or labels.ndim > 1:
        return
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), clients.inputs)
    outputs = jax.eval_shape(lambda s, *args: model.bind(s)(*args), stats, params, one)
    shape: tuple[int, ...] = getattr(outputs, "shape", ())
    largest = int(labels.max())
    if len(shape) != 2 or largest < shape[1]:
        return
    text = (
        f"A label is {largest}, and the model has outputs for the classes 0 to {shape[1] - 1}. "
        "Number the classes from 0, and give the model an output for each."
    )
    if model.loss_fn is tasks.cross_entropy:
        raise InputError(text)
    if shape[1] > 1:
        warnings.warn(text, stacklevel=3)


def check_batches(stats: PyTree, sizes: np.ndarray, batch_size: int) -> None:
    """Warns if most examples are alone in their batches, where BatchNorm cannot normalise.

    Args:
        stats: The model's running statistics, or `None`.
        sizes: `[clients]`, each client's number of examples.
        batch_size: Examples in a local step.
    """
    alone = sizes.sum() if batch_size == 1 else np.sum(sizes == 1)
    if 2 * alone > sizes.sum() and any(path.endswith("/var") for path in trees.flatten(stats)):
        warnings.warn(
            f"{alone / sizes.sum():.0%} of the examples are alone in their batches, where "
            "BatchNorm finds no variance between examples. Use LayerNorm or GroupNorm.",
            stacklevel=3,
        )
