"""Retraining in memory has the bits of a federation that never had the leavers."""

import optax
import pytest

from fedjax_unlearn import models, unlearning
from fedjax_unlearn._internal import trees
from tests import samples

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]

MODEL = models.as_model(models.MLP(3, (16,)), models.ModelSpec((6,), 3, "classification"))
ADAM = optax.adam(0.01)


def federation(clients, **keywords):
    rows = {name: samples.rows_of(name) for name in clients}
    return samples.line_federation(rows, MODEL, batch_size=8, clients_per_round=3, **keywords)


@pytest.mark.parametrize("history", ["replay", "none"])
def test_after_earlier_requests_and_under_their_guards(history):
    first = unlearning.forget(
        *samples.trained(federation("abcdefg"), 4, history),
        "a",
        "noise",
        noise_scale=0.1,
        guard="direction",
    )
    state, later = first.federation.train(first.state, 3, first.history)
    removal = unlearning.forget(first.federation, state, later, "b", unlearning.retrain())
    fresh, expected, _ = samples.trained(federation("gfedc"), 7)
    assert trees.same_bits(removal.state, expected)
    assert trees.same_bits(
        removal.federation.train(removal.state, 2)[0], fresh.train(expected, 2)[0]
    )


@pytest.mark.parametrize("server", [None, ADAM])
def test_it_starts_at_the_leavers_first_round(server):
    everyone = federation("abcdefg", joined={"g": 5}, server_optimizer=server)
    now = samples.trained(everyone, 12)
    first = next(n for n, cohort in enumerate(everyone.cohorts(0, range(12))) if 6 in cohort)
    removal = unlearning.forget(*now, "g", "retrain")
    _, expected, history = samples.trained(federation("abcdef", server_optimizer=server), 12)
    # Adam's state is kept where a client joins.
    assert removal.info["first_round"] == (5 if server else first) and first > 5
    assert trees.same_bits(removal.state, expected)
    assert trees.same_bits([one.params for one in removal.history], [one.params for one in history])


def test_it_does_not_start_from_a_round_that_an_approximation_has_changed():
    now = samples.trained(federation("abcdefg", joined={"f": 3, "g": 8}), 12)
    first = unlearning.forget(*now, "f", "coupled")
    removal = unlearning.forget(first.federation, first.state, first.history, "g", "retrain")
    assert 0 < removal.info["first_round"] < first.history.requests[0].first_round
    assert trees.same_bits(removal.state, samples.trained(federation("abcde"), 12)[1])


def test_it_starts_from_the_parameters_that_training_was_given():
    everyone, others = federation("abcdefg"), federation("bcdefg")
    start = everyone.init(0)._replace(params=everyone.init(7).params)
    removal = unlearning.forget(everyone, *everyone.train(start, 1), "a", "retrain")
    assert trees.same_bits(removal.state, others.train(start, 1)[0])


@pytest.mark.parametrize("keywords", [{}, {"clip_norm": 0.1}])
def test_what_the_history_keeps_changes_no_bit_of_the_model(keywords):
    everyone = federation("abcdefg", **keywords)
    states = [samples.trained(everyone, 12, kind)[1] for kind in ("none", "replay", "full")]
    assert trees.same_bits(states[0], states[1]) and trees.same_bits(states[0], states[2])
