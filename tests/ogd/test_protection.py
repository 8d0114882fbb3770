"""Output gradients, finding a basis in a state, and the errors for bad input."""

import subprocess
import sys
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend import core

from fedjax_unlearn import ogd

RNG = np.random.default_rng(0)
WEIGHTS, INPUTS = np.float32(RNG.normal(size=(5, 3))), np.float32(RNG.normal(size=(4, 5)))
LABELS = np.array([2, 0, 1, 2])


def linear(weights, inputs):
    return inputs @ weights


both_transforms = pytest.mark.parametrize(
    "tx", [ogd.project(4), ogd.project_examples(linear, 4)], ids=["stored", "unstored"]
)


@pytest.mark.parametrize("variant", ogd.VARIANTS)
def test_each_variant_matches_its_closed_form_on_a_linear_model(variant):
    true = np.eye(3)[LABELS]
    others = np.exp(np.float64(INPUTS) @ WEIGHTS) * (1 - true)
    logit_weights = {
        "all": np.broadcast_to(np.eye(3), (4, 3, 3)),
        "ave": np.full((4, 1, 3), 1 / 3),
        "gtl": true[:, None],
        "margin": (true - others / others.sum(1, keepdims=True))[:, None],
    }[variant]
    expected = np.einsum("ni,nkc->nkic", INPUTS, logit_weights).reshape(-1, 5, 3)
    actual = ogd.output_gradients(linear, WEIGHTS, INPUTS, LABELS, variant)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("variant", ogd.VARIANTS)
def test_for_regression_every_variant_is_the_output(variant):
    actual = ogd.output_gradients(linear, WEIGHTS[:, 0], INPUTS, INPUTS[:, 0], variant)
    np.testing.assert_array_equal(actual, INPUTS)


@both_transforms
def test_protected_outputs_of_a_complex_model_do_not_move(tx):
    def real_part(weights, inputs):
        return ((1 + 2j) * inputs @ weights).real

    params = np.complex64(WEIGHTS + 1j * WEIGHTS[::-1])
    state = ogd.protect_examples(tx.init(params), params, INPUTS, LABELS, apply_fn=real_part)
    change = real_part(np.asarray(tx.update(params, state)[0]), INPUTS)
    np.testing.assert_allclose(change[range(4), LABELS], 0, atol=1e-5)
    assert np.abs(change).max() > 0.1


def test_a_stored_basis_takes_examples_block_by_block(reference):
    inputs = np.float32(np.random.default_rng(1).normal(size=(15, 20)))
    params, tx = np.ones((20, 3), np.float32), ogd.project(50)
    state = ogd.protect_examples(tx.init(params), params, inputs, variant="all", apply_fn=linear)
    assert ogd.info(state).rank == 45
    np.testing.assert_allclose(inputs @ tx.update(params, state)[0], 0, atol=1e-5)


@both_transforms
def test_a_traced_label_outside_the_classes_is_counted(tx):
    protect = jax.jit(ogd.protect_examples, static_argnames="apply_fn")
    state = protect(tx.init(WEIGHTS), WEIGHTS, INPUTS, np.array([0, 3, 1, 2]), apply_fn=linear)
    assert ogd.info(state)[:3] == (3, 1, 1)


@both_transforms
def test_dropped_directions_are_warned_of_outside_jit(tx):
    rows = np.eye(15, dtype=np.float32).reshape(15, 5, 3)
    with warnings.catch_warnings(action="error"):
        state = ogd.protect(tx.init(WEIGHTS), rows[:3])
    with pytest.warns(RuntimeWarning, match="capacity of 4, so 2 of the directions") as caught:
        state = ogd.protect(state, rows[3:6])
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        state = ogd.clear(state)
    with pytest.warns(RuntimeWarning, match="3 of the directions hold NaN"):
        ogd.protect(state, rows[:3] * np.nan)


@both_transforms
def test_nothing_to_protect_changes_nothing(tx):
    state = ogd.protect(tx.init(WEIGHTS), np.zeros((0, 5, 3)))
    state = ogd.protect_examples(state, WEIGHTS, INPUTS[:0], LABELS[:0], apply_fn=linear)
    chex.assert_trees_all_equal(state, tx.init(WEIGHTS))
    np.testing.assert_array_equal(tx.update(WEIGHTS, state)[0], WEIGHTS)


@both_transforms
def test_every_matrix_product_asks_for_the_highest_precision(tx):
    def step(state):
        state = ogd.protect(state, jnp.ones((2, 5, 3)))
        if tx.init(WEIGHTS).settings.apply_fn:
            state = ogd.protect_examples(state, WEIGHTS, INPUTS, LABELS)
        return tx.update(WEIGHTS, state)

    def precisions(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "dot_general":
                yield eqn.params["precision"]
            for inner in core.jaxprs_in_params(eqn.params):
                yield from precisions(inner)

    found = set(precisions(jax.make_jaxpr(step)(tx.init(WEIGHTS)).jaxpr))
    assert found == {(jax.lax.Precision.HIGHEST,) * 2}


def test_named_bases_are_found_in_any_pytree():
    tx = optax.chain(ogd.project_examples(linear, 4, name="a"), ogd.project(1, name="b"))
    state = {"round": 7, "optimizer": tx.init(WEIGHTS)}
    assert sum(map(ogd.is_basis, jax.tree.leaves(state, is_leaf=ogd.is_basis))) == 2
    state = ogd.protect_examples(state, WEIGHTS, INPUTS, LABELS, name="a")
    assert (ogd.info(state, name="a").rank, ogd.info(state, name="b").rank) == (4, 0)
    assert state["round"] == 7
    with pytest.raises(ValueError, match=r"several bases, named \['a', 'b'\]"):
        ogd.clear(state)
    with pytest.raises(ValueError, match="No basis is named 'c'"):
        ogd.info(state, name="c")


def empty():
    return ogd.project(4).init({"w": WEIGHTS})


def gradients(apply_fn=linear, inputs=INPUTS, labels=LABELS, variant="gtl"):
    return ogd.output_gradients(apply_fn, WEIGHTS, inputs, labels, variant)


BAD_CALLS = {
    "positive integer, not 0": lambda: ogd.project(0),
    "positive integer, not 2.5": lambda: ogd.project_examples(linear, 2.5),
    "static_args": lambda: optax.inject_hyperparams(ogd.project)(4).init(WEIGHTS),
    "Unknown when_full 'pca'": lambda: ogd.project(4, when_full="pca"),
    "apply_fn must be a function": lambda: ogd.project_examples(4, linear),
    "holds no basis": lambda: ogd.info(optax.adam(0.1).init(WEIGHTS)),
    "add a leading axis": lambda: ogd.protect(empty(), {"w": WEIGHTS}),
    r"no leaf at \['w'\]": lambda: ogd.protect(empty(), {"v": WEIGHTS[None]}),
    "updates have shape": lambda: ogd.project(4).update({"w": INPUTS}, empty()),
    "Pass `apply_fn=`": lambda: ogd.protect_examples(empty(), {"w": WEIGHTS}, INPUTS, LABELS),
    "Unknown variant 'GTL'": lambda: gradients(variant="GTL"),
    "need labels": lambda: gradients(labels=None),
    "4 integer class indices": lambda: gradients(labels=np.eye(3)[LABELS]),
    "Label 3 is not one of the 3": lambda: gradients(labels=LABELS + 1),
    "shared leading axis": lambda: gradients(inputs=(INPUTS, INPUTS[:2])),
    "must return one array": lambda: gradients(lambda w, x: (x @ w, x)),
    "real logits": lambda: gradients(lambda w, x: (x @ w).argmax(1)),
    "ridge must be": lambda: ogd.project_off(linear, WEIGHTS, INPUTS, LABELS, WEIGHTS, ridge=-1),
    "mask must have": lambda: ogd.project_off(linear, WEIGHTS, INPUTS, LABELS, WEIGHTS, mask=[1]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_names_its_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()


def test_importing_ogd_loads_nothing_beyond_jax_optax_and_numpy():
    script = (
        "import sys, jax, numpy, optax; top = lambda: {m.split('.')[0] for m in sys.modules}; "
        "before = top(); import fedjax_unlearn.ogd; "
        "print(*top() - before - sys.stdlib_module_names)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["fedjax_unlearn"], result.stderr
