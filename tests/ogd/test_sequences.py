"""Outputs along a sequence, with a mask; and the packing of a state that replays its examples."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fedjax_unlearn import ogd

RNG = np.random.default_rng(0)
PARAMS = {"in": RNG.normal(size=(3, 3000)).astype("f4"), "out": np.eye(3000, 4, dtype="f4")}
INPUTS = {"x": RNG.normal(size=(2, 3, 3)).astype("f4")}
MASK = np.array([[1, 1, 0], [0, 0, 1]], bool)
LABELS = np.where(MASK, [[0, 3, 0], [0, 0, 2]], -100)


def causal(params, inputs):
    return jnp.tanh(jnp.cumsum(inputs["x"] @ params["in"], 1)) @ params["out"]


@pytest.mark.slow
def test_each_unmasked_position_gives_its_own_gradient():
    rows, positions = np.nonzero(MASK)
    expected = jax.jacrev(lambda p: causal(p, INPUTS)[rows, positions, LABELS[MASK]])(PARAMS)
    found = ogd.output_gradients(causal, PARAMS, INPUTS, LABELS, mask=MASK)
    chex.assert_trees_all_close(found, expected, atol=1e-6)
    traced = jax.jit(lambda mask: ogd.output_gradients(causal, PARAMS, INPUTS, LABELS, mask=mask))
    every = traced(MASK)["out"]
    np.testing.assert_allclose(every[MASK.ravel()], expected["out"], atol=1e-6)
    assert not every[~MASK.ravel()].any()
    values = ogd.output_gradients(lambda *args: causal(*args)[..., 0], PARAMS, INPUTS, mask=MASK)
    np.testing.assert_allclose(values["out"][0], expected["out"][0], atol=1e-6)
    assert len(ogd.output_gradients(causal, PARAMS, INPUTS, variant="ave")["out"]) == 6
    with pytest.raises(ValueError, match="mask has shape"):
        ogd.output_gradients(causal, PARAMS, INPUTS, LABELS, mask=MASK[:, :2])


def test_protected_positions_stay_put_also_after_unpacking():
    tx = ogd.project_examples(lambda params, inputs: inputs, 20)
    state = ogd.protect_examples(
        tx.init(PARAMS), PARAMS, INPUTS, variant="all", mask=MASK, apply_fn=causal
    )
    packed = jax.device_get(ogd.pack(state))
    with pytest.raises(ValueError, match="protected with causal"):
        ogd.unpack(packed, tx.init(PARAMS), PARAMS)
    state = ogd.unpack(packed, tx.init(PARAMS), PARAMS, apply_fns=[causal])
    update, _ = tx.update(jax.tree.map(np.ones_like, PARAMS), state)
    moves = abs(jax.jvp(lambda params: causal(params, INPUTS), (PARAMS,), (update,))[1])
    assert ogd.info(state).rank == 12 and moves[MASK].max() < 1e-3 < 1 < moves[~MASK].max()
