"""What accelerators are given, as far as a CPU can show it."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from fedjax_unlearn import federated, models, ogd, unlearning
from fedjax_unlearn._internal import trees
from fedjax_unlearn.federated import compiled, placement, stepping
from fedjax_unlearn.models import adapters
from tests import samples


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("stored", [True, False])
def test_a_guarded_round_lowers(platform, stored):
    model = models.as_model(models.LeNet(3), models.ModelSpec((8, 8, 1), 3, "classification"))
    guard = ogd.project(4) if stored else ogd.project_examples(model.apply_fn, 4)
    algorithm = federated.fed_avg(
        adapters.computing_in("bfloat16", model),
        client_optimizer=optax.adam(0.01),
        server_optimizer=optax.chain(optax.sgd(1.0), guard),
        batch_size=4,
        clients_per_round=3,
        chunk_size=2,
    )
    x, y = np.ones((4, 8, 8, 1), np.float32), np.zeros(4, np.int32)
    clients = federated.pack_clients(dict.fromkeys(range(5), (x, y)))
    if stored:
        state = jax.eval_shape(algorithm.init, 0)
    else:
        state = jax.jit(algorithm.init)(0)
        state = ogd.protect_examples(state, state.params, jnp.asarray(x), y)
    leaves, structure = jax.tree.flatten((state, clients))

    def step(*leaves):
        return jax.tree.leaves(algorithm.step(*jax.tree.unflatten(structure, leaves)))

    text = jax.export.export(jax.jit(step), platforms=[platform])(*leaves).mlir_module()
    assert "HIGHEST" in text and "callback" not in text and "lapack" not in text


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"rounds_per_dispatch": 3}, {"stream": True}])
def test_dispatching_ahead_changes_no_round(monkeypatch, options):
    mesh = federated.client_mesh(jax.devices()[:1])
    keywords = {"chunk_size": 1, "mesh": mesh, "clients_per_round": 3}
    lockstep = samples.line_federation("abcde", **keywords | options | {"rounds_per_dispatch": 1})
    _, *expected = samples.trained(lockstep, 7)
    monkeypatch.setattr(placement, "is_cpu", lambda mesh: False)
    _, state, history = samples.trained(samples.line_federation("abcde", **keywords | options), 7)
    assert trees.same_bits(state, expected[0])
    assert trees.same_bits(*([one.params for one in own] for own in (history, expected[1])))


def count_waits(monkeypatch):
    """Counts the calls of `jax.device_get` that find an array on a device, and other reads.

    A CPU's arrays can be read without a transfer, so `jax.transfer_guard` would not see a read.
    """
    waits, get, array = [], jax.device_get, type(jnp.zeros(1))

    def counted_get(tree):
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)):
            waits.append("device_get")
        return get(tree)

    def counted(name, function):
        def call(value, *args, **keywords):
            if isinstance(value, array) and sys._getframe(1).f_globals["__name__"].startswith(
                "fedjax"
            ):
                waits.append(name)
            return function(value, *args, **keywords)

        return call

    monkeypatch.setattr(jax, "device_get", counted_get)
    monkeypatch.setattr(jax, "block_until_ready", counted_get)
    for name in ("asarray", "array", "ravel"):
        monkeypatch.setattr(np, name, counted(name, getattr(np, name)))
    for name in ("__bool__", "__int__", "__float__", "__index__", "tolist", "item"):
        monkeypatch.setattr(array, name, counted(name, getattr(array, name)))
    return waits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "keywords", "keep_shares"),
    [
        ("secant", {}, True),
        ("secant", {"stream": True}, False),
        ("secant", {"clients_per_round": 6, "server_optimizer": optax.adam(0.01)}, True),
        ("coupled", {"clients_per_round": 8}, False),
    ],
)
def test_over_200_rounds_the_host_waits_at_most_20_times(
    monkeypatch, method, keywords, keep_shares
):
    mesh = federated.client_mesh(jax.devices()[:1])
    federation = samples.line_federation("abcdefghijkl", mesh=mesh, **keywords)
    start, waits = jax.device_get(federation.init(0)), count_waits(monkeypatch)
    state, history = federation.train(start, 200, federated.History(keep_shares=keep_shares))
    assert 0 < len(waits) <= 20, waits
    waits.clear()
    unlearning.forget(federation, state, history, "c", method)
    assert 0 < waits.count("device_get") <= 20, waits
    # The other reads are of finished arrays before and after the rounds, so none is added by them.
    others, waits[:] = len(waits) - waits.count("device_get"), []
    state, history = federation.train(start, 100, federated.History(keep_shares=keep_shares))
    waits.clear()
    unlearning.forget(federation, state, history, "c", method)
    assert others <= len(waits) - waits.count("device_get") + 2, waits


def test_an_accelerator_gets_many_rounds_in_each_dispatch(monkeypatch):
    mesh, calls, steps = federated.client_mesh(jax.devices()[:1]), [], stepping._steps
    monkeypatch.setattr(placement, "is_cpu", lambda mesh: False)
    monkeypatch.setattr(stepping, "_steps", lambda *args: calls.append(1) or steps(*args))
    assert samples.trained(samples.line_federation("abc", mesh=mesh), 200)[2].shares
    assert len(calls) == 13


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "SAME", "strides": 2},
        {"padding": "VALID", "strides": (1, 3)},
        {"padding": ((2, 0), (1, 1))},
        {"padding": "CIRCULAR"},
        {"kernel_dilation": 2},
        {"feature_group_count": 2},
    ],
)
def test_patches_give_xlas_convolution(options):
    x = np.float32(np.random.default_rng(0).normal(size=(2, 7, 9, 4)))
    plain, ours = (
        nn.Conv(6, (3, 2), conv_general_dilated=fn, **options) for fn in (None, models.convolve)
    )
    params = plain.init(jax.random.key(0), x)
    np.testing.assert_allclose(ours.apply(params, x), plain.apply(params, x), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_linen", [True, False])
def test_a_gpus_tactics_change_only_rounding_and_leave_no_convolution(monkeypatch, is_linen):
    def flat(x):
        return x.mean((1, 2))

    net = nn.Sequential([nn.Conv(3, (3, 3)), flat])
    net = net if is_linen else nnx.Sequential(nnx.Conv(1, 3, (3, 3), rngs=nnx.Rngs(0)), flat)
    rng = np.random.default_rng(0)
    examples = {n: (np.float32(rng.normal(size=(n, 4, 4, 1))), np.arange(n) % 3) for n in (3, 5, 9)}
    clients, found = federated.pack_clients(examples), {}
    for name in ("tpu", "gpu"):
        monkeypatch.setattr(
            placement,
            "tactics",
            lambda name=name: placement._TACTICS.get(name, placement.Tactics()),
        )
        model = models.as_model(net, models.ModelSpec((4, 4, 1), 3, "classification"))
        algorithm = federated.fed_avg(
            model, client_optimizer=samples.SGD, batch_size=4, chunk_size=3
        )
        step = jax.jit(algorithm.step).lower(algorithm.init(0), clients)
        assert ("stablehlo.convolution" in step.as_text()) == (name == "tpu")
        found[name] = trees.ravel(step.compile()(algorithm.init(0), clients)[0].params)
    np.testing.assert_allclose(found["gpu"], found["tpu"], atol=1e-6)


def test_a_chunk_is_as_wide_as_its_activations_allow(monkeypatch):
    model = models.as_model(models.MLP(2, (256,)), models.ModelSpec((2,), 2, "classification"))
    examples = dict.fromkeys(range(32), (np.ones((2, 2), "f4"), np.zeros(2, int)))
    small, large = (
        federated.Federation(model, examples, client_optimizer=samples.SGD, batch_size=size)
        for size in (2, 1024)
    )
    each, _ = compiled.footprint(model, large.clients, 1024)
    assert each > 4 * 1024 * 256
    monkeypatch.setattr(placement, "is_cpu", lambda mesh: False)
    monkeypatch.setattr(placement, "memory_of", lambda device: 6 * each)
    sized = [one.backend._sized(model, one.recipe).chunk_size for one in (small, large)]
    assert sized == [32 // jax.device_count(), 3]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(28, 28, 1), (9, 11, 3)])
def test_an_accelerator_gets_the_same_lenet_as_plain_convolutions(monkeypatch, shape):
    net, x = models.LeNet(3), np.float32(np.random.default_rng(0).normal(size=(2, *shape)))
    params = jax.jit(net.init)(jax.random.key(0), x)
    banded = jax.jit(net.apply)(params, x)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    np.testing.assert_allclose(
        jax.jit(lambda *args: net.apply(*args))(params, x), banded, atol=1e-5
    )
    text = jax.jit(jax.grad(lambda params: net.apply(params, x).sum())).lower(params).as_text()
    assert "convolution" in text and "select_and_scatter" not in text
