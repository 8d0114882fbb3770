import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedjax_unlearn import federated, selection
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.data.noise import parse_noise


def add_noise(examples, client, text):
    examples[client], changed = parse_noise(text).plant(Examples(*examples[client]), 0, client, 4)
    examples[client] = tuple(examples[client])
    return ~changed


@pytest.mark.slow
def test_each_client_learns_how_its_own_labels_go_wrong(train, examples, validation):
    # Most labels of the largest client are swapped, so the clients' majority is wrong.
    clean = add_noise(examples, "big", "swap:0.8")
    result = train(selection.flrd(validation), examples, 10, scored=True)
    assert roc_auc_score(clean, result.scores["big"]) > 0.99
    assert result.scores["mid"].mean() > 0.95

    given = examples["big"][1]
    counts = np.zeros((4, 4))
    np.add.at(counts, (given, np.where(clean, given, given ^ 1)), 1)
    # The prior is 5 examples to a row of 75, and spreads them over the other classes.
    np.testing.assert_allclose(result.state.selectors[0], counts / counts.sum(1)[:, None], atol=0.1)


def test_scores_are_the_posterior_after_em_in_float64(train, examples, validation):
    add_noise(examples, "mid", "uniform:0.3")
    selector = selection.flrd(validation, tuning_examples=0)
    result = train(selector, examples, 3, scored=True)

    def probabilities(x):
        odds = np.exp(np.float64(x) @ result.state.params)
        return odds / odds.sum(1, keepdims=True)

    def posterior(matrix):
        joint = matrix[y] * probabilities(x) / probabilities(validation[0]).mean(0)
        return joint / joint.sum(1, keepdims=True)

    (x, y), matrix = examples["mid"], np.float64(result.state.selectors[1])
    for _ in range(4):
        counts = np.eye(4)[y].T @ posterior(matrix)
        rate = (100 - np.trace(counts) + 5 * 0.05) / (100 + 5)
        counts += 5 * np.where(np.eye(4), 1 - rate, rate / 3)
        matrix = counts / counts.sum(1, keepdims=True)
    # Sums of a hundred float32 terms, through four steps.
    np.testing.assert_allclose(result.scores["mid"], posterior(matrix)[range(100), y], atol=1e-5)


@pytest.mark.slow
def test_a_client_with_one_class_or_one_example_is_not_taken_for_noisy(train, examples, validation):
    x, y = examples["big"]
    examples["big"] = np.resize(x[y == 2], x.shape), np.full_like(y, 2)
    result = train(selection.flrd(validation), examples, 10, scored=True)
    assert result.scores["big"].mean() > 0.97 and result.scores["one"][0] > 0.97


def test_a_class_that_validation_lacks_is_always_kept(train, examples, validation):
    clean = add_noise(examples, "big", "swap:0.4")
    others = np.resize(np.flatnonzero(validation[1] != 3), 60)
    selector = selection.flrd((validation[0][others], validation[1][others]))
    result = train(selector, examples, 10, scored=True)
    chex.assert_tree_all_finite((result.state, result.scores))
    scores, given = result.scores["big"], examples["big"][1]
    assert (scores[given == 3] == 1).all()
    assert roc_auc_score(clean[given < 2], scores[given < 2]) > 0.99


def test_an_input_that_is_nan_is_reported_as_without_a_selector(train, examples, validation):
    examples["small"][0][3] = np.nan
    result = train(selection.flrd(validation), examples, 2)
    assert result.info.cohort[result.info.left_out].tolist() == [3]
    chex.assert_tree_all_finite(result.state)


@pytest.mark.slow
def test_it_finds_wrong_values_of_a_model_with_tables_on_two_devices(train):
    model = federated.Model(
        lambda key: {"items": jnp.zeros(6), "slope": jnp.zeros(())},
        lambda params, inputs: params["items"][inputs["item"]] + params["slope"] * inputs["x"],
        federated.squared_error,
        tables=(federated.Table("items", "item"),),
    )
    rng = np.random.default_rng(0)

    def ratings(size):
        inputs = {"item": rng.integers(6, size=size), "x": np.float32(rng.normal(size=size))}
        return inputs, np.float32(inputs["item"] + inputs["x"] + 0.1 * rng.normal(size=size))

    examples = {"a": ratings(200), "b": ratings(70), "c": ratings(1)}
    wrong = np.arange(200) % 3 == 0
    examples["a"][1][wrong] += np.float32(rng.uniform(1, 50, wrong.sum()))
    options = {"model": model, "table_lr": 0.5, "num_devices": 2, "chunk_size": 2}
    result = train(selection.flrd(ratings(50)), examples, 20, **options)
    assert not result.keep["a"][wrong].any() and result.keep["a"][~wrong].mean() > 0.9
    # Each item has about 30 clean ratings with a deviation of 0.1; the wrong ones would add 6.
    np.testing.assert_allclose(result.state.params["items"], np.arange(6), atol=0.1)


def test_equal_settings_share_a_compile_whatever_the_validation_set(validation):
    first, second = (selection.flrd(jax.tree.map(np.copy, validation)) for _ in range(2))
    assert first != second and len({one._replace(data=None) for one in (first, second)}) == 1


@pytest.mark.parametrize(
    ("labels", "message"), [([], "n > 0"), ([[0], [1]], r"give \[n\]"), ([0, np.nan], "NaN")]
)
def test_a_bad_validation_set_is_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        selection.flrd((np.zeros((len(labels), 4)), np.array(labels)))
