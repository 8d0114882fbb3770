"""DP-FedAvg does what its accountant is told."""

import dp_accounting as dp
import jax
import numpy as np
import optax
import pytest
from scipy import special, stats

from fedjax_unlearn import federated, unlearning
from fedjax_unlearn._internal import accounting, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import privacy
from tests import samples

PRIVATE = {"clip_norm": 0.5, "noise_multiplier": 3.0}
SGD = {"client_optimizer": optax.sgd(0.1), "batch_size": 4}


@pytest.fixture(autouse=True)
def seeded_secrets(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(privacy.secrets, "randbits", lambda bits: int(rng.integers(2**bits)))


def test_one_client_moves_the_sum_by_no_more_than_the_sensitivity(line, examples):
    algorithm, secret = federated.fed_avg(line, **SGD, **PRIVATE), np.uint32([1, 2])
    step, state, moves = jax.jit(algorithm.step), algorithm.init(0), []
    for size, label in ((1, 1e3), (1, -1e3), (5, np.nan), (5, 50.0)):
        own = np.ones((size, 3), "f4"), np.full(size, label, "f4")
        after, _ = step(state, federated.pack_clients(examples | {"a": own}), secret=secret)
        moves.append(len(examples) * np.asarray(after.params))
    gaps = np.linalg.norm(np.array(moves)[:, None] - moves, axis=-1)
    assert gaps.max() == pytest.approx(accounting.SENSITIVITY * 0.5, rel=1e-5)
    with pytest.raises(ValueError, match="secret"):
        step(state, federated.pack_clients(examples))


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_the_noise_has_its_spread_and_no_draw_follows_from_the_seed(stream):
    still = federated.Model(lambda key: np.zeros(500), lambda w, x: 0 * w[0] * x, lambda x, y: x)
    examples = {n: (np.ones(1 + n), np.ones(1 + n)) for n in range(5)}
    federation = federated.Federation(
        still, examples, clients_per_round=2, stream=stream, **SGD, **PRIVATE
    )
    runs = [list(federation.rounds(federation.init(0), 150)) for _ in range(2)]
    noise = np.array([[one.after.params - one.before.params for one in run] for run in runs])
    assert noise.std() == pytest.approx(3 * 0.5 / 2, rel=0.01)
    assert abs(np.corrcoef(noise.reshape(4, -1)) - np.eye(4)).max() < 0.03
    cohorts = np.sort([[one.info.cohort for one in run] for run in runs])
    pairs, counts = np.unique(cohorts.reshape(-1, 2), axis=0, return_counts=True)
    assert len(pairs) == 10 and abs(counts - 30).max() < 18
    assert (cohorts[0] == cohorts[1]).all(1).mean() < 0.25


def test_epsilon_is_the_accountants_for_the_clients_of_each_round(line, examples):
    federation = federated.Federation(
        line, examples, joined={"e": 3}, clients_per_round=2, **SGD, **PRIVATE
    )
    relation, gaussian = dp.NeighboringRelation.REPLACE_ONE, dp.GaussianDpEvent(1.5)
    orders, total = dp.rdp.RdpAccountant().orders, 0
    for population, rounds in ((4, 3), (5, 7)):
        event = dp.SampledWithoutReplacementDpEvent(population, 2, gaussian)
        sampled = dp.rdp.RdpAccountant(orders, relation).compose(event).rdp
        total += rounds * np.minimum(sampled, orders / (2 * 1.5**2))
    expected = dp.rdp.compute_epsilon(orders, total, 1e-5)[0]
    assert federation.epsilon(10, 1e-5) == pytest.approx(expected)


def gaussian_delta(epsilon, shift):
    """The exact δ of one Gaussian mechanism whose mean moves by `shift` standard deviations."""
    near, far = (special.log_ndtr(sign * shift / 2 - epsilon / shift) for sign in (1, -1))
    return np.exp(near) - np.exp(epsilon + far)


@pytest.mark.parametrize("noise", [0.05, 4.0, 1e4])
def test_a_smaller_cohort_never_spends_more_and_the_whole_one_no_less_than_it_must(noise):
    spent = [accounting.epsilon([100] * 50, cohort, noise, 1e-5) for cohort in (1, 99, None)]
    assert 0 < spent[0] <= spent[1] <= spent[2]
    assert gaussian_delta(spent[2], np.sqrt(50) * accounting.SENSITIVITY / noise) <= 1e-5


def test_epsilon_is_defined_for_no_rounds_no_noise_and_any_amount_of_noise():
    assert accounting.epsilon([0, 0], 2, 1.0, 1e-5) == accounting.epsilon([], 2, 0.0, 1e-5) == 0
    assert accounting.epsilon([5], 2, 0.0, 1e-5) == np.inf
    assert accounting.epsilon([5], 2, 1e12, 1e-5) < 0.01


@pytest.mark.parametrize("noise", [0.5, 4.0, 50.0])
@pytest.mark.parametrize("num_params", [1, 30, 5000])
def test_the_delta_of_cut_tails_covers_the_outputs_that_a_neighbour_cannot_give(noise, num_params):
    # The largest value that `jax.random.normal` makes of 23 random bits.
    reach, shift = special.ndtri(1 - 1.5 * 2.0**-24), accounting.SENSITIVITY / noise
    bound = accounting.cut_tail_delta(3, noise, num_params)
    for moved in (1, num_params):
        beyond = special.ndtr(shift / np.sqrt(moved) - reach) - special.ndtr(-reach)
        assert 1 - (1 - beyond) ** (3 * moved) <= bound
    terms = special.ndtr(shift / np.sqrt(np.arange(1, num_params + 1)) - 5.2)
    assert 1 - 1e-9 <= bound / min(1, 3 * 2 * terms.sum()) < 1.01


def audited_epsilon(noise, cohort, rounds, delta, trials=3000):
    """The stated ε, and a lower bound on the true one from runs on two neighbouring data sets.

    The client `a` pulls the one parameter up with all its clipping norm in one data set, and down
    in the other. The attack says "up" if a run has moved the parameter beyond a threshold. The
    bound holds with 99% confidence, over all the thresholds together.
    """
    pull = federated.Model(lambda key: np.zeros(1, "f4"), lambda w, x: x @ w, lambda x, y: -x * y)
    keywords = SGD | {"clip_norm": 1.0, "noise_multiplier": noise, "clients_per_round": cohort}
    moves = []
    for label in (100.0, -100.0):
        labels = {"a": label, "b": -100.0}
        examples = {name: (np.ones((1, 1), "f4"), np.float32([y])) for name, y in labels.items()}
        federation = federated.Federation(pull, examples, rounds_per_dispatch=500, **keywords)
        # The updates do not depend on the parameter, so the pieces of one long run are independent.
        steps = federation.rounds(federation.init(0), trials * rounds)
        each = np.array([step.after.params - step.before.params for step in steps])
        moves.append(each.reshape(trials, rounds).sum(1))
    spread = noise * np.sqrt(rounds) / (cohort or 2)
    thresholds = -rounds + spread * np.arange(1, 4)
    hits, false_alarms = ((own[:, None] > thresholds).sum(0) for own in moves)
    risk = 0.01 / (2 * len(thresholds))
    # These are the limits of Clopper and Pearson.
    least = np.nan_to_num(stats.beta.ppf(risk, hits, trials - hits + 1))
    most = np.nan_to_num(stats.beta.ppf(1 - risk, false_alarms + 1, trials - false_alarms), nan=1)
    return federation.epsilon(rounds, delta), np.log(((least - delta) / most).max())


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "cohort", "rounds"), [(5.0, None, 2), (3.0, 1, 1)])
def test_an_attack_on_neighbours_stays_under_epsilon_unless_noise_is_missing(
    noise, cohort, rounds, monkeypatch
):
    stated, found = audited_epsilon(noise, cohort, rounds, delta=1e-2)
    assert 0 < found < stated

    whole = privacy.private_mean
    monkeypatch.setattr(privacy, "private_mean", lambda spread: whole(spread / 3))
    stated, found = audited_epsilon(noise, cohort, rounds, delta=1e-2)
    assert found > stated


def test_what_epsilon_would_not_cover_is_refused(line, examples):
    selector = federated.Selector(lambda *_: np.float32(1))
    for cause, model, keywords in [
        ("clip_norm", line, {"clip_norm": None}),
        ("uniform", line, {"weighting": "examples"}),
        ("selection", line, {"selector": selector}),
        ("tables", line._replace(tables=(federated.Table("", "id"),)), {}),
        ("BatchNorm", line._replace(init_stats_fn=lambda key: 0.0), {}),
    ]:
        with pytest.raises(InputError, match=cause):
            federated.Federation(model, examples, **SGD, **PRIVATE | keywords)


def test_the_default_removal_retrains_with_fresh_noise():
    trained = samples.trained(samples.line_federation(map(str, range(40)), **PRIVATE), 6)
    one, other = (unlearning.forget(*trained, ["3"]) for _ in range(2))
    assert one.method.name == "retrain" and "ε" in one.why
    assert not trees.same_bits(one.state.params, other.state.params)
    # An approximation must leave the noise in.
    with pytest.warns(UserWarning, match="ε is now infinite"):
        moved = unlearning.forget(*trained, ["3"], "coupled").info["correction_norm"]
    assert 0 < moved < 0.5 * one.info["correction_norm"]
