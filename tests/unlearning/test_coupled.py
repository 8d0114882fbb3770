"""Coupled replay against what it estimates, the paired retraining; and how `auto` chooses."""

import numpy as np
import optax
import pytest

from examples.own_models import LinenNet
from fedjax_unlearn import evaluation, federated, models, selection, unlearning
from fedjax_unlearn._internal import trees
from tests import samples

CLIENTS = [f"c{n}" for n in range(30)]
MOMENTUM, ADAM = optax.sgd(0.5, 0.6), optax.adam(0.05, eps=1e-3)
# Weights are of order one, and pass through a dozen rounds of float32 sums.
ROUNDING = 1e-5


def unlike(clients):
    """Each client has a line of its own, so each leaves a trace."""
    rows = {name: samples.rows_of(name)[0] for name in clients}
    return {name: (x, x @ np.float32(0.5 * x[0] + 1)) for name, x in rows.items()}


def retrained(federation, rounds):
    return samples.trained(federation, rounds)[1]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"clients_per_round": 4, "server_optimizer": ADAM},
        {"clients_per_round": 4, "joined": {"c1": 3, "c5": 5}, "server_optimizer": MOMENTUM},
    ],
)
def test_with_everyone_a_witness_it_is_retraining_also_for_a_second_request(keywords):
    federation = samples.line_federation(unlike(CLIENTS[:7]), **keywords)
    now = samples.trained(federation, 8)
    for leavers in (["c0", "c1"], {"c2": [0, 1, 2]}):
        removal = unlearning.forget(*now, leavers, unlearning.coupled(7, last_rounds=0))
        now = removal.federation, *removal.federation.train(removal.state, 2, removal.history)
    rows = unlike(CLIENTS[2:7])
    rows["c2"] = tuple(array[3:] for array in rows["c2"])
    keywords = keywords | {"joined": {"c5": 5} if "joined" in keywords else None}
    expected = retrained(samples.line_federation(rows, **keywords), 12)
    np.testing.assert_allclose(now[1].params, expected.params, atol=ROUNDING)


def test_one_witness_is_enough_where_all_curve_alike():
    x = samples.rows_of("a")[0]
    rows = {name: (x, x @ np.float32(0.1 * samples.rows_of(name)[0][0] + 1)) for name in CLIENTS}
    federation = samples.line_federation(rows, client_optimizer=optax.sgd(0.02))
    removal = unlearning.forget(*samples.trained(federation, 6), "c0", unlearning.coupled(1, 0))
    expected = retrained(removal.federation, 6)
    np.testing.assert_allclose(removal.state.params, expected.params, atol=ROUNDING)
    assert removal.estimated_error < 1e-3


def test_a_leaver_who_never_trained_changes_nothing():
    federation = samples.line_federation(CLIENTS[:7], joined={"c1": 3}, server_optimizer=MOMENTUM)
    _, state, history = samples.trained(federation, 3)
    removal = unlearning.forget(federation, state, history, "c1", "coupled")
    assert trees.same_bits(removal.state, state) and removal.cost["example_gradients"] == 0
    assert all(new is old for new, old in zip(removal.history, history, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "history"),
    [
        ({}, "replay"),
        ({}, "full"),
        ({"clients_per_round": 15}, "replay"),
        ({"server_optimizer": ADAM}, "replay"),
        ({"update_transform": optax.clip_by_global_norm(0.5)}, "replay"),
    ],
)
def test_requests_in_turn_stay_near_retraining(keywords, history):
    federation = samples.line_federation(unlike(CLIENTS), **keywords)
    now = samples.trained(federation, 12, history)
    nothing = now[1]
    for leaver in CLIENTS[:3]:
        removal = unlearning.forget(*now, leaver, "coupled")
        assert 0 < removal.estimated_error < 0.5
        now = removal.federation, *removal.federation.train(removal.state, 1, removal.history)
        nothing, _ = removal.federation.train(nothing, 1)
    assert samples.distance_ratio(now[1], nothing, retrained(now[0], 15)) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("selects", [False, True])
def test_with_batch_norm_or_a_selector(selects):
    rows = {name: samples.rows_of(name) for name in CLIENTS[:12]}
    rows["c0"] = rows["c0"][0], (rows["c0"][1] + (not selects)) % 3
    model = models.as_model(
        models.MLP(3) if selects else LinenNet(3), models.ModelSpec((6,), 3, "classification")
    )
    selector = selection.random(0.3) if selects else None
    federation = samples.line_federation(rows, model, selector=selector, clients_per_round=8)
    *_, ours = evaluation.compare(*samples.trained(federation, 15), "c0", ["retrain", "coupled"])
    assert ours["metrics"]["distance_ratio"] < 0.6


@pytest.fixture(scope="module")
def long_run():
    return samples.trained(samples.line_federation(unlike(CLIENTS)), 30)


def test_auto_approximates_within_its_budget_and_retrains_beyond_it(long_run):
    removal = unlearning.forget(*long_run, "c0")
    exact = unlearning.forget(*long_run, "c0", unlearning.auto(budget=0.1))
    assert (removal.method.name, exact.method.name) == ("secant", "retrain")
    share = removal.cost["example_gradients"] / exact.cost["example_gradients"]
    assert share == pytest.approx(int(removal.why.split("%")[0].split()[-1]) / 100, abs=0.02)
    assert removal.guard == {"kind": "none"} and "over the budget of 10%" in exact.why


def test_auto_spends_more_on_a_poor_estimate_and_counts_every_try(long_run):
    def after_coupled(tolerance):
        def choose(request, tried):
            policy = unlearning.auto(budget=1.0, tolerance=tolerance)
            return policy.choose_fn(request, tried) if tried else (unlearning.coupled(1), "")

        return unlearning.forget(*long_run, "c0", unlearning.Policy(choose))

    tries = [unlearning.coupled(1), unlearning.coupled(3), "retrain"]
    first, second, exact = (unlearning.forget(*long_run, "c0", one) for one in tries)
    for tolerance, last in ((0.99 * first.estimated_error, second), (0, exact)):
        removal = after_coupled(tolerance)
        assert removal.method.settings == last.method.settings and "estimated error" in removal.why
        spent = (one.cost["example_gradients"] for one in (first, last))
        assert removal.cost["example_gradients"] == sum(spent)


def test_auto_takes_coupled_only_where_that_saves_over_half_of_secants_gradients():
    many = samples.trained(samples.line_federation([f"m{n}" for n in range(48)]), 30)
    assert unlearning.forget(*many, "m0").method.name == "coupled"


def test_auto_keeps_to_approximations_if_noise_is_asked_for(long_run):
    removal = unlearning.forget(*long_run, "c0", unlearning.auto(budget=0), noise_scale=0.1)
    assert removal.method.name == "secant" and removal.noise["scale"] == 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "loss_fn", "label_fn"),
    [
        (1, lambda z, y: optax.sigmoid_binary_cross_entropy(z[:, 0], y), lambda y: np.int32(y > 0)),
        (2, lambda z, y: (z[:, 0] - y) ** 2 * np.e ** -z[:, 1] + z[:, 1], lambda y: y),
    ],
    ids=["one logit", "a mean and a variance"],
)
def test_with_outputs_that_only_its_own_loss_understands(width, loss_fn, label_fn):
    rows = {name: (x, label_fn(y / 4)) for name, (x, y) in unlike(CLIENTS).items()}
    model = federated.Model(lambda key: np.zeros((6, width)), lambda w, x: x @ w, loss_fn)
    now = samples.trained(
        samples.line_federation(rows, model, client_optimizer=optax.sgd(0.01)), 12
    )
    removal = unlearning.forget(*now, "c0", "coupled")
    assert samples.distance_ratio(removal.state, now[1], retrained(removal.federation, 12)) < 0.3
    assert 0 < removal.estimated_error < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(("local_epochs", "updates"), [(1, 8), (80, 2)])
def test_the_probe_narrows_where_updates_are_long(monkeypatch, local_epochs, updates):
    rows = {name: (x[:16], y[:16]) for name, (x, y) in unlike(CLIENTS).items()}
    now = samples.trained(
        samples.line_federation(rows, batch_size=16, local_epochs=local_epochs), 2
    )
    train, starts = federated.Federation.start_cohort, []

    def spy(*args, **keywords):
        if keywords.get("starts") is not None:
            starts.extend(np.asarray(keywords["starts"]))
        return train(*args, **keywords)

    monkeypatch.setattr(federated.Federation, "start_cohort", spy)
    _, last = unlearning.forget(*now, "c0", unlearning.coupled(last_rounds=0)).history
    width = np.linalg.norm(starts[0] - starts[1])
    assert width == pytest.approx(updates * np.median(last.norms), rel=1e-4)


def test_a_server_optimizers_state_needs_the_whole_history():
    federation = samples.line_federation(CLIENTS[:7], joined={"c1": 3}, server_optimizer=MOMENTUM)
    state, late = federation.train(retrained(federation, 3), 2)
    removal = unlearning.forget(federation, state, late, "c1", unlearning.auto(budget=100))
    assert removal.method.exact and "needs rounds 1 to 3" in removal.why
