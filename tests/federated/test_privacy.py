"""DP-FedAvg does what its accountant is told."""

import dp_accounting as dp
import jax
import numpy as np
import optax
import pytest

from fedjax_unlearn import accounting, federated, trees, unlearning
from fedjax_unlearn.errors import InputError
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
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    for population, rounds in ((4, 3), (5, 7)):
        event = dp.SampledWithoutReplacementDpEvent(population, 2, dp.GaussianDpEvent(1.5))
        accountant.compose(event, rounds)
    assert federation.epsilon(10, 1e-5) == pytest.approx(accountant.get_epsilon(1e-5))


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
    moved = unlearning.forget(*trained, ["3"], "coupled").info["correction_norm"]
    assert 0 < moved < 0.5 * one.info["correction_norm"]
