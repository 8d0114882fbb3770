import jax
import numpy as np
import optax
import pytest

from fedjax_unlearn import federated, unlearning
from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import records
from tests import samples


def test_training_in_parts_is_training_in_one():
    federation, whole, history = samples.trained(samples.line_federation("abcde"), 5)
    _, part, first = samples.trained(federation, 2)
    state, both = federation.train(part, 3, first)
    assert trees.same_bits(state, whole) and (first.stop, both.stop) == (2, 5)
    assert trees.same_bits([one.totals for one in both], [one.totals for one in history])


def test_a_late_client_trains_from_its_round_on():
    _, _, history = samples.trained(samples.line_federation("abcde", joined={"c": 2}), 4)
    assert [len(record.cohort) for record in history] == [4, 4, 5, 5]


def test_a_cohort_trains_from_parameters_of_each_clients_own():
    federation = samples.line_federation("abcde")
    state, starts = (
        federation.init(0),
        list(np.float32(np.random.default_rng(0).normal(size=(11, 7)))),
    )
    cohort = np.arange(11) % 5
    together = records.as_matrix(federation.train_cohort(state, cohort, starts=starts))
    for client, start, update in zip(cohort, starts, together, strict=True):
        x, y = samples.rows_of("abcde"[client], regression=True)
        x = np.c_[np.float64(x), np.ones(len(y))]
        np.testing.assert_allclose(update, -0.2 * x.T @ (x @ start - y) / len(y), atol=2e-6)


def test_the_update_transform_acts_on_each_client_before_the_sum():
    clip = optax.clip_by_global_norm(0.3)
    (free,), (clipped,) = (
        samples.trained(samples.line_federation("abcde", update_transform=tx), 1, "full")[2]
        for tx in (None, clip)
    )
    assert free.norms.max() > 0.3
    expected = records.as_matrix(free) * np.minimum(1, 0.3 / free.norms)[:, None]
    np.testing.assert_allclose(clipped.totals.updates, free.weights @ expected, atol=1e-5)


def test_frozen_parameters_are_arguments_of_the_round_and_stay_out_of_the_history():
    rng = np.random.default_rng(0)
    params = {"body": np.float32(rng.normal(size=(6, 500)) / 30), "head": np.zeros(500, np.float32)}
    model = federated.Model(None, lambda p, x: x @ p["body"] @ p["head"], federated.squared_error)
    frozen = federated.freeze(model, params, "bo*")
    _, state, history = samples.trained(samples.line_federation("abcde", frozen), 3)
    assert state.params["body"] is None and history.nbytes < 3 * 4 * (2 * 500 + 50)

    features = {
        c: (samples.rows_of(c)[0] @ params["body"], samples.rows_of(c, True)[1]) for c in "abcde"
    }
    head = federated.Model(lambda key: params["head"], lambda w, x: x @ w, federated.squared_error)
    _, expected, _ = samples.trained(samples.line_federation(features, head), 3)
    np.testing.assert_allclose(state.params["head"], expected.params, atol=1e-6)
    assert [leaf.shape for leaf in jax.tree.leaves(frozen)] == [(6, 500)]
    with pytest.raises(InputError, match=r"No parameter matches 'tail'.*'body', 'head'"):
        federated.freeze(model, params, "tail")


def test_a_client_that_is_left_out_is_named_and_divergence_raises():
    rows = {name: samples.rows_of(name, regression=True) for name in "abcde"}
    with pytest.warns(UserWarning, match="'b' sent updates that were not finite"):
        samples.trained(
            samples.line_federation(rows | {"b": (rows["b"][0] * 1e30, rows["b"][1])}), 2
        )
    with pytest.raises(InputError, match="diverged"):
        samples.trained(
            samples.line_federation({c: (x * 1e4, y) for c, (x, y) in rows.items()}), 30
        )


def test_lists_count_as_arrays():
    rows = {name: samples.rows_of(name, regression=True) for name in "abcde"}
    lists = {name: (x.tolist(), y.tolist()) for name, (x, y) in rows.items()}
    assert trees.same_bits(
        *(samples.trained(samples.line_federation(one), 1)[1] for one in (rows, lists))
    )


def test_a_schedule_scales_the_local_steps_of_each_round():
    plain = samples.line_federation("abc")
    halving = samples.line_federation("abc", client_lr_schedule=lambda round: 0.5**round)
    for step in halving.rounds(halving.init(0), 3):
        (whole,) = plain.rounds(step.before, int(step.after.round))
        share = 0.5 ** int(step.before.round)
        np.testing.assert_allclose(step.info.slots.norms, share * whole.info.slots.norms, rtol=1e-4)
    inside = optax.sgd(optax.linear_schedule(0.1, 0, 10))
    with pytest.warns(UserWarning, match="client_lr_schedule"):
        samples.line_federation("abc", client_optimizer=inside)


@pytest.mark.slow
def test_a_client_that_gains_examples_is_replayed_with_those_of_the_time():
    examples = {name: samples.rows_of(name, regression=True) for name in "abcde"}
    rounds = np.where(np.arange(len(examples["a"][1])) < 10, 0, 2)
    growing = samples.line_federation(examples, joined={"a": rounds}, batch_size=4)
    early = samples.line_federation(
        examples | {"a": trees.nth(examples["a"], slice(10))}, batch_size=4
    )
    state, history = early.train(early.init(0), 2)
    state, history = samples.line_federation(examples, batch_size=4).train(state, 2, history)
    assert trees.same_bits(samples.trained(growing, 4)[1], state)
    for leavers in (["a"], {"a": [0, 12]}):
        ours, exact = (
            unlearning.forget(growing, state, history, leavers, method)
            for method in (unlearning.coupled(witnesses=2), "retrain")
        )
        np.testing.assert_allclose(ours.state.params, exact.state.params, atol=1e-5)
    assert [one.sizes.min() for one in ours.history][:2] == [9, 9]
    with pytest.raises(InputError, match="later ones last"):
        samples.line_federation(examples, joined={"a": rounds[::-1]})
