import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from examples import own_models
from fedjax_unlearn import federated, models
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import statistics
from fedjax_unlearn.models import networks, recommender, registry

SPEC = models.ModelSpec((4,), 3, "classification")


@pytest.mark.parametrize("factory", [own_models.linen, own_models.modern])
def test_padding_never_enters_batch_norm(factory):
    model, key = models.as_model(factory(SPEC), SPEC), jax.random.key(0)
    params, stats, train_fn = model.init_fn(key), model.init_stats_fn(key), jax.jit(model.train_fn)
    x, mask = np.float32(np.random.default_rng(0).normal(size=(6, 4))), np.arange(6) < 4
    (outputs, new), (padded, padded_stats) = (
        train_fn(params, stats, np.where(mask[:, None], x, fill), mask, key) for fill in (0, 1e3)
    )
    chex.assert_trees_all_equal((outputs[:4], new), (padded[:4], padded_stats))
    assert not np.array_equal(
        train_fn(params, stats, x, mask, jax.random.key(1))[0][:4], outputs[:4]
    )


def test_statistics_are_estimated_from_the_given_clients_alone():
    model, key = models.as_model(own_models.linen(SPEC), SPEC), jax.random.key(0)
    params, x = model.init_fn(key), np.float32(np.random.default_rng(0).normal(3, size=(11, 4)))
    clients = federated.pack_clients({"a": (x[:4], np.zeros(4)), "b": (x[4:], np.zeros(7))})
    stats = statistics.estimate_stats(model, params, model.init_stats_fn(key), clients, 5)
    expected = np.float64(x).mean(0) @ params["Dense_0"]["kernel"]
    np.testing.assert_allclose(stats["batch_stats"]["BatchNorm_0"]["mean"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape", "size"), [("cnn", (28, 28, 1), 61_706), ("resnet18", (32, 32, 3), 11_173_962)]
)
def test_networks_have_their_usual_sizes(name, shape, size):
    model = registry.build_model(name, models.ModelSpec(shape, 10, "classification"))
    leaves = jax.tree.leaves(jax.eval_shape(model.init_fn, jax.random.key(0)))
    assert sum(leaf.size for leaf in leaves) == size


# One title, words that fit the packed form, and more words than that has room for.
@pytest.mark.parametrize("lengths", [(15,), (15, 0, 3), (15, 3, 14)])
def test_the_title_network_is_a_convolution(lengths):
    rng = np.random.default_rng(0)
    mask = np.arange(15) < np.array(lengths)[:, None]
    words = np.float32(rng.normal(size=(len(lengths), 15, 4)) * mask[..., None])
    network = recommender.TitleCNN(widths=(2, 3), num_filters=1)
    kernel, bias = np.float32(rng.normal(size=(4, 5))), np.float32([[0.1], [0.2]])
    actual = network.apply({"params": {"kernel": kernel, "bias": bias}}, words, mask)
    for title, length, found in zip(np.float64(words), lengths, actual, strict=True):
        for taps, offset, value in zip((kernel.T[:2], kernel.T[2:]), bias, found, strict=True):
            starts = range(min(length, 16 - len(taps)))
            windows = [np.sum(title[at : at + len(taps)] * taps) + offset[0] for at in starts]
            assert value == pytest.approx(max([0, *windows]), abs=1e-5)


def wrong_width(spec):
    return models.MLP(spec.num_outputs + 1)


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("tests.models.test_models:wrong_width", r"shape \(7, 4\)"),
        ("os:getcwd", "fails"),
        ("x", "mlp"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(name, match):
    with pytest.raises(InputError, match=match):
        registry.build_model(name, SPEC)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("shape", [(9, 12, 3), (10, 7, 1), (7, 45, 1)])
def test_the_banded_product_is_a_convolution_and_a_pooling(shape, padding):
    rng = np.random.default_rng(0)
    x, kernel, bias = (
        np.float32(rng.normal(size=size)) for size in [(2, *shape), (5, 5, shape[-1], 4), 4]
    )
    variables = {"params": {"kernel": kernel, "bias": bias}}
    expected = nn.max_pool(nn.Conv(4, (5, 5), padding=padding).apply(variables, x), (2, 2), (2, 2))
    actual = jax.jit(networks.PooledConv(4, padding).apply)(variables, x)
    np.testing.assert_allclose(actual, expected, atol=2e-5)
