"""The round and the projections lower for accelerators, and hold no call back to the host."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import federated, models, ogd
from fedjax_unlearn.models import adapters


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
