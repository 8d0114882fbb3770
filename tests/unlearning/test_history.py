"""The residuals, seen through a method that subtracts their sum, against float64 references."""

import numpy as np
import pytest

from examples.own_method import subtract_all
from fedjax_unlearn import unlearning
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import Federation

SUBTRACT = subtract_all()
# Weights are of order one, and pass through four rounds of float32 sums.
ROUNDING = 5e-6


@pytest.mark.parametrize("kept", ["replay", "full"])
def test_residuals_of_two_requests_under_momentum_and_decay(reference, kept):
    run = reference.run(history=kept, server=(0.5, 0.9), client_lr_decay=0.8)
    *models, expected = reference.trajectory(run.start, "abcde", 4, 0.5, 0.9, 0.8)
    for before, after in (("abcde", "bcde"), ("bcde", "cde")):
        for t, w in enumerate(models):
            gain = 0.5 * 0.8**t * sum(0.9**step for step in range(4 - t))
            expected -= gain * (reference.aggregate(w, before) - reference.aggregate(w, after))
        run.forget(before[0], SUBTRACT)
        np.testing.assert_allclose(run.model, expected, atol=ROUNDING)

    # The momentum held the leavers, and has been reset.
    run.train(1)
    expected += 0.5 * 0.8**4 * reference.aggregate(expected, "cde")
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)


@pytest.mark.parametrize("kept", ["replay", "full"])
def test_rows_and_then_their_client_add_up_to_that_client(reference, kept):
    run = reference.run(history=kept)
    *models, trained = reference.trajectory(run.start, "abcde", 4)
    everyone = sum(reference.aggregate(w, "abcde") for w in models)
    run.forget({"a": [0, 1, 2]}, SUBTRACT)

    reference.rows["a"] = tuple(array[3:] for array in reference.rows["a"])
    expected = trained - everyone + sum(reference.aggregate(w, "abcde") for w in models)
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)
    run.forget("a", SUBTRACT)
    expected = trained - everyone + sum(reference.aggregate(w, "bcde") for w in models)
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)


def test_fedrecovery_follows_its_formula(reference):
    run = reference.run()
    *models, trained = reference.trajectory(run.start, "abcde", 4)
    aggregates = np.array([reference.aggregate(w, "abcde") for w in models])
    residuals = aggregates - [reference.aggregate(w, "cde") for w in models]
    expected = trained - 3 * np.average(residuals, 0, np.sum(aggregates**2, 1))
    run.forget(["a", "b"], unlearning.fedrecovery(scale=3.0), guard="none")
    np.testing.assert_allclose(run.model, expected, atol=ROUNDING)


def test_a_replay_that_misses_the_stored_norm_is_refused(reference, monkeypatch):
    run, train = reference.run(), Federation.start_cohort
    monkeypatch.setattr(
        Federation, "start_cohort", lambda *a, **kw: train(*a, **kw | {"work": 0.0})
    )
    with pytest.raises(InputError, match=r"client 'a'.*round 1.*retrain"):
        run.forget("a", SUBTRACT)


def test_hes_variant_spares_the_retained_examples(reference):
    reference.rows = {c: (x * ([1] * 5 + [c == "a"]), y) for c, (x, y) in reference.rows.items()}
    run = reference.run()
    plain, spared = (
        unlearning.forget(
            *run.now, "a", unlearning.fedrecovery(3, project), guard="none"
        ).state.params
        for project in (False, True)
    )
    # Only the leaver has the sixth feature, and the others' examples span all the rest.
    expected = np.where(np.arange(7) == 5, plain, run.model)
    np.testing.assert_allclose(spared, expected, atol=ROUNDING)
