"""Models with BatchNorm and Dropout: protected in evaluation mode, and refused in training mode."""

import runpy

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from fedjax_unlearn import ogd
from fedjax_unlearn.models.recommender import TitleCNN
from fedjax_unlearn.ogd import unstored

OLD, NEW = np.float32(np.random.default_rng(0).normal(size=(2, 4, 12)))
NEW = NEW + 1  # So that running statistics drift.


def network():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(12, 16, rngs=rngs),
        nnx.BatchNorm(16, momentum=0.5, rngs=rngs),
        nnx.tanh,
        nnx.Dropout(0.2, rngs=rngs),
        nnx.Linear(16, 2, rngs=rngs),
    )
    model(OLD)  # Moves the statistics from their initial values.
    return model


def evaluate(model):
    model = nnx.clone(model)
    model.eval()
    return np.asarray(model(np.stack([OLD, NEW])))


@nnx.jit
def step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: ((model(NEW) - 1) ** 2).mean())(model))


def optimizer_for(model, projection):
    return nnx.Optimizer(model, optax.chain(optax.sgd(1e-3), projection), wrt=nnx.Param)


def movement(model, optimizer):
    """How far three steps move the evaluation-mode outputs on the old and the new examples."""
    before = evaluate(model)
    for _ in range(3):
        step(model, optimizer)
    return np.abs(evaluate(model) - before).max((1, 2))


@pytest.fixture(scope="module")
def control():
    """The movement without protection. Its statistics are fixed, so only the steps count."""
    model = network()
    model.set_attributes(use_running_average=True)
    return movement(model, optimizer_for(model, optax.identity()))


@pytest.mark.parametrize(
    ("is_stored", "mode_before", "mode_after"),
    [(True, "train", None), (False, "train", None), (False, "eval", "train")],
)
def test_evaluation_outputs_hold_still_in_any_mode(control, is_stored, mode_before, mode_after):
    model = network()
    optimizer = optimizer_for(
        model, ogd.project(8) if is_stored else ogd.project_examples(model, 8)
    )
    model(OLD)  # The statistics to protect are those of the moment of protection.
    getattr(model, mode_before)()
    ogd.protect_nnx(optimizer, model, OLD, variant="all")
    assert model.layers[3].deterministic == (mode_before == "eval")
    if mode_after:
        getattr(model, mode_after)()
    old, new = movement(model, optimizer)
    # What is left is of second order in a step of 1e-3.
    assert old < 0.02 * control[0] and new > 0.1 * control[1]


def test_statistics_that_are_left_free_undo_the_protection(control):
    model = network()
    optimizer = optimizer_for(model, ogd.project(8))
    ogd.protect_nnx(optimizer, model, OLD, variant="all", freeze_statistics=False)
    assert movement(model, optimizer)[0] > control[0]


@pytest.mark.slow
def test_a_replayed_module_survives_a_file(control, tmp_path, monkeypatch):
    monkeypatch.setattr(unstored, "_MAX_DENSE", 0)
    model = network()
    optimizer = optimizer_for(model, ogd.project_examples(model, 9, refresh=True))
    ogd.protect_nnx(optimizer, model, OLD, variant="all")
    np.savez(tmp_path / "state.npz", **ogd.pack(optimizer.opt_state))
    restored = optimizer_for(model, ogd.project_examples(network(), 9, refresh=True))
    params = nnx.state(model, nnx.Param)
    restored.opt_state = ogd.unpack(np.load(tmp_path / "state.npz"), restored.opt_state, params)
    assert movement(model, restored)[0] < 0.02 * control[0]


def test_a_copy_of_the_module_with_old_statistics_is_never_used():
    model = network()
    optimizer = optimizer_for(model, ogd.project_examples(model, 8))
    with pytest.raises(ValueError, match="protect_nnx"):
        ogd.protect_examples(optimizer.opt_state, nnx.state(model, nnx.Param), OLD, variant="all")
    with pytest.raises(TypeError, match=r"Expected an nnx\.Optimizer"):
        ogd.protect_nnx(model, optimizer, OLD)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_linen_batch_norm_is_refused_in_training_mode_only(transform):
    norm = nn.BatchNorm()
    variables = norm.init(jax.random.key(0), OLD, False)

    def protect(is_fixed):
        def apply_fn(params, x):
            return norm.apply(variables | {"params": params}, x, is_fixed, mutable=True)[0]

        state = ogd.project_examples(apply_fn, 4).init(variables["params"])
        call = transform(lambda params, x: ogd.protect_examples(state, params, x, variant="ave"))
        return call(variables["params"], OLD[:1])

    assert ogd.info(protect(True)).rank == 1
    with pytest.raises(ValueError, match="mixes the examples of a batch"):
        protect(False)


def test_the_recommenders_packed_titles_are_no_batch_statistic_under_jit():
    words = jax.random.normal(jax.random.key(0), (8, 15, 4))
    titles = words, np.arange(15) < np.arange(2, 10)[:, None]
    module = TitleCNN()
    params = module.init(jax.random.key(0), *titles)

    def gradients(params):
        return ogd.output_gradients(lambda p, x: module.apply(p, *x).sum(1), params, titles)

    chex.assert_trees_all_close(jax.jit(gradients)(params), gradients(params), atol=1e-5)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.reshape(-1).mean(),
        lambda x: x - x[0],
        lambda x: x[::-1],
        lambda x: x.cumsum(0),
        lambda x: x @ x.T @ x,
    ],
)
def test_other_ways_to_mix_examples_are_refused(mix):
    with pytest.raises(ValueError, match="mixes the examples of a batch"):
        ogd.output_gradients(lambda w, x: mix(x) @ w, np.ones(12, np.float32), OLD)


@pytest.mark.parametrize(
    "harmless",
    [lambda x: x[::-1][::-1], lambda x: x.reshape(1, 12), lambda x: jnp.stack(list(x))],
    ids=["undone", "one example only", "a Python loop"],
)
def test_operations_along_the_batch_that_mix_nothing_are_allowed(harmless):
    found = ogd.output_gradients(lambda w, x: harmless(x) @ w, np.ones(12, np.float32), OLD)
    np.testing.assert_array_equal(found, OLD)


@pytest.mark.slow
def test_the_example_keeps_one_task_while_it_learns_another():
    found = runpy.run_module("examples.keep_a_task_nnx")["found"]
    assert found["protected"][0] > found["plain"][0] + 0.2 and found["protected"][1] > 0.6
