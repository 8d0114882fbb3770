import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import federated, selection


@pytest.fixture
def selector(validation):
    """Without hidden layers, so that the gradient is easy to write down."""
    return selection.flrd_published(validation, hidden=())


def with_bias(state, bias):
    ((kernel, old),) = state.selectors.layers
    layers = [(0 * kernel, np.full_like(old, bias))]
    return state._replace(selectors=state.selectors._replace(layers=layers))


def test_the_update_is_reinforce_on_the_gain_in_accuracy(train, examples, validation, selector):
    x, y = examples["mid"]
    y[:45] ^= 1
    before = train(selector, examples, 1, scored=True)
    after = train(selector, examples, 1, state=before.state)

    model = federated.Model(None, lambda w, x: x @ w, federated.cross_entropy)
    plain = federated.fed_avg(
        model,
        client_optimizer=optax.sgd(0.05),
        batch_size=20,
        keep_updates=True,
        mesh=federated.client_mesh(jax.devices()[:1]),
    )
    clients, train_cohort = federated.pack_clients(examples), jax.jit(plain.train_cohort)

    def accuracy(keep):
        result = train_cohort(before.state, clients._replace(keep=keep), np.array([1]))
        logits = validation[0] @ (before.state.params + np.asarray(result.slots.updates[0]))
        return np.mean(logits.argmax(1) == validation[1])

    reward = accuracy(after.info.keep) - accuracy(np.ones_like(after.info.keep))
    assert reward != 0
    features = np.float64(np.concatenate([x, np.eye(4)[y]], 1))
    expected = -reward * features.T @ (after.keep["mid"] - np.float64(before.scores["mid"]))
    # Adam's first moment gives the gradient back.
    old, new = (one.state.selectors.opt_state[0].mu[0][0][1, :, 0] for one in (before, after))
    # The guard inside the logarithm matters at 1e-6 over the smallest probability.
    np.testing.assert_allclose((new - 0.9 * old) / 0.1, expected, rtol=2e-3, atol=1e-4)


def test_a_selector_that_picks_nothing_is_pushed_to_explore(train, examples, selector):
    start = with_bias(train(selector, examples, 1).state, -12)
    start = start._replace(
        selectors=start.selectors._replace(opt_state=optax.tree.zeros_like(start.selectors[1]))
    )
    result = train(selector, examples, 1, state=jax.device_get(start))
    assert not result.info.keep.any() and not result.info.left_out.any()
    np.testing.assert_array_equal(result.state.params, start.params)
    chex.assert_tree_all_finite(result.state)
    assert (result.state.selectors.layers[0][1] > -12).all()


@pytest.mark.slow
def test_it_takes_ids_and_values(train):
    model = federated.Model(
        lambda key: jnp.zeros(3), lambda w, inputs: w[inputs["ids"]].sum(1), federated.squared_error
    )
    data = {"ids": np.arange(40).reshape(20, 2) % 3}, np.linspace(0, 1, 20)
    first = train(selection.flrd_published(data, hidden=[4]), {"a": data}, 1, model=model)
    chex.assert_tree_all_finite(first.state)
    assert np.abs(first.state.selectors.opt_state[0].mu[0][0]).max() > 0
