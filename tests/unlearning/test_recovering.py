"""The rivals that need no history, and their recovery rounds, against float64 references."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

from fedjax_unlearn import federated, models, unlearning
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.methods.recovering import first_layer
from tests import samples

# Weights are of order one, and pass through a few rounds of float32 sums.
ROUNDING = 5e-6


@pytest.fixture
def run(reference):
    """Without a history, a request costs only what its method does."""
    return reference.run(history="none")


def test_finetune_is_more_rounds_without_the_leavers_momentum(reference):
    run = reference.run(history="none", server=(0.5, 0.9))
    expected = reference.trajectory(run.model, "bcde", 3, 0.5, 0.9)[-1]
    removal = run.forget("a", unlearning.finetune(rounds=3))
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)
    assert removal.cost["example_gradients"] == 3 * reference.count("bcde")
    assert removal.state.round == removal.history.stop == 4


def test_negate_recovers_from_the_negated_model(reference, run):
    expected = reference.trajectory(-run.model, "bcde", 2)[-1]
    removal = run.forget("a", unlearning.negate(recovery_rounds=2))
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)
    assert removal.cost["example_gradients"] == 2 * reference.count("bcde")


def test_the_first_layer_is_the_first_that_runs_whatever_its_name():
    model = models.as_model(models.LeNet(3), models.ModelSpec((8, 8, 1), 3, "classification"))
    params, image = jax.eval_shape(model.init_fn, jax.random.key(0)), np.zeros((1, 8, 8, 1), "f4")
    assert first_layer(model, params, None, image) == "PooledConv_0/kernel"


def test_negate_leaves_the_other_leaves_alone():
    start = {"a": np.ones(2, "f4"), "b": np.ones((2, 1), "f4"), "c": np.ones((6, 2), "f4")}
    model = samples.LINE._replace(
        init_fn=lambda key: start, apply_fn=lambda p, x: (p["a"] + x @ p["c"]) @ p["b"]
    )
    trained = samples.trained(samples.line_federation("ab", model), 0)
    for layer, negated in ((None, "c"), ("[ab]", "ab")):
        params = unlearning.forget(*trained, "a", unlearning.negate(layer, 0)).state.params
        np.testing.assert_equal(
            jax.device_get(params), {k: -v if k in negated else v for k, v in start.items()}
        )
    with pytest.raises(InputError, match="negate_layer=d` matches no trained parameter"):
        unlearning.forget(*trained, "a", unlearning.negate("d"))


@pytest.mark.parametrize("regular", [False, True])
def test_puf_negates_the_leavers_update(reference, run, regular):
    w, leaving, staying = run.model, reference.count("ab"), regular * reference.count("cde")
    push = -(20 if regular else 2) * leaving * reference.aggregate(w, "ab")
    w = w + (push + staying * reference.aggregate(w, "cde")) / (leaving + staying)
    removal = run.forget(["a", "b"], unlearning.puf(regular=regular, recovery_rounds=1))
    np.testing.assert_allclose(run.model, w + reference.aggregate(w, "cde"), atol=ROUNDING)
    assert removal.cost["example_gradients"] == leaving + staying + reference.count("cde")


def test_neggrad_plus_descends_its_loss(reference, run):
    start = w = run.model
    for _ in range(3):
        retained = -reference.aggregate(w, "bcde") / reference.lr + 0.5 * (w - start)
        w = w - 0.1 * (0.8 * retained - 0.2 * reference.gradient(w, "a"))
    removal = run.forget("a", unlearning.neggrad_plus(0.8, 0.1, epochs=3, batch_size=128, l2=0.5))
    np.testing.assert_allclose(run.model, w, atol=ROUNDING)
    assert removal.cost["example_gradients"] == 3 * reference.count("abcde")
    with pytest.raises(InputError, match=r"diverged.*Raise `neggrad_plus_alpha`"):
        run.forget("b", unlearning.neggrad_plus(0.0, 1e9, batch_size=128))


def test_fedquit_distils_a_teacher_without_the_true_class():
    model = federated.Model(
        lambda key: jax.random.normal(key, (6, 3)), lambda w, x: x @ w, federated.cross_entropy
    )
    rows = {name: samples.rows_of(name) for name in "ab"}
    trained = samples.trained(samples.line_federation(rows, model), 0, "none")
    w, (x, y) = np.float64(trained[1].params), rows["a"]
    teacher, mean, square = x @ w, 0, 0
    teacher[np.arange(len(y)), y] = teacher.min(1)
    for step in (1, 2, 3):
        grad = x.T @ (softmax(x @ w, 1) - softmax(teacher, 1)) / len(y)
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        w = w - 0.05 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    removal = unlearning.forget(*trained, "a", unlearning.fedquit(0.05, 3, recovery_rounds=0))
    np.testing.assert_allclose(removal.state.params, w, atol=ROUNDING)
    assert removal.cost["example_gradients"] == 3 * len(y)


def test_each_epoch_of_batches_has_every_example_once():
    clients = federated.pack_clients({"a": (np.arange(3),) * 2, "b": (np.arange(3, 7),) * 2})
    batches = sampling.batches(clients, 3, jax.random.key(0))
    epochs = [
        [x for _ in range(3) for one in [next(batches)] for x in one.labels[one.mask]]
        for _ in range(2)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(7)) and epochs[0] != epochs[1]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("finetune", {"rounds": 0}),
        ("negate", {"recovery_rounds": -1}),
        ("puf", {"scale": 0.0}),
        ("fedquit", {"lr": float("nan")}),
        ("neggrad_plus", {"alpha": 1.5}),
        ("neggrad_plus", {"epochs": float("inf")}),
        ("ascent", {"distance": -1.0}),
    ],
)
def test_a_bad_setting_is_named(name, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        getattr(unlearning, name)(**settings)
