"""`residual` against what it approximates: the retrained model."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import evaluation, federated, unlearning
from fedjax_unlearn.runs import Run
from fedjax_unlearn.unlearning.methods.residual import implicit_step
from tests import samples


def test_it_nears_retraining_where_subtracting_everything_overshoots(reference):
    x, y = reference.rows["a"]
    # Only the leaver has the last feature, and it disagrees about the others.
    reference.rows = {
        name: (own * [1, 1, 1, 1, 1, 0], z) for name, (own, z) in reference.rows.items()
    }
    reference.rows["a"] = x, 3 * x[:, 5] - y
    run = reference.run(40)
    methods = ["retrain", "residual", "examples.own_method:subtract_all"]
    nothing, _, ours, plain = (one["metrics"] for one in evaluation.compare(*run.now, "a", methods))
    assert ours["distance"] < nothing["distance"] < plain["distance"]
    # Here a visit sees all that a client has, so the recurrence needs no allowance for sampling.
    whole = unlearning.residual(stiffness=1.0, settle_steps=0)
    exact = evaluation.compare(*run.now, "a", ["retrain", whole])[2]["metrics"]
    assert exact["distance"] < 0.25 * nothing["distance"]

    # Where no retained client has a say, the whole residual goes.
    run.forget("a", "residual")
    assert run.model[5] == pytest.approx(run.start[5], abs=1e-4)


@pytest.mark.parametrize("server", [{}, {"server": (0.7, 0.9)}])
def test_running_every_round_again_is_retraining(reference, server):
    run = reference.run(5, client_lr_decay=0.9, **server)
    lr, momentum = (0.7, 0.9) if server else (1.0, 0.0)
    expected = reference.trajectory(run.start, "bcde", 5, lr, momentum, 0.9)[-1]
    run.forget("a", unlearning.residual(last_rounds=5))
    # Parameters are of order one, and five rounds add their float32 roundings.
    np.testing.assert_allclose(run.model, expected, atol=1e-5)


@pytest.mark.parametrize("rounds, visits", [(4, 16), (30, 30), (90, 30)])
def test_visits_grow_with_the_leavers_rounds_up_to_a_limit(reference, rounds, visits):
    only_visits = unlearning.residual(last_rounds=0, settle_steps=0, most_steps=40)
    run = reference.run(rounds)
    info = run.forget("a", only_visits).info
    assert info["visits"] == visits


def test_a_visit_is_an_implicit_gauss_newton_step():
    rng = np.random.default_rng(0)
    x, w, change = rng.normal(size=(5, 4)), rng.normal(size=4), 0.3 * rng.normal(size=4)
    y, times = np.array([0, 1, 1, 0, 1]), np.array([1.0, 2, 3, 4, 0])
    logits_fn = lambda w, x: jnp.stack([0 * x[:, 0], x @ w], 1)  # noqa: E731
    model = federated.Model(None, logits_fn, federated.cross_entropy)
    slopes = [1 / (1 + np.exp(-x @ at)) for at in (w, w - change)]
    curvature = (slopes[0] - slopes[1]) / (x @ change)
    stiffness, share = times * curvature, 1.0
    for _ in range(3):
        hat = x @ np.linalg.solve(share * np.eye(4) + x.T * stiffness @ x, x.T * stiffness)
        share = max(np.average(1 - np.diag(hat), weights=stiffness), 1 / 8)
    expected = np.linalg.solve(np.eye(4) + x.T * (stiffness / share) @ x, change)

    batch = jnp.float32(x), jnp.asarray(y)
    actual = implicit_step(model, 4, jnp.float32(w), None, batch, times, jnp.float32(change))
    # The solve has a ridge of 1e-4.
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.slow
def test_it_removes_a_backdoor_under_an_adaptive_client_optimizer(tmp_path):
    options = {"client_optimizer": "adam", "client_lr": 0.003, "backdoor_clients": ["0"]}
    run = Run.create(tmp_path, seed=101, backdoor_fraction=0.5, eval_every=0, **options)
    run.train(30)
    before, after = run.forget("0", "residual")["metrics"].values()
    assert before["backdoor_success"] > 0.5 and after["backdoor_success"] < 0.05
    assert after["accuracy"] > before["accuracy"] - 0.02


def test_its_steps_follow_the_models_own_loss():
    rng = np.random.default_rng(0)
    x, y = jnp.float32(rng.normal(size=(5, 4))), jnp.array([0, 1, 1, 0, 1])
    w, change = jnp.float32(rng.normal(size=(2, 4, 2)))

    def step(weight, time):
        model = federated.Model(
            None, lambda w, x: x @ w, lambda *a: weight * federated.cross_entropy(*a)
        )
        return implicit_step(model, 4, w, None, (x, y), jnp.full(5, time), 0.3 * change)

    # A loss three times as steep is three times the training.
    np.testing.assert_allclose(step(3.0, 1.0), step(1.0, 3.0), atol=1e-5)
    assert not np.allclose(step(3.0, 1.0), step(1.0, 1.0), atol=1e-2)


def test_it_follows_any_linear_server_optimizer():
    schedule = optax.linear_schedule(1.0, 0.2, 5)
    server = optax.chain(optax.add_decayed_weights(0.05), optax.sgd(schedule, 0.6, nesterov=True))
    federation = samples.line_federation("abcde", server_optimizer=server)
    removal = unlearning.forget(
        *samples.trained(federation, 5), "a", unlearning.residual(last_rounds=5)
    )
    _, expected, _ = samples.trained(federation.without("a"), 5)
    np.testing.assert_allclose(removal.state.params, expected.params, atol=1e-5)
    assert optax.tree.get(removal.state.opt_state, "count") == 5  # The schedule goes on.
