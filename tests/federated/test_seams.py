"""A new aggregation rule and a new backend are each added from outside, in a few lines."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import federated, unlearning
from fedjax_unlearn._internal.errors import InputError
from tests import samples

ROWS = {name: samples.rows_of(name, regression=True) for name in "abcde"}


def local_update(params, name):
    """One step of least squares on all of a client's rows, in float64."""
    x, y = ROWS[name]
    x = np.column_stack([x, np.ones(len(x))]).astype(np.float64)
    return -0.1 * 2 * x.T @ (x @ params - y) / len(x)


def median(updates, weights):
    return jnp.nanmedian(jnp.where(weights[:, None] > 0, updates, jnp.nan), 0)


def remote(names, asked, **keywords):
    def train(params, ids, round):
        asked.extend(ids)
        return np.float32([local_update(params, c) for c in ids]), [len(ROWS[c][1]) for c in ids]

    backend = federated.Remote(train, {name: len(ROWS[name][1]) for name in names})
    return federated.Federation(samples.LINE, backend, **keywords)


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_aggregator_of_the_users_own_trains_and_is_retrained(is_remote):
    federation = samples.line_federation(ROWS, aggregator=median)
    federation = remote(ROWS, [], aggregator=median) if is_remote else federation
    trained = samples.trained(federation, 3)
    removal = unlearning.forget(*trained, ["a"])

    for state, names in ((trained[1], "abcde"), (removal.state, "bcde")):
        expected = np.float64(federation.init(0).params)
        for _ in range(3):
            expected += np.median([local_update(expected, name) for name in names], 0)
        # Entries are of order one, through three rounds in float32.
        np.testing.assert_allclose(state.params, expected, atol=1e-5)
    assert removal.method.exact and "another aggregator" in removal.why


def test_private_training_takes_only_the_mean():
    with pytest.raises(InputError, match="only the mean"):
        samples.line_federation(ROWS, aggregator=median, clip_norm=1, noise_multiplier=1)


def test_clients_that_train_elsewhere_give_the_simulators_run_and_the_leaver_is_not_asked():
    keywords = {"clients_per_round": 3, "server_optimizer": optax.sgd(1, 0.5), "joined": {"e": 2}}
    asked = []
    ours = samples.trained(samples.line_federation(ROWS, **keywords), 6)
    theirs = samples.trained(remote(ROWS, asked, **keywords), 6)
    np.testing.assert_allclose(theirs[1].params, ours[1].params, atol=1e-5)
    assert "b" in asked

    asked.clear()
    removed = [unlearning.forget(*one, ["b"], "retrain").state for one in (ours, theirs)]
    np.testing.assert_allclose(removed[1].params, removed[0].params, atol=1e-5)
    assert "b" not in asked and "elsewhere" in unlearning.forget(*theirs, ["b"]).why
    with pytest.raises(InputError, match="leaves whole"):
        unlearning.forget(*theirs, {"b": [0]})


def test_a_reply_of_the_wrong_shape_is_named_and_one_that_is_not_finite_is_left_out():
    def federation(updates):
        backend = federated.Remote(lambda *_: (updates, np.ones(2)), {"a": 1, "b": 1})
        return federated.Federation(samples.LINE, backend)

    with pytest.raises(InputError, match=r"shapes \(2, 7\)"):
        samples.trained(federation(np.ones((2, 6))), 1)
    with pytest.warns(UserWarning, match="'b' sent updates that were not finite"):
        one, state, _ = samples.trained(federation(np.float32([[1] * 7, [np.nan] * 7])), 1)
    np.testing.assert_allclose(state.params, one.init(0).params + 1)
