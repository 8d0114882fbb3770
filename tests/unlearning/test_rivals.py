"""Each rival against an identity, or a float64 reference."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from examples.own_method import subtract_all
from fedjax_unlearn import evaluation, federated, unlearning
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.unlearning.methods import ascent, rebuilding
from tests import samples

# Weights are of order one, and pass through a few rounds of float32 sums.
ROUNDING = 5e-6
SUBTRACT = subtract_all()


def test_federaser_on_identical_clients_is_retraining(reference):
    reference.rows = dict.fromkeys("abcde", reference.rows["a"])
    run = reference.run(server=(0.5, 0.9))
    expected = reference.trajectory(run.start, "bcde", 4, 0.5, 0.9)[-1]
    run.forget("a", unlearning.federaser(interval=1, work=1.0))
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)


def test_federaser_calibrates_and_leaves_a_history_that_replays(reference):
    run = reference.run()
    old = reference.trajectory(run.start, "abcde", 4)

    def calibrated(w, t, clients):
        new, stored = ([reference.aggregate(at, [c]) for c in clients] for at in (w, old[t]))
        scaled = [
            a * np.linalg.norm(b) / np.linalg.norm(a) for a, b in zip(new, stored, strict=True)
        ]
        return np.average(scaled, 0, [len(reference.rows[c][1]) for c in clients])

    middle = old[0] + calibrated(old[0], 0, "bcde")
    run.forget("a", unlearning.federaser(interval=2))
    expected = middle + calibrated(middle, 2, "bcde")
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)
    run.forget("b", SUBTRACT)
    expected = old[0] + calibrated(old[0], 0, "cde") + calibrated(middle, 2, "cde")
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)


def test_federasers_defaults_beat_doing_nothing_on_a_short_run(reference):
    reference.rows["a"] = reference.rows["a"][0], 2 + reference.rows["a"][1]
    methods = ["retrain", "federaser", unlearning.federaser(interval=2)]
    *_, default, skipping = evaluation.compare(*reference.run(3).now, "a", methods)
    assert default["metrics"]["distance_ratio"] < 0.5 < skipping["metrics"]["distance_ratio"]
    # Half of one batch is that batch.
    assert default["cost"]["example_gradients"] == 3 * reference.count("bcde")


def test_fedrecover_is_retraining_if_every_round_is_corrected_and_near_it_if_not(reference):
    run = reference.run(12, history="full")
    quick = {"warmup": 3, "period": 3, "final": 1}
    methods = ["retrain", unlearning.fedrecover(**quick)]
    trained, retrained, recovered = evaluation.compare(*run.now, "a", methods)
    assert recovered["metrics"]["distance"] < 0.3 * trained["metrics"]["distance"]
    assert recovered["cost"]["example_gradients"] < 0.7 * retrained["cost"]["example_gradients"]
    # With τ at the least stored coordinate, every estimate is abnormal.
    info = unlearning.forget(*run.now, "a", unlearning.fedrecover(**quick, tolerance=1.0)).info
    assert info["estimated_updates"] == 0

    expected = reference.trajectory(run.start, "bcde", 12)[-1]
    run.forget("a", unlearning.fedrecover(warmup=0, period=1))
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)


@pytest.mark.parametrize(
    "method", [unlearning.fedrecover(warmup=0, period=1), unlearning.federaser(work=1.0)]
)
def test_a_rebuilt_run_trains_on_with_its_own_momentum(reference, method):
    reference.rows = dict.fromkeys("abcde", reference.rows["a"])
    run = reference.run(history="full", server=(0.5, 0.9))
    expected = reference.trajectory(run.start, "bcde", 7, 0.5, 0.9)[-1]
    run.forget("a", method)
    run.train(3)
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)
    # A later request must follow the optimizer through that round, and not reset it there.
    assert not run.now[2].optimizer_resets


def test_the_hessian_product_is_that_of_the_compact_form():
    rng = np.random.default_rng(0)
    root, shifts, vector = rng.normal(size=(6, 6)), rng.normal(size=(6, 2)), rng.normal(size=6)
    changes = root @ root.T @ shifts
    products = shifts.T @ changes
    sigma, lower = products[1, 1] / (shifts[:, 1] @ shifts[:, 1]), np.tril(products, -1)
    middle = np.block([[sigma * shifts.T @ shifts, lower], [lower.T, -np.diag(np.diag(products))]])
    sides = np.c_[sigma * shifts, changes]
    expected = sigma * vector - sides @ np.linalg.solve(middle, sides.T @ vector)
    actual = rebuilding.hessian_product(list(zip(shifts.T, changes.T, strict=True)), vector)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_rebuilding_refuses_what_it_cannot_do(reference):
    with pytest.raises(InputError, match="fedrecover` needs `history=full`"):
        reference.run(0).forget("a", "fedrecover")
    with pytest.raises(InputError, match=r"federaser.*server_optimizer"):
        adaptive = samples.line_federation("abcde", server_optimizer=optax.adam(0.1))
        unlearning.forget(*samples.trained(adaptive, 0), "a", "federaser")


def test_ascent_starts_from_the_retained_clients_mean(reference):
    run = reference.run()
    last = reference.trajectory(run.start, "abcde", 3)[-1]
    run.forget("a", unlearning.ascent(stop=1e-9))
    expected = last + reference.aggregate(last, "bcde")
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)


def test_ascent_clips_and_stays_in_its_ball(reference):
    x, y = reference.rows["a"]
    w, velocity = np.zeros(7), 0
    for _ in range(6):
        grad = reference.gradient(w, "a")
        velocity = 0.9 * velocity + grad * min(1, 0.5 / np.linalg.norm(grad))
        w = (w + 0.1 * velocity) * min(1, 0.4 / np.linalg.norm(w + 0.1 * velocity))
    model = federated.Model(None, lambda w, x: x @ w[:6] + w[6], federated.squared_error)
    leavers, limits = federated.pack_clients({"a": (x, y)}), ascent.Limits(0.1, 0.5, 0.4, 1e9, 6)
    actual, _ = ascent.ascend(model, jnp.zeros(7), None, leavers, np.uint32([0, 0]), limits, 0 * w)
    assert np.linalg.norm(w) == pytest.approx(0.4)
    np.testing.assert_allclose(actual, w, atol=ROUNDING)


def test_ascent_stops_at_a_distance_from_the_leavers_last_model_or_after_its_epochs(reference):
    run = reference.run()
    last = reference.trajectory(run.start, "abcde", 3)[-1]
    w, theirs = (last + reference.aggregate(last, clients) for clients in ("bcde", "a"))
    velocity, steps = 0, 0
    while np.sum((w - theirs) ** 2) <= 0.5:
        grad = reference.gradient(w, "a")
        velocity = 0.9 * velocity + grad * min(1, 5 / np.linalg.norm(grad))
        w, steps = w + 0.01 * velocity, steps + 1
    settings, now = {"radius": 100, "distance": 0.5, "stop": 1e-9}, run.now
    removal = run.forget("a", unlearning.ascent(**settings))
    assert removal.info["steps"] == steps > 3
    np.testing.assert_allclose(run.model, w, atol=ROUNDING)

    # Unless the history is rewritten, only the last round is replayed.
    *_, short = evaluation.compare(*now, "a", [unlearning.ascent(**settings, epochs=3)])
    assert short["cost"]["example_gradients"] == (1 + 3) * reference.count("a")


def test_fedosd_steps_orthogonally_and_later_rounds_do_not_lead_back(reference):
    run = reference.run()
    w, (x, y) = run.model, reference.rows["a"]
    x = np.c_[x, np.ones(len(y))]
    errors = x @ w - y
    p = np.exp(-(errors**2))
    wanted = 0.1 * x.T @ (2 * errors * p / (2 - p)) / len(y)
    others = np.array([reference.gradient(w, name) for name in "bcde"]).T
    step = wanted - others @ np.linalg.lstsq(others, wanted)[0]
    step *= np.linalg.norm(wanted) / np.linalg.norm(step)
    run.forget("a", unlearning.fedosd(rounds=1, recovery_rounds=0))
    np.testing.assert_allclose(run.model, w + step, atol=ROUNDING)

    run.train(1)
    free = np.array([reference.aggregate(w + step, [name]) for name in "bcde"])
    turned = free - np.outer(free @ step, step) / (step @ step)
    turned *= (np.linalg.norm(free, axis=1) / np.linalg.norm(turned, axis=1))[:, None]
    np.testing.assert_allclose(run.model, w + step + turned.mean(0), atol=10 * ROUNDING)
    # The history has the clients' own updates, which a later request can replay.
    *_, last = run.now[2]
    own = reference.aggregate(w + step, "bcde")
    np.testing.assert_allclose(last.totals.updates / last.totals.weight, own, atol=ROUNDING)
    assert last.updates is None


@pytest.mark.slow
def test_fedosds_guard_keeps_an_adaptive_server_off_the_line_too():
    federation = samples.line_federation("abcde", server_optimizer=optax.adam(0.1))
    federation, state, history = samples.trained(federation, 3)
    removal = unlearning.forget(federation, state, history, "a", unlearning.fedosd(rounds=1))
    after, _ = removal.federation.train(removal.state, 1, removal.history)
    away, move = removal.state.params - state.params, after.params - removal.state.params
    assert abs(away @ move) < 1e-4 * np.linalg.norm(away) * np.linalg.norm(move)


def test_fedosd_ignores_the_scale_and_repeats_of_the_others():
    rng = np.random.default_rng(0)
    update, others = np.float32(rng.normal(size=30)), np.float32(rng.normal(size=(3, 30)))
    tiny = 1e-4 * np.concatenate([others, others[:1] + others[1:2]])
    expected = ascent.orthogonal_step(update, others)
    np.testing.assert_allclose(ascent.orthogonal_step(update, tiny), expected, atol=1e-5)


def test_hes_penalty_is_his_loss(reference):
    run = reference.run()
    w = run.model
    run.forget(["a", "b"], "drop", guard="penalty", penalty_delta=0.2)
    run.train(1)
    ascent = 0.1 * 0.2 * (reference.gradient(w, "a") + reference.gradient(w, "b"))
    expected = w + reference.aggregate(w, "cde") + ascent
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)
