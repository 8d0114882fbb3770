"""The baselines, their composition, and their names."""

import chex
import numpy as np
import pytest

from fedjax_unlearn import selection
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.selection.registry import NAMES, build_selector

CLEAN = {"big": np.arange(300) % 3 > 0, "gone": np.zeros(9, bool), "small": np.zeros(10, bool)}


def test_small_loss_keeps_each_clients_smallest_losses(train, examples):
    selector = selection.small_loss({"big": 0.4, "small": 1.0, "one": 0.2}, warmup_rounds=1)
    first = train(selector, examples, 1)
    second = train(selector, examples, 1, state=first.state)
    # The losses of a model at zero all tie.
    assert all(keep.all() for keep in first.keep.values())
    assert [keep.sum() for keep in second.keep.values()] == [180, 100, 1, 0]
    x, y = examples["big"]
    logits = np.float64(x) @ first.state.params
    losses = np.log(np.exp(logits).sum(1)) - logits[range(300), y]
    assert set(np.flatnonzero(second.keep["big"])) == set(np.argsort(losses)[:180])


def test_the_oracle_goes_by_id_and_keeps_what_it_does_not_know(train, examples):
    keep = train(build_selector("oracle", clean=CLEAN), examples, 1).keep
    assert (keep["big"] == CLEAN["big"]).all() and keep["mid"].all()
    assert (keep["small"] == (np.arange(30) >= 10)).all()


def test_random_takes_its_rates_from_the_clean_mask_and_draws_afresh(train, examples):
    selector = build_selector("random", clean=CLEAN)
    first, second = (train(selector, examples, rounds).keep for rounds in (1, 2))
    # Binomial(300, 2/3) has a deviation of 8; this is four of them.
    assert abs(first["big"].sum() - 200) < 32 and (first["big"] != second["big"]).any()
    assert first["mid"].all() and not first["small"].any()


@pytest.mark.slow
def test_a_composition_multiplies_scores_and_each_part_learns(train, examples, validation):
    parts = selection.flrd_published(validation, hidden=()), selection.oracle(CLEAN)
    both = train(selection.compose(*parts, selection.random(0.5)), examples, 2, scored=True)
    network = both.state.selectors[0]
    ((kernel, bias),), (x, y) = network.layers, examples["big"]
    own = 1 / (1 + np.exp(-np.concatenate([x, np.eye(4)[y]], 1) @ kernel[0, :, 0] - bias[0]))
    # A few float32 roundings of a probability.
    np.testing.assert_allclose(both.scores["big"], own * CLEAN["big"] * 0.5, atol=1e-6)
    assert network.opt_state[0].count.tolist() == [2] * 4
    chex.assert_tree_all_finite(both.state)


def test_every_name_builds_the_same_functions_each_time(validation):
    for name in (*NAMES[1:], "flrd+small_loss:0.1"):
        first, second = (build_selector(name, validation=validation, clean=CLEAN) for _ in "12")
        assert first._replace(data=None) == second._replace(data=None)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("flrd", "--validation_fraction"),
        ("flrd_published", "x_val"),
        ("small_loss", "small_loss:0.2"),
        ("random:2", "from 0 to 1"),
        ("oracle", "--label_noise"),
        ("random:0.1+best", "no 'best'"),
        ("flrd:0.1", "one of none, flrd"),
    ],
)
def test_what_is_missing_is_named_with_its_remedy(name, remedy):
    with pytest.raises(InputError, match=remedy):
        build_selector(name)
