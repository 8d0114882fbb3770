"""What accelerators are given, as far as a CPU can show it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import federated, models, ogd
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
@pytest.mark.parametrize(
    "options", [{"rounds_per_dispatch": 1}, {"rounds_per_dispatch": 3}, {"stream": True}]
)
def test_donating_and_dispatching_ahead_change_no_round(monkeypatch, options):
    mesh = federated.client_mesh(jax.devices()[:1])
    federation = samples.line_federation("abcde", chunk_size=1, mesh=mesh, **options)
    _, *expected = samples.trained(federation, 5)
    monkeypatch.setattr(placement, "is_cpu", lambda mesh: False)
    start = federation.init(0)
    state, history = federation.train(start, 5)
    assert trees.same_bits(state, expected[0]) and trees.same_bits(start, federation.init(0))
    assert trees.same_bits(*([one.params for one in own] for own in (history, expected[1])))

    recipe = federation.recipe._replace(
        server_optimizer=optax.chain(optax.sgd(1.0), optax.identity())
    )
    fixed = stepping.Fixed(federation.model, optax.EmptyState(), None)
    lowered = stepping._programs(donating=True)[0].lower(recipe, state, federation.clients, fixed)
    assert "aliasing_output" in lowered.as_text() or "buffer_donor" in lowered.as_text()


def test_a_chunk_is_as_wide_as_its_activations_allow(monkeypatch):
    model = models.as_model(models.MLP(2, (256,)), models.ModelSpec((2,), 2, "classification"))
    examples = dict.fromkeys(range(32), (np.ones((2, 2), "f4"), np.zeros(2, int)))
    small, large = (
        federated.Federation(model, examples, client_optimizer=samples.SGD, batch_size=size)
        for size in (2, 1024)
    )
    each = compiled.bytes_per_client(model, large.clients, 1024)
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
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_allclose(
        jax.jit(lambda *args: net.apply(*args))(params, x), banded, atol=1e-5
    )
    text = jax.jit(jax.grad(lambda params: net.apply(params, x).sum())).lower(params).as_text()
    assert "convolution" in text and "select_and_scatter" not in text
