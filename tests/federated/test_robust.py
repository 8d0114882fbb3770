"""The robust aggregators and SCAFFOLD, against float64 references."""

import jax
import numpy as np
import optax
import pytest

from fedjax_unlearn import federated, unlearning
from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import aggregation
from tests import samples
from tests.unlearning.test_coupled import CLIENTS, retrained, unlike


def trimmed(updates, count=2):
    return np.sort(updates, 0)[count : len(updates) - count].mean(0)


def multi_krum(updates, count=2):
    distances = np.sum((updates[:, None] - updates[None]) ** 2, -1)
    scores = np.sort(distances, 1)[:, 1 : len(updates) - count - 1].sum(1)
    return updates[np.argsort(scores)[: len(updates) - count]].mean(0)


RULES = {
    "median": (federated.median(), lambda updates: np.median(updates, 0)),
    "trimmed_mean": (federated.trimmed_mean(2), trimmed),
    "krum": (federated.krum(2), multi_krum),
    "own": (
        aggregation.as_aggregator(lambda x, w: (x**3).sum(0) / (w > 0).sum()),
        lambda updates: (updates**3).mean(0),
    ),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("count", [8, 9])
def test_a_rule_and_its_aggregates_without_each_client_equal_the_reference(name, count):
    rule, reference = RULES[name]
    rng = np.random.default_rng(count)
    updates, weights = rng.normal(size=(11, 30)), np.zeros(11)
    used = np.sort(rng.permutation(11)[:count])
    weights[used] = rng.integers(1, 9, count)
    updates[weights == 0] = np.nan

    @jax.jit
    def restated(stacked, weights):
        totals = aggregation.sum_updates(stacked, {}, weights)
        cohort = aggregation.Updates(totals, weights, stacked, num_drawn=11)
        return aggregation.as_mean(rule, cohort, rule.aggregate_fn(cohort))

    totals, effective = restated(np.float32(updates), np.float32(weights))
    # Entries are of order one, so this is some tens of float32 roundings.
    np.testing.assert_allclose(totals.updates / totals.weight, reference(updates[used]), atol=1e-5)
    for slot in used:
        rest = (totals.updates - weights[slot] * effective[slot]) / (totals.weight - weights[slot])
        np.testing.assert_allclose(rest, reference(updates[used[used != slot]]), atol=1e-5)


def test_a_huge_update_moves_no_rule():
    updates = np.float32(np.random.default_rng(0).normal(size=(9, 4)))
    updates[3] = 1e30
    for name in ("median", "trimmed_mean", "krum"):
        assert abs(jax.jit(RULES[name][0].combine)(updates)).max() < 3


def gradient(rows, w):
    x, y = np.c_[rows[0], np.ones(len(rows[1]))], rows[1]
    return 2 * x.T @ (x @ w - y) / len(y)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["median", "trimmed_mean", "krum"])
def test_sharded_training_follows_the_reference_and_removals_work(name):
    rule, reference = RULES[name]
    rows = unlike(CLIENTS[:10])
    federation = samples.line_federation(rows, client_optimizer=optax.sgd(0.01), aggregator=rule)
    expected = np.float64(federation.init(0).params)
    for _ in range(3):
        expected += reference(np.array([-0.01 * gradient(own, expected) for own in rows.values()]))
    np.testing.assert_allclose(retrained(federation, 3).params, expected, atol=1e-5)

    _, state, history = samples.trained(federation, 100)
    retained = federation.without(["c3"])
    exact, ours = (
        unlearning.forget(retained, state, history, "c3", m) for m in ("retrain", "auto")
    )
    assert trees.same_bits(exact.state.params, samples.trained(retained, 100)[1].params)
    assert ours.method.name == "secant"
    assert samples.distance_ratio(ours.state, state, exact.state) < min(ours.estimated_error, 0.35)


def test_too_small_a_cohort_is_refused_at_the_start_but_never_at_a_request():
    federation = samples.line_federation("abcde", aggregator=federated.krum(1))
    with pytest.raises(InputError, match="needs 5 clients in a round, and there would be 4"):
        samples.trained(federation.without("a"), 1)
    removal = unlearning.forget(*samples.trained(federation, 2), "a")
    assert trees.is_finite(removal.federation.train(removal.state, 1, removal.history)[0])


@pytest.mark.parametrize("keywords", [{}, {"stream": True}, {"chunk_size": 2}])
def test_scaffold_follows_the_papers_updates(keywords):
    rows = unlike(CLIENTS[:5])
    federation = samples.line_federation(
        rows,
        scaffold=True,
        local_epochs=3,
        clients_per_round=3,
        client_optimizer=optax.sgd(0.02),
        **keywords,
    )
    w, controls = np.float64(federation.init(0).params), np.zeros((5, 7))
    for cohort in federation.cohorts(0, range(6)):
        shared, updates = controls.mean(0), []
        for k in cohort:
            own = w
            for _ in range(3):
                own = own - 0.02 * (gradient(rows[federation.ids[k]], own) + shared - controls[k])
            controls[k] = controls[k] - shared - (own - w) / (3 * 0.02)
            updates.append(own - w)
        w = w + np.average(updates, 0, federation.clients.sizes[cohort])
    _, state, history = samples.trained(federation, 2)
    np.testing.assert_allclose(federation.train(state, 4, history)[0].params, w, atol=1e-5)


def test_under_scaffold_no_removal_keeps_the_leavers_control_variate():
    federation = samples.line_federation("abcde", scaffold=True, local_epochs=2)
    trained = samples.trained(federation, 4)
    removal = unlearning.forget(*trained, "a")
    assert "SCAFFOLD" in removal.why
    assert trees.same_bits(removal.state, samples.trained(federation.without("a"), 4)[1])
    dropped = unlearning.forget(*trained, "a", "drop").state.selectors
    assert np.count_nonzero(dropped["states"].any(1)) == 4


@pytest.mark.parametrize("keywords", [{"scaffold": True}, {"aggregator": federated.median()}])
def test_private_training_refuses_them(keywords):
    with pytest.raises(InputError, match=r"private training|only the mean"):
        samples.line_federation("abcde", clip_norm=1.0, noise_multiplier=1.0, **keywords)
