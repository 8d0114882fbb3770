"""The unstored basis and `project_off` against explicit float64 Jacobians, for many models."""

import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fedjax_unlearn import ogd
from fedjax_unlearn.ogd import jacobian, unstored

SIZE = 6


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, grad: (grad / 2,))

# Each leaf of one model is used in its own way: shape, its features, and its expected form.
USES = {
    "dense": ((5, 3), lambda w, b: b["x"] @ w, "Outer"),
    "wide": ((5, 7), lambda w, b: jax.jit(jnp.dot)(b["x"], w), "Outer"),
    "transposed": ((3, 5), lambda w, b: b["x"] @ w.T, "Outer"),
    "heads": ((5, 2, 2), lambda w, b: jnp.einsum("ni,ihd->nhd", b["x"], w), "Outer"),
    "custom_vjp": ((5, 3), lambda w, b: halve_gradient(b["x"] @ w), "Outer"),
    "embedding": ((12, 3), lambda w, b: w[b["ids"]], "Lookup"),
    "filled": ((9, 3), lambda w, b: jnp.take(w, b["ids"], axis=0, fill_value=0), "Lookup"),
    "clipped": ((9,), lambda w, b: jnp.take(w, b["ids"], mode="clip"), "Lookup"),
    "stopped": ((5, 3), lambda w, b: b["x"] @ lax.stop_gradient(w), "Zero"),
    "interleaved": ((2, 5, 2), lambda w, b: jnp.einsum("ni,hid->nhd", b["x"], w), "Dense"),
    "shared": ((5, 5), lambda w, b: halve_gradient(jnp.tanh(b["x"] @ w)) @ w, "Dense"),
    "tied": ((12, 3), lambda w, b: w[b["ids"][:, 0]] @ w.T, "Dense"),
    "rescaled": ((5, 3), lambda w, b: b["x"] @ (w * jnp.abs(w)), "Dense"),
    "sequence": ((2, 3), lambda w, b: b["sequence"] @ w, "Dense"),
    "convolution": ((2, 4, 2), lambda w, b: lax.conv(b["sequence"], w, (1,), "VALID"), "Dense"),
    "recurrent": (
        (5, 5),
        lambda w, b: lax.scan(lambda h, _: (jnp.tanh(h @ w), None), b["x"], length=2)[0],
        "Dense",
    ),
}


def zoo(params, batch):
    features = [USES[name][1](w, batch).reshape(len(batch["x"]), -1) for name, w in params.items()]
    features = jnp.sin(jnp.concatenate(features, axis=1))
    return jnp.stack([features[:, i::3].sum(1) for i in range(3)], axis=1)


def draw(seed, names=USES):
    rng = np.random.default_rng(seed)
    params = {name: np.float32(rng.normal(size=USES[name][0]) / 2) for name in sorted(names)}
    batch = {
        "x": np.float32(rng.normal(size=(SIZE, 5))),
        "sequence": np.float32(rng.normal(size=(SIZE, 4, 2))),
        "ids": rng.integers(5, 12, (SIZE, 3)),
    }
    return params, batch, rng.integers(0, 3, SIZE)


def small(seed):
    return draw(seed, ["dense", "embedding", "shared"])


def forms(state):
    return [type(column).__name__ for column in state.span.jacobians[0].columns]


def assert_projects_off(reference, tx, state, rows, like):
    update = reference.random_like(like, 9)
    actual = reference.vector(tx.update(update, state)[0])
    # Entries are of order one, and the rows' condition number is under a hundred.
    np.testing.assert_allclose(
        actual, reference.residual(rows, reference.vector(update)), atol=2e-5
    )


@pytest.fixture
def replay(monkeypatch):
    """Treats a small model as a large one, and returns a function to set the chunk's size."""
    monkeypatch.setattr(unstored, "_MAX_DENSE", 0)
    return lambda floats: monkeypatch.setattr(jacobian, "CHUNK_FLOATS", floats)


def fresh(apply_fn):
    """The same model under a new identity, which no cached program knows."""
    return lambda params, batch: apply_fn(params, batch)


@pytest.mark.slow
@pytest.mark.parametrize("rest", ["Dense", "Replayed"])
def test_every_use_of_a_weight_is_projected_exactly_and_shortcuts_apply(reference, request, rest):
    if rest == "Replayed":
        request.getfixturevalue("replay")
    params, batch, labels = draw(0)
    tx = ogd.project_examples(fresh(zoo), SIZE)
    state = ogd.protect_examples(tx.init(params), params, batch, labels)
    assert forms(state) == [USES[name][2].replace("Dense", rest) for name in params]
    rows = reference.rows(ogd.output_gradients(zoo, params, batch, labels))
    assert_projects_off(reference, tx, state, rows, params)


def lose_a_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.extend.core", None)


def lose_an_attribute(monkeypatch):
    monkeypatch.delattr("jax.extend.core.primitives.jit_p")


def lose_a_parameter(monkeypatch):
    make_jaxpr = jax.make_jaxpr

    def trace(fn, *args):
        closed = make_jaxpr(fn)(*args)
        for eqn in closed.eqns:
            eqn.params = {key: x for key, x in eqn.params.items() if key != "dimension_numbers"}
        return closed

    monkeypatch.setattr(jax, "make_jaxpr", lambda fn: lambda *args: trace(fn, *args))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change_jax", "rest"),
    [(lose_a_module, "Dense"), (lose_an_attribute, "Dense"), (lose_a_parameter, "Replayed")],
)
def test_unreadable_jaxprs_give_a_warning_and_the_same_projection(
    reference, request, monkeypatch, change_jax, rest
):
    if rest == "Replayed":
        request.getfixturevalue("replay")
    params, batch, labels = small(0)
    rows = reference.rows(ogd.output_gradients(zoo, params, batch, labels))
    tx = ogd.project_examples(fresh(zoo), SIZE)
    change_jax(monkeypatch)
    with pytest.warns(RuntimeWarning, match="cannot read the jaxprs of JAX"):
        state = ogd.protect_examples(tx.init(params), params, batch, labels)
    assert forms(state) == [rest] * 3
    assert_projects_off(reference, tx, state, rows, params)


@pytest.mark.slow
@pytest.mark.parametrize("chunk_floats", [25, 100], ids=["row by row", "in chunks"])
@pytest.mark.filterwarnings("ignore:.*are not protected")
def test_replayed_calls_and_explicit_directions_make_one_span(reference, replay, chunk_floats):
    replay(chunk_floats)
    tx = ogd.project_examples(fresh(zoo), 20)
    state, rows = tx.init(small(0)[0]), []
    for seed in (0, 1):
        params, batch, labels = small(seed)
        batch["x"][0] = np.nan
        state = ogd.protect_examples(state, params, batch, labels)
        rows.append(reference.rows(ogd.output_gradients(zoo, params, batch, labels))[1:])
    directions = reference.random_like(params, 3, (2,))
    state = ogd.protect(state, directions)
    assert "Replayed" in forms(state)
    assert ogd.info(state)[:3] == (2 * SIZE, 2, 2)
    rows = np.concatenate([*rows, reference.rows(directions)])
    assert_projects_off(reference, tx, state, rows, params)


def test_a_call_may_bring_its_own_model_and_be_jitted(reference):
    params, batch, labels = small(0)
    shifted = jax.tree_util.Partial(
        lambda shift, params, batch: zoo(params, batch | {"x": batch["x"] + shift}), jnp.ones(5)
    )
    tx = ogd.project_examples(zoo, 20)
    state = ogd.protect_examples(tx.init(params), params, batch, labels)
    state = jax.jit(ogd.protect_examples)(state, params, batch, labels, apply_fn=shifted)
    rows = [reference.rows(ogd.output_gradients(f, params, batch, labels)) for f in (zoo, shifted)]
    assert_projects_off(reference, tx, state, np.concatenate(rows), params)


@pytest.mark.filterwarnings("ignore:.*are not protected")
def test_duplicates_add_no_rank_and_overflow_is_counted(reference):
    params, batch, labels = small(0)
    tx = ogd.project_examples(zoo, 2 * SIZE)
    state = tx.init(params)
    for examples in ((batch, labels), (batch, labels), small(1)[1:]):
        state = ogd.protect_examples(state, params, *examples)
    assert ogd.info(state)[:3] == (SIZE, SIZE, 0)
    rows = reference.rows(ogd.output_gradients(zoo, params, batch, labels))
    assert_projects_off(reference, tx, state, rows, params)
    chex.assert_trees_all_equal(ogd.clear(state), tx.init(params))


def test_refresh_retakes_earlier_gradients_at_the_new_parameters(reference):
    (old_params, *first), (params, *second) = small(0), small(1)
    tx = ogd.project_examples(zoo, 20, refresh=True)
    state = ogd.protect_examples(tx.init(params), old_params, *first)
    state = ogd.protect_examples(state, params, *second)
    rows = [reference.rows(ogd.output_gradients(zoo, params, *task)) for task in (first, second)]
    assert_projects_off(reference, tx, state, np.concatenate(rows), params)


def linear(weights, inputs):
    return inputs @ weights


def elementwise(weights, inputs):
    return (inputs * weights).sum(1)


def test_one_jitted_step_takes_spans_of_directions_and_of_examples():
    weights, rows = np.ones(3, np.float32), np.eye(2, 3, dtype=np.float32)
    tx = ogd.project_examples(elementwise, 4)
    empty, update = tx.init(weights), jax.jit(tx.update)
    states = ogd.protect(empty, rows), ogd.protect_examples(empty, weights, rows)
    assert jax.tree.structure(states[0]) != jax.tree.structure(states[1])
    for state in states:
        np.testing.assert_allclose(update(weights, state)[0], [0, 0, 1], atol=1e-6)


@pytest.mark.parametrize(("model", "condition"), [(linear, 1), (linear, 1e3), (elementwise, 1e2)])
def test_it_agrees_with_least_squares_up_to_the_documented_condition(
    reference, replay, model, condition
):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, 20)))[0] for n in (20, 200))
    scales = 10 ** rng.uniform(-6, 6, (20, 1))
    rows = np.float32(scales * (left * np.geomspace(1, 1 / condition, 20) @ right.T))
    update = np.float32(rng.normal(size=200))
    tx = ogd.project_examples(model, 20)
    state = ogd.protect_examples(tx.init(update), update, rows)
    assert forms(state) == ["Outer" if model is linear else "Replayed"]
    error = tx.update(update, state)[0] - reference.residual(np.float64(rows), update)
    assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(update)


def test_the_state_survives_donation_of_the_parameters(reference, replay):
    params = jnp.ones(5)
    inputs = small(0)[1]["x"][:2]
    tx = ogd.project_examples(lambda w, x: (x * w**2).sum(1), 2)
    state = ogd.protect_examples(tx.init(params), params, inputs)
    jax.jit(lambda w: w + 1, donate_argnums=0)(params)
    assert params.is_deleted()
    assert_projects_off(reference, tx, state, np.float64(inputs), np.ones(5, np.float32))


def test_a_large_dense_model_never_forms_its_jacobian():
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((2000, 2000), (200, 2000))]

    def project(weights, inputs):
        return ogd.project_off(lambda w, x: jnp.tanh(x @ w).sum(1), weights, inputs, None, weights)

    memory = jax.jit(project).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 5 * 4 * 2000**2  # The Jacobian is 200 such matrices.


@pytest.mark.parametrize(("variant", "chunk_floats"), [("margin", 2**24), ("all", 100)])
def test_project_off_is_the_ridge_formula_on_the_real_rows(
    reference, replay, variant, chunk_floats
):
    replay(chunk_floats)
    params, batch, labels = small(0)
    vector, mask = reference.random_like(params, 1), np.array([0, 1, 1, 0, 1, 1], bool)
    rows = reference.rows(ogd.output_gradients(zoo, params, batch, labels, variant))
    rows = rows[np.repeat(mask, len(rows) // SIZE)]
    gram, flat = rows @ rows.T, reference.vector(vector)
    damped = gram + 0.01 * gram.diagonal().mean() * np.eye(len(gram))

    batch["x"][0], labels[3] = np.nan, -1  # Padding may hold anything.
    project = jax.jit(
        lambda mask: ogd.project_off(
            zoo, params, batch, labels, vector, variant=variant, ridge=0.01, mask=mask
        )
    )
    expected = flat - rows.T @ np.linalg.solve(damped, rows @ flat)
    np.testing.assert_allclose(reference.vector(project(mask)), expected, atol=2e-5)
    chex.assert_trees_all_equal(project(np.zeros(SIZE, bool)), vector)


def test_project_off_a_zero_jacobian_returns_the_vector():
    vector = jnp.arange(3.0)
    actual = ogd.project_off(linear, vector, jnp.zeros((2, 3)), None, vector, ridge=0.0)
    np.testing.assert_array_equal(actual, vector)


def test_a_stiffness_makes_project_off_an_implicit_step():
    rng = np.random.default_rng(0)
    rows, vector, stiffness = rng.normal(size=(4, 6)), rng.normal(size=6), np.array([0, 0.1, 1, 9])
    expected = np.linalg.solve(np.eye(6) + rows.T * stiffness @ rows, vector)
    actual = ogd.project_off(
        linear,
        jnp.zeros(6),
        jnp.float32(rows),
        None,
        jnp.float32(vector),
        ridge=0.0,
        stiffness=stiffness,
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_sample_is_stiffened_to_resist_as_all_examples_would():
    rng = np.random.default_rng(0)
    vector, samples = rng.normal(size=200), rng.normal(size=(100, 20, 200))

    def lost(sampled):
        options = {"ridge": 0.0, "stiffness": 0.002, "sampled": sampled}
        params, rows, start = jnp.zeros(200), jnp.float32(samples), jnp.float32(vector)
        each = lax.map(lambda x: ogd.project_off(linear, params, x, None, start, **options), rows)
        left = np.mean(np.asarray(each), 0)
        return 1 - left @ vector / (vector @ vector)

    # All examples together have the identity as their mean outer product.
    expected = 1 - 1 / (1 + 20 * 0.002)
    assert lost(True) == pytest.approx(expected, rel=0.08)
    assert lost(False) < 0.8 * expected


def test_a_given_movement_stands_in_for_the_linear_estimate():
    rng = np.random.default_rng(0)
    rows, vector, movement = rng.normal(size=(3, 6)), rng.normal(size=6), np.array([1, -2, np.nan])
    expected = vector - np.linalg.pinv(rows[:2]) @ movement[:2]
    args = linear, jnp.zeros(6), jnp.float32(rows), None, jnp.float32(vector)
    actual = ogd.project_off(*args, ridge=0.0, mask=np.isfinite(movement), movement=movement)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"movement must have shape \(3,\)"):
        ogd.project_off(*args, movement=movement[:2])
