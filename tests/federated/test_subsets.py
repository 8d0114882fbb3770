"""The selector seam: `Clients.keep`, and a selector's functions inside the round."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import federated, models
from fedjax_unlearn.federated import schedule

# Values are of order one and pass through some tens of float32 operations.
ROUNDING = 2e-6
MOMENTUM = {"client_optimizer": optax.sgd(0.05, momentum=0.5), "batch_size": 4}


def own_rows(clients, index):
    return slice(clients.offsets[index], clients.offsets[index] + clients.sizes[index])


def probe():
    """Keeps half at random, and records in its state what each of its functions was given."""

    def total(client, value_fn):
        return client.sum(lambda block: jnp.sum(value_fn(block), where=block.mask))

    return federated.Selector(
        score_fn=lambda state, message, block: 0.5,
        init_fn=lambda key, server, block: (
            {"draw": jax.random.uniform(key)} | dict.fromkeys(("measured", "kept", "reward"), 0.0)
        ),
        broadcast_fn=lambda server: server.data,
        measure_fn=lambda message, block: message * block.labels,
        fit_fn=lambda state, _, client: state | {"measured": total(client, lambda b: b.measured)},
        judge_fn=lambda server: server.params.sum(),
        update_fn=lambda state, _, client, reward: (
            state | {"kept": total(client, lambda b: jnp.float32(b.keep)), "reward": reward}
        ),
        data=np.float32(2),
    )


@pytest.mark.parametrize(("weighting", "chunk_size"), [("examples", 1), ("uniform", 3)])
def test_masked_training_matches_a_float64_reference(line, examples, weighting, chunk_size):
    clients = federated.pack_clients(examples)
    keep = np.zeros(len(clients.labels), bool)
    # Client "a" keeps nothing, and "d" has four batches for its two examples.
    keep[[1, 2, 4, 5, 6, 7, 9, 11, 13, 20, 26]] = True
    clients.inputs[~keep] = np.nan
    algorithm = federated.fed_avg(line, weighting=weighting, chunk_size=chunk_size, **MOMENTUM)
    before = algorithm.init(0)
    after, info = jax.jit(algorithm.step)(before, clients._replace(keep=keep))

    updates, counts = [], []
    for index, (x, y) in enumerate(examples.values()):
        w, velocity, own = np.float64(before.params), 0, keep[own_rows(clients, index)]
        words = schedule.client_bits(np.uint32(0), np.int32(0), clients.hashes[index])
        for step in range(-(-len(y) // 4)):
            positions, mask = jax.jit(schedule.batch_positions, static_argnums=3)(
                words, np.int32(len(y)), step, 4
            )
            if rows := [at for at in np.asarray(positions)[np.asarray(mask)] if own[at]]:
                velocity = 0.5 * velocity + 2 * x[rows].T @ (x[rows] @ w - y[rows]) / len(rows)
                w = w - 0.05 * velocity
        updates.append(w - before.params)
        counts.append(own.sum() if weighting == "examples" else own.any())
    expected = before.params + np.average(updates, axis=0, weights=counts)
    np.testing.assert_allclose(after.params, expected, atol=ROUNDING)
    assert info.slots.weights[:5].tolist() == counts and not info.left_out.any()


def test_masked_rows_touch_no_table_row():
    model = federated.Model(
        lambda key: {"table": jnp.zeros(4)},
        lambda params, inputs: params["table"][inputs["id"]],
        federated.squared_error,
        tables=(federated.Table("table", "id"),),
    )
    clients = federated.pack_clients({"a": ({"id": np.array([1, 2])}, np.float32([4, 8]))})
    selector = federated.Selector(lambda state, message, block: block.inputs["id"] == 2)
    algorithm = federated.fed_avg(model, table_lr=0.25, selector=selector, **MOMENTUM)
    state, info = jax.jit(algorithm.step)(algorithm.init(0), clients)
    assert state.params["table"].tolist() == [0, 0, 4, 0]
    assert info.totals.row_counts["table"].tolist() == [0, 0, 1, 0]


@pytest.mark.slow
def test_masked_rows_stay_out_of_the_statistics():
    class Normalised(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(1)(nn.BatchNorm(use_running_average=not train, momentum=0.0)(x))

    model = models.as_model(Normalised(), models.ModelSpec((1,), 1, "regression"))
    x = np.float32([[1], [3], [100]])
    selector = federated.Selector(lambda state, message, block: block.labels < 50)
    algorithm = federated.fed_avg(model, selector=selector, **MOMENTUM)
    clients = federated.pack_clients({"a": (x, x[:, 0])})
    state, _ = jax.jit(algorithm.step)(algorithm.init(0), clients)
    assert state.stats["batch_stats"]["BatchNorm_0"]["mean"].tolist() == [2]


@pytest.mark.slow
def test_a_selector_gets_its_own_examples_and_reward_on_two_devices(line, examples):
    rng = np.random.default_rng(1)
    examples["f"] = np.float32(rng.normal(size=(150, 3))), np.float32(rng.normal(size=150))
    clients = federated.pack_clients(examples)
    algorithm = federated.fed_avg(
        line,
        selector=probe(),
        clients_per_round=5,
        chunk_size=3,
        mesh=federated.client_mesh(jax.devices()[:2]),
        keep_updates=True,
        **MOMENTUM,
    )
    before = jax.jit(algorithm.init)(0, clients)
    with jax.numpy_dtype_promotion("strict"):
        after, info = jax.jit(algorithm.step)(before, clients, np.float32(3))
    replay = jax.jit(algorithm.train_cohort)
    subset = replay(before, clients._replace(keep=info.keep), info.cohort)
    full = replay(before, clients, info.cohort)
    chex.assert_trees_all_close(subset.totals, info.totals, rtol=ROUNDING)

    assert 5 in info.cohort
    expected = jax.tree.map(np.array, before.selectors)
    for seat, index in enumerate(info.cohort.tolist()):
        expected["measured"][index] = 3 * clients.labels[own_rows(clients, index)].sum()
        expected["kept"][index] = info.keep[own_rows(clients, index)].sum()
        expected["reward"][index] = (subset.slots.updates - full.slots.updates)[seat].sum()
    # The largest sum has 150 terms of order three.
    chex.assert_trees_all_close(jax.device_get(after.selectors), expected, atol=2e-5)
    assert info.keep.sum() == expected["kept"].sum()


def test_leaving_a_client_out_changes_no_other_selector_or_draw(line, examples):
    algorithm = federated.fed_avg(line, selector=probe(), **MOMENTUM)

    def by_id(examples):
        clients = federated.pack_clients(examples)
        state, info = jax.device_get(
            jax.jit(algorithm.step)(jax.jit(algorithm.init)(0, clients), clients)
        )
        return {
            name: (info.keep[own_rows(clients, i)], {k: v[i] for k, v in state.selectors.items()})
            for i, name in enumerate(examples)
        }

    examples["f"] = examples["a"]
    everyone = by_id(examples)
    assert len({float(state["draw"]) for _, state in everyone.values()}) == 6
    del examples["b"], everyone["b"]
    chex.assert_trees_all_equal(by_id(examples), everyone)


def test_examples_are_drawn_independently_with_their_scores():
    words = schedule.client_bits(np.uint32(0), np.arange(400), np.uint32([1, 2]))
    keep = np.asarray(jax.vmap(schedule.keep_draws, (0, None))(words, np.arange(400))) < 0.25
    # Each mean has a deviation of 0.022, and this is 4.5 of them.
    assert max(np.abs(keep.mean(axis) - 0.25).max() for axis in (0, 1)) < 0.1
    assert abs((keep[:, 1:] & keep[:, :-1]).mean() - 0.25**2) < 0.003


def test_a_selector_that_picks_nothing_changes_only_the_round(line, examples):
    nothing = federated.Selector(lambda state, message, block: 0.0)
    algorithm = federated.fed_avg(
        line, selector=nothing, server_optimizer=optax.adam(0.1), **MOMENTUM
    )
    before = algorithm.init(0)
    after, info = jax.jit(algorithm.step)(before, federated.pack_clients(examples))
    chex.assert_trees_all_equal(after, before._replace(round=before.round + 1))
    chex.assert_tree_all_finite(info)
    assert not info.left_out.any() and not info.keep.any()


def test_a_selector_hides_no_fault_and_stores_none(line, examples):
    examples["c"][1][0] = np.nan
    selector = probe()._replace(score_fn=lambda state, message, block: 1 + 0 * block.labels)
    clients = federated.pack_clients(examples)
    algorithm = federated.fed_avg(line, selector=selector, **MOMENTUM)
    state, info = jax.jit(algorithm.step)(jax.jit(algorithm.init)(0, clients), clients)
    assert info.cohort[info.left_out].tolist() == [2]
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize(("selector", "score"), [(None, 1), (probe(), 0.5)])
def test_scores_are_zero_for_padding_and_for_rows_ruled_out(line, examples, selector, score):
    clients = federated.pack_clients(examples)
    clients = clients._replace(keep=np.arange(32) != 3)
    algorithm = federated.fed_avg(line, selector=selector, clients_per_round=1, **MOMENTUM)
    scores = jax.jit(algorithm.scores)(jax.jit(algorithm.init)(0, clients), clients)
    np.testing.assert_array_equal(scores, score * (clients.keep & (np.arange(32) < 27)))


def test_misuse_is_named(line, examples):
    clients = federated.pack_clients(examples)
    algorithm = federated.fed_avg(line, selector=probe(), **MOMENTUM)
    with pytest.raises(ValueError, match=r"init\(seed, clients\)"):
        algorithm.step(algorithm.init(0), clients)
    with pytest.raises(ValueError, match=r"must be bool\[32\]"):
        algorithm.init(0, clients._replace(keep=np.ones(27, bool)))
