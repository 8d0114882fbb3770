"""The optax contract, for every transform in `CASES`.

A case must act on each update in a way that it can be checked against itself: run alone and
run inside a wrapper, it must give the same updates. To join, add a `Case`.
"""

import dataclasses
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import train_state

from fedjax_unlearn import federated, ogd, unlearning
from fedjax_unlearn.federated.optimizers import ProximalState

INPUTS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Case:
    """`make(params)` builds the transform; `arm(state, params)` makes a new state do something.

    Both get the whole parameter tree, also under a mask. A `random` case draws other numbers in
    double precision.
    """

    name: str
    make: Callable
    arm: Callable = lambda state, params: state
    random: bool = False


def model(params, inputs):
    """One value per example from any tree: matrices act as dense layers."""
    terms = (
        (inputs @ x).sum(1) if x.ndim == 2 else jnp.sin(inputs[:, :1] * (1 + x)).sum(1)
        for x in jax.tree.leaves(params)
    )
    return sum(term.real - term.imag for term in terms)


def protect_gradients(state, params):
    return ogd.protect(state, ogd.output_gradients(model, params, INPUTS))


def protect_examples(state, params):
    return ogd.protect_examples(state, params, INPUTS)


def move_anchor(state, params):
    """As though the parameters had moved since `init`."""

    def is_anchor(node):
        return isinstance(node, ProximalState)

    def move(node):
        return jax.tree.map(lambda x: x / 2, node) if is_anchor(node) else node

    return jax.tree.map(move, state, is_leaf=is_anchor)


CASES = [
    Case("project", lambda params: ogd.project(4), protect_gradients),
    Case("project_examples", lambda params: ogd.project_examples(model, 4), protect_examples),
    Case("correction", lambda params: unlearning.correction(params, steps=2)),
    Case("noise", lambda params: unlearning.noise(0.5, jax.random.key(0)), random=True),
    Case("proximal", lambda params: federated.proximal(0.5), move_anchor),
]


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


def tree(seed, kernel=np.float32, bias=np.float32):
    rng = np.random.default_rng(seed)

    def draw(shape, dtype):
        real, imaginary = rng.normal(size=(2, *shape))
        is_complex = np.issubdtype(dtype, np.complexfloating)
        return jnp.asarray(np.asarray(real + 1j * imaginary if is_complex else real, dtype))

    return {"bias": draw((2,), bias), "kernel": draw((4, 2), kernel)}


PARAMS, GRADS = tree(1), tree(2)


def start(case, wrap=lambda tx: tx, params=PARAMS):
    tx = wrap(case.make(params))
    return tx, case.arm(tx.init(params), params)


def alone(case, updates=GRADS, params=PARAMS):
    """The first result of the bare transform."""
    tx, state = start(case, params=params)
    return tx.update(updates, state, params)[0]


def assert_close(actual, expected):
    # Entries are of order one, so this is about a hundred float32 roundings.
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_it_changes_updates_and_keeps_the_form_of_updates_and_state(case):
    tx, state = start(case)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        updates, new_state = tx.update(GRADS, state, PARAMS)
    assert np.abs(updates["kernel"] - GRADS["kernel"]).max() > 1e-3
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, GRADS)
    chex.assert_trees_all_equal_shapes_and_dtypes(new_state, state)


@pytest.mark.parametrize(
    "first",
    [optax.sgd(0.1), optax.sgd(0.1, momentum=0.9), optax.adam(0.1), optax.adamw(0.1)],
    ids=["sgd", "momentum", "adam", "adamw"],
)
def test_chain_feeds_it_the_optimizers_updates(case, first):
    chained, state = start(case, lambda tx: optax.chain(first, tx))
    tx, own_state = start(case)
    first_state = first.init(PARAMS)
    for grads in (GRADS, tree(3)):
        actual, state = chained.update(grads, state, PARAMS)
        expected, first_state = first.update(grads, first_state, PARAMS)
        expected, own_state = tx.update(expected, own_state, PARAMS)
        assert_close(actual, expected)


def test_adams_count_can_still_be_looked_up(case):
    tx, state = start(case, lambda tx: optax.chain(optax.adam(0.1), tx))
    assert optax.tree.get(tx.update(GRADS, state, PARAMS)[1], "count") == 1


def test_masked_and_partition_confine_it_to_their_leaves(case):
    masked, state = start(case, lambda tx: optax.masked(tx, {"bias": False, "kernel": True}))
    updates, _ = masked.update(GRADS, state, PARAMS)
    expected = alone(case, GRADS | {"bias": None}, PARAMS | {"bias": None})
    assert_close(updates, expected | {"bias": GRADS["bias"]})

    labels = {"bias": "frozen", "kernel": "on"}
    parted, state = start(
        case, lambda tx: optax.partition({"on": tx, "frozen": optax.set_to_zero()}, labels)
    )
    assert_close(parted.update(GRADS, state, PARAMS)[0], expected | {"bias": jnp.zeros(2)})


def test_a_mask_may_let_nothing_through(case):
    tx, state = start(case, lambda tx: optax.masked(tx, {"bias": False, "kernel": False}))
    chex.assert_trees_all_equal(tx.update(GRADS, state, PARAMS)[0], GRADS)


def test_multi_steps_feeds_it_the_mean(case):
    tx, state = start(case, lambda tx: optax.MultiSteps(tx, 2))
    update = jax.jit(tx.update)
    waiting, state = update(GRADS, state, PARAMS)
    updates, _ = update(tree(3), state, PARAMS)
    assert_close(waiting, optax.tree.zeros_like(GRADS))
    assert_close(updates, alone(case, jax.tree.map(lambda a, b: (a + b) / 2, GRADS, tree(3))))


def test_inject_hyperparams_rebuilds_it_at_each_step(case):
    factory = optax.inject_hyperparams(lambda rate: optax.chain(optax.sgd(rate), case.make(PARAMS)))
    tx, state = start(case, lambda _: factory(rate=1.0))
    state = optax.tree.set(state, rate=jnp.float32(0.5))
    updates, _ = jax.jit(tx.update)(GRADS, state, PARAMS)
    assert_close(updates, alone(case, optax.tree.scale(-0.5, GRADS)))


def test_apply_if_finite_skips_a_bad_step(case):
    tx, state = start(case, lambda tx: optax.apply_if_finite(tx, 3))
    update = jax.jit(tx.update)
    skipped, state = update(optax.tree.scale(jnp.nan, GRADS), state, PARAMS)
    assert_close(skipped, optax.tree.zeros_like(GRADS))
    assert_close(update(GRADS, state, PARAMS)[0], alone(case))


def test_map_params_reaches_adams_moments_beside_it(case):
    tx, state = start(case, lambda tx: optax.chain(optax.scale_by_adam(), tx))
    mapped = optax.tree.map_params(tx, jnp.ones_like, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(mapped, state)
    assert_close(mapped[0].mu, optax.tree.ones_like(PARAMS))


def test_unknown_extra_arguments_are_ignored(case):
    tx, state = start(case)
    assert_close(tx.update(GRADS, state, PARAMS, value=1.0, anything="else")[0], alone(case))


def test_jit_scan_and_vmap_agree_with_eager_calls_and_trace_once(case):
    tx, state = start(case)
    batch = jax.tree.map(lambda *x: np.stack(x), GRADS, tree(3))
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(state, grads):
        return tx.update(grads, state, PARAMS)[::-1]

    second_state, first = step(state, GRADS)
    _, second = step(second_state, tree(3))
    assert_close(first, alone(case))
    assert_close(
        jax.lax.scan(step, state, batch)[1], jax.tree.map(lambda *x: np.stack(x), first, second)
    )
    mapped = jax.vmap(lambda grads: tx.update(grads, state, PARAMS)[0])(batch)
    assert_close(mapped, jax.tree.map(lambda *x: np.stack(x), first, alone(case, tree(3))))


def test_a_step_may_donate_the_parameters_and_a_new_state(case):
    tx, params = case.make(PARAMS), tree(1)

    def step(params, state):
        updates, state = tx.update(GRADS, state, params)
        return optax.apply_updates(params, updates), state

    expected, _ = step(PARAMS, tx.init(PARAMS))
    assert_close(jax.jit(step, donate_argnums=(0, 1))(params, tx.init(params))[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "bias", "tolerance"),
    [
        # bfloat16 keeps 8 bits of entries up to about four.
        (jnp.bfloat16, jnp.bfloat16, 3e-2),
        (jnp.bfloat16, np.float32, 3e-2),
        (np.float64, np.float64, 1e-5),
    ],
    ids=["bfloat16", "mixed", "float64"],
)
def test_other_real_dtypes_are_kept_and_give_the_same_result(case, kernel, bias, tolerance):
    with jax.enable_x64(kernel is np.float64):
        grads = tree(2, kernel, bias)
        updates = alone(case, grads, tree(1, kernel, bias))
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, grads)
    updates = jax.tree.map(lambda x: np.asarray(x, np.float32), updates)
    if case.random and kernel is np.float64:
        assert np.abs(updates["kernel"] - GRADS["kernel"]).min() > 1e-4
    else:
        chex.assert_trees_all_close(updates, alone(case), atol=tolerance)


@pytest.mark.slow
def test_complex_parameters_stay_complex(case):
    grads = tree(2, np.complex64)
    updates = alone(case, grads, tree(1, np.complex64))
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, grads)
    chex.assert_tree_all_finite(updates)
    assert np.abs((updates["kernel"] - grads["kernel"]).imag).max() > 1e-3


def test_none_leaves_pass_through(case):
    updates = alone(case, GRADS | {"unused": None}, PARAMS | {"unused": None})
    assert_close(updates, alone(case) | {"unused": None})


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_parameters_give_the_same_updates(case, axis_type):
    mesh = jax.make_mesh((2,), ("model",), (getattr(jax.sharding.AxisType, axis_type),))
    specs = {"bias": jax.P("model"), "kernel": jax.P(None, "model")}
    shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in specs.items()}
    with jax.set_mesh(mesh):
        params, grads = jax.device_put((PARAMS, GRADS), (shardings, shardings))
        tx, state = start(case, params=params)
        updates, _ = jax.jit(tx.update)(grads, state, params)
    assert updates["kernel"].sharding.is_equivalent_to(shardings["kernel"], 2)
    assert_close(jax.device_get(updates), alone(case))


def test_flax_train_state_applies_it(case):
    state = train_state.TrainState.create(apply_fn=model, params=PARAMS, tx=case.make(PARAMS))
    state = jax.jit(lambda s: s.apply_gradients(grads=GRADS))(case.arm(state, PARAMS))
    assert_close(state.params, optax.apply_updates(PARAMS, alone(case)))


def test_nnx_optimizer_applies_it(case):
    layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    nnx.update(layer, PARAMS)
    params = nnx.state(layer, nnx.Param)
    optimizer = nnx.Optimizer(layer, case.make(nnx.as_pure(params)), wrt=nnx.Param)
    packed = ogd.pack(case.arm(optimizer.opt_state, params))
    optimizer.opt_state = ogd.unpack(packed, optimizer.opt_state, params)
    grads = jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(GRADS))
    nnx.jit(lambda optimizer, layer: optimizer.update(layer, grads))(optimizer, layer)
    actual = {"bias": layer.bias[...], "kernel": layer.kernel[...]}
    assert_close(actual, optax.apply_updates(PARAMS, alone(case)))


@pytest.mark.slow
def test_orbax_restores_its_state(case, tmp_path):
    tx, state = start(case, lambda tx: optax.chain(optax.adam(0.1), tx))
    target = jax.eval_shape(lambda: case.arm(tx.init(PARAMS), PARAMS))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", target)
        checkpointer.save(tmp_path / "packed", ogd.pack(state))
        checkpointer.wait_until_finished()
        packed = checkpointer.restore(tmp_path / "packed")
    chex.assert_trees_all_equal(ogd.unpack(packed, tx.init(PARAMS), PARAMS), state)
    with pytest.raises(ValueError, match="another optimizer"):
        ogd.unpack(packed, tx.init(PARAMS)[1], PARAMS)
    chex.assert_trees_all_equal(
        tx.update(GRADS, restored, PARAMS)[0], tx.update(GRADS, state, PARAMS)[0]
    )
