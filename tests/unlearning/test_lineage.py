"""Nobody comes back through a stale federation, state or history, or through a vague request."""

import math

import jax
import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import evaluation, unlearning
from fedjax_unlearn._internal.errors import InputError
from tests import samples

PRIVATE = {"clip_norm": 0.5, "noise_multiplier": 4.0}


@pytest.fixture(scope="module")
def trained():
    return samples.trained(samples.line_federation("abcde"), 3)


@pytest.mark.parametrize("leavers", [["a"], {"a": [0, 1]}])
@pytest.mark.parametrize("method", ["retrain", "coupled", "drop"])
def test_the_federation_from_before_a_removal_is_refused(trained, leavers, method):
    stale, removal = trained[0], unlearning.forget(*trained, leavers, method)
    later = removal.federation.train(removal.state, 1, removal.history)
    for state, history in ((removal.state, removal.history), later):
        for call, arguments in (
            (stale.train, (state, 1, history)),
            (stale.train, (state, 1)),
            (stale.train, (jax.device_put(state), 1, history)),
            (stale.without(["b"]).train, (state._replace(seed=state.seed), 1)),
            (lambda *args: list(stale.rounds(*args)), (state, 9)),
            (unlearning.forget, (stale, state, history, ["b"], "retrain")),
            (unlearning.forget, (stale, state, history, ["a"], "retrain")),
            (unlearning.fedrecovery_residual, (stale, state, history, ["b"])),
            (evaluation.compare, (stale, state, history, ["b"])),
        ):
            with pytest.raises(InputError, match=r"'a' that were removed.*last removal's"):
                call(*arguments)


def test_a_state_and_a_history_from_different_calls_are_refused(trained):
    federation, state, history = trained
    removal = unlearning.forget(*trained, ["a"], "retrain")
    other_seed, _ = federation.train(federation.init(1), 3)
    other_clients, _ = federation.without(["e"]).train(federation.init(0), 3)
    for pair in (
        (state, removal.history),
        (jax.device_put(state), removal.history),
        (removal.state, history),
        (other_seed, history),
        (jax.device_put(other_seed), history),
        (other_clients, history),
    ):
        with pytest.raises(InputError, match="that one call returned"):
            removal.federation.train(pair[0], 1, pair[1])
        with pytest.raises(InputError, match="that one call returned"):
            unlearning.forget(removal.federation, *pair, ["b"], "retrain")


def test_a_retraining_takes_no_client_that_never_trained_unless_it_joins(trained):
    _, state, history = trained
    with pytest.raises(InputError, match="'f' has not trained"):
        unlearning.forget(samples.line_federation("abcdef"), state, history, ["a"], "retrain")
    joining = samples.line_federation("abcdef", joined={"f": 3})
    assert "f" in unlearning.forget(joining, state, history, ["a"], "retrain").federation.ids


def test_a_client_that_lost_examples_may_gain_others(trained):
    removal = unlearning.forget(*trained, {"a": slice(2)}, "retrain")
    examples = {name: samples.rows_of(name, regression=True) for name in "abcde"}
    size = len(examples["a"][1])
    examples["a"] = tuple(np.concatenate([one[2:], one[:2] + 1]) for one in examples["a"])
    grown = samples.line_federation(examples, joined={"a": 3 * (np.arange(size) >= size - 2)})
    assert grown.train(removal.state, 1, removal.history)[1].stop == 4


@pytest.mark.parametrize(
    "leavers",
    [
        {"a": None},
        {"a": True},
        {"a": "all"},
        {"a": [0.0]},
        {"a": [True, False]},
        {"a": [[0, 1]]},
        {"a": [99]},
        {"a": np.arange(len(samples.rows_of("a")[1])) % 2},
        pd.DataFrame({"a": [0, 1]}),
        [True],
    ],
)
def test_a_request_that_could_be_read_in_two_ways_is_refused(trained, leavers):
    with pytest.raises(InputError, match=r"positions|list|mask"):
        unlearning.forget(*trained, leavers, "retrain")


@pytest.mark.parametrize("nothing", [(), [], set()])
def test_no_examples_are_not_all_examples(trained, nothing):
    removal = unlearning.forget(*trained, {"a": nothing, "b": {0}}, "drop")
    lost = trained[0].clients.sizes - removal.federation.clients.sizes
    assert lost[:5].tolist() == [0, 1, 0, 0, 0]


@pytest.mark.slow
def test_epsilon_counts_retrainings_and_ends_where_data_is_read_without_noise():
    everyone, state, history = samples.trained(samples.line_federation("abcde", **PRIVATE), 5)
    federation = everyone
    for leaver, method in (("a", "retrain"), ("b", "drop"), ("c", "retrain")):
        state, federation, history, *_ = unlearning.forget(
            federation, state, history, [leaver], method
        )
    assert federation.epsilon(7, 1e-5) == everyone.epsilon(17, 1e-5) > everyone.epsilon(16, 1e-5)
    for kept in (history, None):
        assert federation.train(state, 2, kept)[1].epsilon(1e-5) == everyone.epsilon(17, 1e-5)
    with pytest.warns(UserWarning, match="infinite"):
        removal = unlearning.forget(federation, state, history, ["d"], "finetune")
    assert removal.history.epsilon(1e-5) == removal.federation.epsilon(5, 1e-5) == math.inf
