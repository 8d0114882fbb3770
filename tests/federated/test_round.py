import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import federated, models, ogd
from fedjax_unlearn.federated import schedule

# Values are of order one and pass through some tens of float32 operations.
ROUNDING = 2e-6


def batches(clients, index, batch_size, epochs, round=0):
    """The positions of each of a client's batches. `test_schedule` checks these."""
    size = clients.sizes[index]
    words = schedule.client_bits(np.uint32(0), np.int32(round), clients.hashes[index])
    for step in range(epochs * -(-size // batch_size)):
        positions, mask = jax.jit(schedule.batch_positions, static_argnums=3)(
            words, size, step, batch_size
        )
        yield np.asarray(positions)[np.asarray(mask)]


def reference_update(w, x, y, steps, lr, momentum=0.0, prox=0.0):
    start, velocity, x = w, 0, np.float64(x)
    for rows in steps:
        grad = 2 * x[rows].T @ (x[rows] @ w - y[rows]) / len(rows) + prox * (w - start)
        velocity = momentum * velocity + grad
        w = w - lr * velocity
    return w - start


@functools.cache
def compiled_round(model, **options):
    options = {"client_optimizer": optax.sgd(0.05), "batch_size": 4} | options
    algorithm = federated.fed_avg(model, **options)
    return functools.partial(jax.jit(algorithm.step), algorithm.init(0))


def one_round(model, examples, **options):
    return compiled_round(model, **options)(federated.pack_clients(examples))


@pytest.mark.parametrize("weighting", ["uniform", "examples"])
@pytest.mark.parametrize("chunk_size", [1, 3])
def test_rounds_match_a_float64_reference(line, examples, weighting, chunk_size):
    algorithm = federated.fed_avg(
        line,
        client_optimizer=optax.chain(federated.proximal(0.3), optax.sgd(0.05, momentum=0.5)),
        server_optimizer=optax.sgd(0.7, momentum=0.9),
        batch_size=4,
        local_epochs=2,
        client_lr_decay=0.5,
        weighting=weighting,
        chunk_size=chunk_size,
    )
    clients, state = federated.pack_clients(examples), algorithm.init(0)
    w, velocity = np.float64(state.params), 0
    weights = [len(y) if weighting == "examples" else 1 for _, y in examples.values()]
    for round in range(2):
        updates = [
            reference_update(w, x, y, batches(clients, i, 4, 2, round), 0.05 / 2**round, 0.5, 0.3)
            for i, (x, y) in enumerate(examples.values())
        ]
        velocity = 0.9 * velocity + np.average(updates, axis=0, weights=weights)
        w = w + 0.7 * velocity
        with jax.numpy_dtype_promotion("strict"):
            state, info = jax.jit(algorithm.step)(state, clients)
        np.testing.assert_allclose(state.params, w, atol=ROUNDING)
        norms = np.linalg.norm(updates, axis=1)
        np.testing.assert_allclose(info.slots.norms[:5], norms, atol=ROUNDING)


@pytest.mark.slow
def test_chunk_size_and_device_count_change_only_rounding(examples):
    model = models.as_model(models.MLP(1, (8,)), models.ModelSpec((3,), 1, "regression"))
    if jax.default_backend() != "cpu" and jax.device_count() == 1:
        pytest.skip("It takes two devices.")
    assert jax.device_count() > 1
    results = [
        one_round(
            model,
            examples,
            client_optimizer=optax.sgd(0.05, momentum=0.9),
            clients_per_round=4,
            chunk_size=chunk_size,
            mesh=federated.client_mesh(jax.devices()[:num_devices]),
        )[0].params
        for chunk_size, num_devices in [(1, 1), (4, 1), (1, 2), (3, 2)]
    ]
    chex.assert_trees_all_close(*jax.device_get(results), atol=ROUNDING)


def test_leaving_a_client_out_changes_no_other_update(line, examples):
    _, everyone = one_round(line, examples, keep_updates=True)
    del examples["b"]
    _, others = one_round(line, examples, keep_updates=True)
    np.testing.assert_array_equal(
        everyone.slots.updates[np.array([0, 2, 3, 4])], others.slots.updates
    )


def test_a_client_that_is_not_finite_is_left_out_and_shown(line, examples):
    examples["c"][1][0] = np.nan
    state, info = one_round(line, examples)
    del examples["c"]
    np.testing.assert_allclose(state.params, one_round(line, examples)[0].params, atol=ROUNDING)
    assert info.cohort[info.left_out].tolist() == [2]


def test_an_empty_client_is_never_sampled(line, examples):
    empty = {"0": (np.zeros((0, 3), np.float32), np.zeros(0, np.float32))}
    state, info = one_round(line, examples | empty, weighting="uniform", clients_per_round=6)
    expected, _ = one_round(line, examples, weighting="uniform")
    np.testing.assert_allclose(state.params, expected.params, atol=ROUNDING)
    assert 0 not in info.cohort.tolist()


def test_an_empty_cohort_changes_only_the_round(line, examples):
    algorithm = federated.fed_avg(
        line, client_optimizer=optax.sgd(0.1), server_optimizer=optax.adam(0.1), batch_size=4
    )
    clients = federated.pack_clients(examples)
    before, _ = jax.jit(algorithm.step)(algorithm.init(0), clients)
    after, _ = jax.jit(algorithm.step)(before, clients._replace(sizes=0 * clients.sizes))
    chex.assert_trees_all_equal(after, before._replace(round=before.round + 1))


@pytest.mark.parametrize("table_lr", [None, 0.25])
def test_table_rows_are_averaged_over_the_clients_that_touched_them(table_lr):
    model = federated.Model(
        lambda key: {"table": jnp.zeros(4)},
        lambda params, inputs: params["table"][inputs["id"]],
        federated.squared_error,
        tables=(federated.Table("table", "id", gain=2.0, prior=1.0),),
    )
    examples = {
        "a": ({"id": np.array([1, 2])}, np.float32([4, 8])),
        "b": ({"id": np.array([1])}, np.float32([2])),
    }
    state, _ = one_round(model, examples, client_optimizer=optax.sgd(0.25), table_lr=table_lr)
    # One step moves a row by 0.25 * 2 * label / batch: a by (1, 2), and b by 1.
    expected = [0, 2 * (1 + 1) / (2 + 1), 2 * 2 / (1 + 1), 0]
    np.testing.assert_allclose(state.params["table"], expected, atol=ROUNDING)


@pytest.mark.parametrize("side", ["client_optimizer", "server_optimizer"])
def test_a_projection_holds_on_either_side(line, examples, side):
    options = {"client_optimizer": optax.sgd(0.05), "server_optimizer": optax.sgd(1.0)}
    options[side] = optax.chain(options[side], ogd.project(1))
    algorithm = federated.fed_avg(line, batch_size=4, chunk_size=2, **options)
    direction = jnp.array([1.0, 2.0, -1.0])
    before = ogd.protect(algorithm.init(0), direction[None])
    after, _ = jax.jit(algorithm.step)(before, federated.pack_clients(examples))
    change = after.params - before.params
    assert abs(change @ direction) < ROUNDING and np.linalg.norm(change) > 0.01


@pytest.mark.slow
def test_rounds_can_be_scanned_and_vmapped_over_seeds(line, examples):
    algorithm = federated.fed_avg(
        line, client_optimizer=optax.sgd(0.05), batch_size=4, clients_per_round=2
    )
    clients = federated.pack_clients(examples)

    def train(seed):
        step = lambda state, _: algorithm.step(state, clients)  # noqa: E731
        return jax.lax.scan(step, algorithm.init(seed), length=3)[0].params

    together = jax.jit(jax.vmap(train))(jnp.arange(2))
    np.testing.assert_allclose(together[1], jax.jit(train)(1), atol=ROUNDING)
    assert not np.allclose(together[0], together[1])
