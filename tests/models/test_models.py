import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from examples import own_models
from fedjax_unlearn import federated, models
from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated.model import estimate_stats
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
    stats = estimate_stats(model, params, model.init_stats_fn(key), clients, 5)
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
def test_the_one_product_is_a_convolution_and_a_pooling(shape, padding):
    rng = np.random.default_rng(0)
    x, kernel, bias = (
        np.float32(rng.normal(size=size)) for size in [(2, *shape), (5, 5, shape[-1], 4), 4]
    )
    variables = {"params": {"kernel": kernel, "bias": bias}}

    def plain(variables, x):
        return nn.max_pool(nn.Conv(4, (5, 5), padding=padding).apply(variables, x), (2, 2), (2, 2))

    expected, plain_vjp_fn = jax.vjp(plain, variables, x)
    actual, vjp_fn = jax.vjp(jax.jit(networks.PooledConv(4, padding).apply), variables, x)
    np.testing.assert_allclose(actual, expected, atol=2e-5)
    weights = np.float32(rng.normal(size=expected.shape))
    for own, usual in zip(
        *map(jax.tree.leaves, (vjp_fn(weights), plain_vjp_fn(weights))), strict=True
    ):
        np.testing.assert_allclose(own, usual, atol=5e-5)


class Normalised(nnx.Module):
    def __init__(self):
        self.norm, self.seen = nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Variable(jnp.zeros(4))
        self.constant = nnx.Variable(jnp.eye(4, 3))

    def __call__(self, x, train):
        self.seen[...] += train * x[0]
        return self.norm(x) @ self.constant[...]


class LinenNormalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(use_running_average=not train)(x)[:, :3]


@pytest.mark.parametrize("make", [Normalised, LinenNormalised])
def test_a_short_batch_gives_the_variance_that_a_full_one_would(make):
    model, key = models.as_model(make(), SPEC), jax.random.key(0)
    params, stats = model.init_fn(key), model.init_stats_fn(key)
    x = np.float32(np.random.default_rng(0).normal(0, 9, size=(6, 4)))
    for size in (1, 2, 6):
        leaves = trees.flatten(model.train_fn(params, stats, x, np.arange(6) < size, key)[1])
        (found,) = (leaf for path, leaf in leaves.items() if path.endswith("var"))
        expected = 0.99 + 0.01 * x[:size].var(0, ddof=1) * 5 / 6 if size > 1 else 1
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_the_nnx_variables_that_training_changes_are_statistics():
    model = models.as_model(Normalised(), SPEC)
    examples = {name: (np.full((1, 4), name, "f4"), [0]) for name in (1, 3)}
    federation = federated.Federation(model, examples, client_optimizer=optax.sgd(0), batch_size=2)
    with pytest.warns(UserWarning, match=r"100% of the examples are alone.*BatchNorm"):
        state, _ = federation.train(federation.init(0), 2)
    assert state.stats["seen"].tolist() == [4] * 4 and "constant" not in state.stats


def plain_logit(spec):
    loss_fn = optax.sigmoid_binary_cross_entropy
    return federated.Model(lambda key: jnp.ones(4), lambda w, x: x @ w, loss_fn)


@pytest.mark.parametrize(
    "factory", [lambda spec: nn.Dense(1, kernel_init=nn.initializers.ones), plain_logit]
)
def test_one_logit_serves_two_classes(factory):
    model = registry.build_model(factory, SPEC._replace(num_outputs=2))
    x, y = np.eye(2, 4, dtype="f4"), np.array([0, 1])
    logits = model.apply_fn(model.init_fn(jax.random.key(0)), x)
    assert logits.tolist() == [[0, 1], [0, 1]]
    np.testing.assert_allclose(model.loss_fn(logits, y), np.log1p(np.exp([1, -1])), rtol=1e-6)


def test_a_label_with_no_output_is_refused_or_left_out():
    model = models.as_model(nn.Dense(3), SPEC)
    examples = {"a": (np.ones((2, 4)), np.array([0, 2])), "b": (np.ones((2, 4)), np.array([1, 3]))}
    keywords = {"client_optimizer": optax.sgd(0.1), "batch_size": 2}
    with pytest.raises(InputError, match=r"label is 3.*0 to 2"):
        federated.Federation(model, examples, **keywords)
    algorithm = federated.fed_avg(model, **keywords)
    _, info = jax.jit(algorithm.step)(algorithm.init(0), federated.pack_clients(examples))
    assert info.left_out.tolist() == [False, True]
