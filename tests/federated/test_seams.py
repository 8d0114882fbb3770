"""A new aggregation rule and a new backend are each added from outside, in a few lines."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import evaluation, federated, unlearning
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
    assert removal.method.exact
    with pytest.raises(InputError, match="another aggregator"):
        unlearning.forget(*trained, ["a"], "coupled")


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
    removed = [unlearning.forget(*one, ["b"], unlearning.secant(2)).state for one in (ours, theirs)]
    np.testing.assert_allclose(
        removed[1].params, removed[0].params, atol=1e-3
    )  # Shares have 8 bits.
    assert "b" not in asked
    with pytest.raises(InputError, match="train elsewhere"):
        unlearning.forget(*theirs, ["b"], "coupled")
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


def answering(weights, **keywords):
    """Clients a, b and c send the updates 1, 2 and 6, with these weights."""
    updates = np.float32([[1] * 7, [2] * 7, [6] * 7])
    backend = federated.Remote(lambda *_: (updates, weights), dict.fromkeys("abc", 1))
    return federated.Federation(samples.LINE, backend, **keywords)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("weights", "weighting", "move"),
    [([0, 0, 0], None, 0), ([3, 0, 0], None, 1), ([4, 0, 1], None, 2), ([4, 0, 1], "uniform", 3.5)],
)
def test_a_client_that_does_not_answer_has_not_diverged(weights, weighting, move):
    federation, state, _ = samples.trained(answering(weights, weighting=weighting), 1)
    np.testing.assert_allclose(state.params, federation.init(0).params + move)


@pytest.mark.parametrize("name", ["drop", "finetune"])
def test_no_method_asks_a_remote_leaver_to_repeat_its_rounds(name):
    asked = []
    federation = remote(ROWS, asked)
    replayed = (
        federation,
        *federation.train(federation.init(0), 2, federated.History(keep_shares=False)),
    )
    others = [samples.trained(federation, 2, kind) for kind in ("replay", "full")]
    asked.clear()
    with pytest.raises(InputError, match="would ask the leavers"):
        unlearning.forget(*replayed, ["b"], name)
    for trained in others:
        assert all(len(one.cohort) == 4 for one in unlearning.forget(*trained, ["b"], name).history)
    assert "b" not in asked


def remotely_trained():
    return samples.trained(remote(ROWS, []), 1, "full")


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: samples.trained(answering([1, np.nan, 1]), 1), "gave the weights"),
        (lambda: samples.trained(answering([1, -1, 1]), 1), "gave the weights"),
        (lambda: federated.Remote(None, {7: 1, "7": 1}), "same as text"),
        (lambda: federated.Remote(None, {}), "at least one client"),
        (lambda: answering([], selector=federated.Selector(None)), "not with a Backend"),
        (lambda: answering([], joined=federated.Timeline({"b": 0})), "list every client"),
        (lambda: answering([]).train_cohort(None, [0], loss_fn=abs), "only ordinary rounds"),
        (lambda: unlearning.forget(*remotely_trained(), "a", "drop", guard="fedosd"), "train here"),
        (lambda: unlearning.forget(*remotely_trained(), "a", "negate"), "negate_layer"),
        (lambda: evaluation.compare(*remotely_trained(), "a"), "train elsewhere"),
        (
            lambda: unlearning.forget(*remotely_trained(), "a", unlearning.Policy(lambda *_: None)),
            "chose no method",
        ),
    ],
)
def test_what_a_seam_cannot_serve_is_named(call, match):
    with pytest.raises(InputError, match=match):
        call()


def test_an_aggregator_is_not_given_by_name():
    with pytest.raises(ValueError, match="give an Aggregator or a function"):
        answering([], aggregator="median")
