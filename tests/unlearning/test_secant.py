"""Secant replay against the paired retraining, with the leavers' examples gone."""

import jax
import numpy as np
import optax
import pytest

from examples.own_models import LinenNet
from fedjax_unlearn import evaluation, federated, models, unlearning
from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated.shares import shares_in
from fedjax_unlearn.unlearning.curvature import Curvature
from tests import samples
from tests.unlearning.test_coupled import ADAM, CLIENTS, MOMENTUM, ROUNDING, retrained, unlike

TEN = CLIENTS[:10]
SLOW = optax.sgd(0.01)


def ten(**keywords):
    return samples.line_federation(unlike(TEN), client_optimizer=SLOW, **keywords)


def forget_gone(trained, leavers, method="auto"):
    federation, state, history = trained
    return unlearning.forget(federation.without(leavers), state, history, leavers, method)


@pytest.fixture(scope="module")
def trained():
    return samples.trained(ten(), 100)


def test_the_default_needs_a_fifth_of_the_rounds_and_nothing_of_the_leaver(trained):
    removal = forget_gone(trained, ["c3"])
    assert (removal.method.name, removal.cost["rounds"]) == ("secant", 20)
    assert removal.cost["example_gradients"] == 20 * removal.federation.clients.sizes.sum()
    ratio = samples.distance_ratio(removal.state, trained[1], retrained(removal.federation, 100))
    assert ratio < removal.estimated_error < 0.1
    assert trees.same_bits(unlearning.forget(*trained, ["c3"]).state, removal.state)
    with pytest.raises(InputError, match="'c3' is not in"):
        unlearning.forget(removal.federation, removal.state, removal.history, ["c3"])


@pytest.mark.parametrize(
    "keywords", [{"server_optimizer": ADAM}, {"clients_per_round": 4, "joined": {"c1": 3}}]
)
def test_with_a_budget_of_every_round_it_is_retraining(keywords):
    removal = forget_gone(samples.trained(ten(**keywords), 12), ["c1"], unlearning.secant(12))
    expected = retrained(removal.federation, 12)
    np.testing.assert_allclose(removal.state.params, expected.params, atol=ROUNDING)
    assert removal.estimated_error == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "history"),
    [
        ({}, "full"),
        ({"server_optimizer": MOMENTUM}, "replay"),
        ({"server_optimizer": ADAM}, "replay"),
        ({"clients_per_round": 5}, "replay"),
        ({"joined": {"c1": 30, "c5": 50}}, "replay"),
    ],
)
def test_requests_in_turn_stay_near_retraining(keywords, history):
    now = samples.trained(ten(**keywords), 120, history)
    nothing = now[1]
    for leavers in (["c1"], ["c2", "c4"], ["c0"]):
        removal = forget_gone(now, leavers, "secant")
        assert removal.cost["example_gradients"] < 0.7 * 120 * now[0].clients.sizes.sum()
        now = removal.federation, *removal.federation.train(removal.state, 1, removal.history)
        nothing, _ = removal.federation.train(nothing, 1)
    # Each sampled cohort has a curvature of its own, for which one `J` must stand.
    most = 0.3 if "clients_per_round" in keywords else 0.15
    assert samples.distance_ratio(now[1], nothing, retrained(now[0], 123)) < most


def test_the_others_shares_become_those_of_the_retraining(trained):
    removal = forget_gone(trained, ["c3"])
    *_, last = samples.trained(removal.federation, 100, "full")[2]
    shares = removal.history.shares
    assert not any(hashing.hash_of("c3") in span.shares for span in shares.spans)
    for client, expected in shares_in(last).items():
        miss = np.linalg.norm(shares.of(client, 99) - expected.mean)
        assert miss < 0.02 * np.linalg.norm(expected.mean)


def test_without_shares_it_replays_the_leaver_and_so_needs_its_examples():
    federation = ten()
    state, history = federation.train(federation.init(0), 60, federated.History(keep_shares=False))
    removal = unlearning.forget(federation, state, history, ["c3"], "secant")
    assert samples.distance_ratio(removal.state, state, retrained(removal.federation, 60)) < 0.05
    assert forget_gone((federation, state, history), ["c3"]).method.exact


def test_a_client_that_lost_rows_loses_its_shares_and_the_others_keep_theirs(trained):
    removal = unlearning.forget(*trained, {"c3": range(10)}, "secant")
    assert (
        samples.distance_ratio(removal.state, trained[1], retrained(removal.federation, 100)) < 0.05
    )
    now = removal.federation, removal.state, removal.history
    assert not any(hashing.hash_of("c3") in span.shares for span in now[2].shares.spans)
    assert forget_gone(now, ["c3"]).method.exact
    assert forget_gone(now, ["c4"]).method.name == "secant"


def test_too_small_a_budget_shows_in_the_estimate_and_the_default_spends_more(trained):
    assert forget_gone(trained, ["c3"], unlearning.secant(4)).estimated_error > 1
    usual = forget_gone(trained, ["c3"], "secant").estimated_error

    def stricter(request, tried):  # The default, which has been given a first try that fails.
        if not tried:
            return unlearning.secant(), ""
        return unlearning.auto(tolerance=0.99 * usual).choose_fn(request, tried)

    removal = forget_gone(trained, ["c3"], unlearning.Policy(stricter))
    assert (removal.info["budget"], removal.cost["rounds"]) == (40, 60)
    assert "With secant_rounds=20" in removal.why
    assert forget_gone(trained, ["c3"], unlearning.auto(tolerance=0)).method.exact


@pytest.mark.slow
def test_with_batch_norm_and_a_users_own_measure():
    rows = {name: samples.rows_of(name) for name in TEN}
    rows["c0"] = rows["c0"][0], (rows["c0"][1] + 1) % 3
    model = models.as_model(LinenNet(3), models.ModelSpec((6,), 3, "classification"))
    now = samples.trained(samples.line_federation(rows, model), 40)
    metrics = {"norm": optax.tree.norm}
    *_, ours = evaluation.compare(*now, "c0", ["retrain", "secant"], metrics=metrics)
    assert ours["metrics"]["distance_ratio"] < 0.25
    assert ours["metrics"]["norm"] == optax.tree.norm(ours["params"])


def test_coupled_takes_shares_too_but_a_method_that_needs_exact_residuals_does_not():
    now = samples.trained(samples.line_federation(unlike(CLIENTS), client_optimizer=SLOW), 40)
    removal = forget_gone(now, ["c3"])
    assert removal.method.name == "coupled"
    assert samples.distance_ratio(removal.state, now[1], retrained(removal.federation, 40)) < 0.2
    with pytest.raises(InputError, match="needs the leavers' rows"):
        forget_gone(now, ["c3"], "fedrecovery")


def fit_response(pairs):
    curvature = Curvature.flat(20)
    for pair in pairs:
        curvature = jax.jit(Curvature.with_pair)(curvature, *pair)
    return curvature.times


def test_noisy_pairs_never_make_a_distance_explode():
    rng = np.random.default_rng(0)
    steps = np.eye(20)[0] + 0.05 * rng.normal(size=(4, 20))
    steps = np.float32(steps / np.linalg.norm(steps, axis=1, keepdims=True))
    response = fit_response([(step, np.float32(rng.normal(size=20))) for step in steps])
    vectors = np.float32(rng.normal(size=(50, 20)))
    growth = np.linalg.norm(vectors - response(vectors), axis=1) / np.linalg.norm(vectors, axis=1)
    assert growth.max() == pytest.approx(1.03, abs=1e-4)


def test_the_response_is_the_curvature_within_the_span_of_its_pairs_and_never_steeper_than_one():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(20, 5)))[0].astype(np.float32)
    curvature = basis * np.float32([0.9, 0.5, 0.3, 0.2, 0.1]) @ basis.T
    steps = np.float32(np.linalg.qr(rng.normal(size=(5, 5)))[0]) @ basis.T
    response = fit_response([(step, curvature @ step) for step in steps])
    np.testing.assert_allclose(response(np.eye(20, dtype=np.float32)), curvature, atol=2e-3)

    steep = fit_response([(step, 3 * step) for step in steps])
    assert steps[0] @ steep(steps[0]) == pytest.approx(1, abs=1e-3)
