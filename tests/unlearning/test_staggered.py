"""Staggered replay against the paired retraining."""

import numpy as np
import optax
import pytest

from fedjax_unlearn import federated, unlearning
from fedjax_unlearn._internal import trees
from fedjax_unlearn.unlearning import checks
from fedjax_unlearn.unlearning.methods.staggered import usual_work
from tests import samples
from tests.unlearning.test_coupled import ADAM, CLIENTS, ROUNDING, retrained, unlike
from tests.unlearning.test_secant import forget_gone


def thirteen(client_lr=0.003, **keywords):
    rows = {name: (x[:8], y[:8]) for name, (x, y) in unlike(CLIENTS[:13]).items()}
    return samples.line_federation(rows, client_optimizer=optax.sgd(client_lr), **keywords)


def test_it_takes_under_half_of_the_gradients_and_nothing_of_the_leaver():
    trained = samples.trained(thirteen(), 32)
    removal = forget_gone(trained, ["c3"], "staggered")
    assert usual_work(32) == 15.5 and removal.cost["rounds"] == 25
    assert removal.cost["example_gradients"] == 15.5 * removal.federation.clients.sizes.sum()
    goal = retrained(removal.federation, 32)
    assert samples.distance_ratio(removal.state, trained[1], goal) < 0.1
    assert trees.same_bits(unlearning.forget(*trained, ["c3"], "staggered").state, removal.state)


def test_no_round_is_idle_once_the_stored_model_is_halfway():
    trained = samples.trained(thirteen(client_lr=0.2), 32)
    assert forget_gone(trained, ["c3"], "staggered").cost["rounds"] == 32


def test_the_halves_take_turns(monkeypatch):
    trained, start, cohorts = samples.trained(thirteen(), 32), federated.Federation.start_cohort, []

    def spy(federation, state, cohort, **keywords):
        cohorts.append(cohort.tolist())
        return start(federation, state, cohort, **keywords)

    monkeypatch.setattr(federated.Federation, "start_cohort", spy)
    forget_gone(trained, ["c3"], "staggered")
    assert list(map(len, cohorts)) == [12] * 3 + [6] * 19 + [12] * 3
    assert sorted(cohorts[3] + cohorts[4]) == list(range(12)) and cohorts[3] == cohorts[5]


def test_three_rounds_are_all_real():
    trained = samples.trained(thirteen(server_optimizer=ADAM), 3)
    removal = forget_gone(trained, ["c3"], "staggered")
    expected = retrained(removal.federation, 3)
    np.testing.assert_allclose(removal.state.params, expected.params, atol=ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keywords",
    [{}, {"server_optimizer": ADAM}, {"clients_per_round": 8}, {"joined": {"c1": 9, "c5": 14}}],
)
def test_requests_in_turn_stay_near_retraining(keywords):
    now = samples.trained(thirteen(**keywords), 40)
    nothing = now[1]
    for leaver in CLIENTS[:3]:
        removal = forget_gone(now, [leaver], "staggered")
        now = removal.federation, *removal.federation.train(removal.state, 2, removal.history)
        nothing, _ = removal.federation.train(nothing, 2)
    assert samples.distance_ratio(now[1], nothing, retrained(now[0], 46)) < 0.25


def test_some_rows_go_without_the_help_of_shares():
    trained = samples.trained(thirteen(), 40)
    removal = unlearning.forget(*trained, {"c0": slice(6), "c1": slice(6)}, "staggered")
    goal = retrained(removal.federation, 40)
    assert samples.distance_ratio(removal.state, trained[1], goal) < 0.25


@pytest.mark.parametrize(("harms", "count"), [([0.01], 0), ([0.3, 0.1, 0.02], 2), ([0.3] * 8, 7)])
def test_it_trains_on_while_the_others_are_harmed_and_pays_for_that(monkeypatch, harms, count):
    trained = samples.trained(thirteen(server_optimizer=ADAM), 32)
    plain, left = forget_gone(trained, ["c3"], "staggered"), list(harms)
    monkeypatch.setattr(checks, "harm", lambda *_: {"harm": left.pop(0)})
    removal = forget_gone(trained, ["c3"], "staggered")
    assert not left and removal.info["harm"] == harms[-1]
    extra = {key: removal.cost[key] - plain.cost[key] for key in ("rounds", "example_gradients")}
    assert extra == {"rounds": count, "example_gradients": count * 12 * 8}
    expected, _ = plain.federation.train(plain.state, count)
    np.testing.assert_allclose(removal.state.params, expected.params, atol=ROUNDING)
    assert removal.state.round == removal.history.stop == 32
