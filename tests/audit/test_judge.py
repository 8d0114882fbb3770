"""`audit.judge` on arrays whose truth is known by construction."""

import json

import ml_dtypes
import numpy as np
import pytest
from scipy import special

from fedjax_unlearn import audit
from fedjax_unlearn._internal.errors import InputError

RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=400)
RETRAINED = RNG.normal(size=(400, 3))
EFFECT = RNG.uniform(0.1, 0.5, (400, 1)) * np.eye(3)[LABELS]
NOISE, OTHER_NOISE = RNG.normal(size=(2, 400, 3))
PAIR = {"nothing": RETRAINED + EFFECT, "retrained": RETRAINED}


def judge(model, **keywords):
    return audit.judge(LABELS, model=model, **PAIR | keywords)


def group(model, nothing, retrained, labels=LABELS):
    return {"labels": labels, "model": model, "nothing": nothing, "retrained": retrained}


def loss(logits):
    return -special.log_softmax(logits, 1)[np.arange(400), LABELS].mean()


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        (0, "forgotten"),
        (0.1, "forgotten"),
        (0.3, "not_forgotten"),
        (0.5, "not_forgotten"),
        (1, "not_forgotten"),
        (2, "not_forgotten"),
        (-0.5, "over_forgotten"),
    ],
)
def test_the_verdict_follows_the_share_that_is_left(left, expected):
    model = RETRAINED + left * EFFECT
    result = judge(model)
    assert result.verdict == expected
    ours, nothing, goal = (
        special.softmax(x, 1)[np.arange(400), LABELS] for x in (model, *PAIR.values())
    )
    ratio = np.linalg.norm(ours - goal) / np.linalg.norm(nothing - goal)
    gap = (loss(model) - loss(PAIR["nothing"])) / (loss(RETRAINED) - loss(PAIR["nothing"]))
    assert (result.distance_ratio, result.gap_closed) == pytest.approx((ratio, gap))
    json.dumps(result.to_json(), allow_nan=False)


def test_noise_that_matches_the_loss_is_inconclusive():
    tried = (PAIR["nothing"] + scale * NOISE for scale in np.linspace(0, 2, 200))
    result = judge(min(tried, key=lambda one: abs(loss(one) - loss(RETRAINED))))
    assert result.gap_closed == pytest.approx(1, abs=0.05) and result.distance_ratio > 1
    assert result.verdict == "inconclusive" and "another seed" in result.reason


def test_a_small_leaver_is_not_hidden_by_a_large_one():
    clients = np.where(np.arange(400) % 40, "large", "small")
    result = judge(RETRAINED + (clients == "small")[:, None] * EFFECT, clients=clients)
    assert result.distance_ratio < 0.2 and result.verdict == "not_forgotten"
    found = {c: (one["verdict"], one["distance_ratio"]) for c, one in result.per_client.items()}
    assert found == {"large": ("forgotten", 0), "small": ("not_forgotten", 1)}


@pytest.mark.parametrize(
    ("error", "floor", "expected"),
    [
        (0.16, None, "inconclusive"),
        (0.16, 0.1, "forgotten"),
        (0.25, 0.15, "inconclusive"),
    ],
)
def test_the_floor_widens_what_is_near_but_never_up_to_doing_nothing(error, floor, expected):
    result = judge(RETRAINED + error * NOISE, shaken=floor and RETRAINED + floor * OTHER_NOISE)
    assert result.distance_ratio > 0.5 and result.verdict == expected


@pytest.mark.parametrize(("floor", "expected"), [(0.1, "not_forgotten"), (1.5, "inconclusive")])
def test_doing_nothing_fails_wherever_it_stands_clear_of_the_floor(floor, expected):
    assert judge(PAIR["nothing"], shaken=RETRAINED + floor * NOISE).verdict == expected


def test_other_seeds_excuse_another_seed_and_not_doing_nothing():
    rng = np.random.default_rng(1)
    model, *others = (
        RETRAINED + rng.normal(size=(400, 3)) + shift * np.eye(3)[LABELS]
        for shift in (0.9, 0.6, -0.3, 0.3, 0)
    )
    assert judge(model).verdict == "not_forgotten"
    assert judge(model, others=others).verdict == "inconclusive"
    assert judge(PAIR["nothing"], others=others).verdict == "not_forgotten"


def test_a_backdoor_an_attack_or_damage_overrules_a_match():
    near, right = RETRAINED + 0.01 * NOISE, 5 * np.eye(3)[LABELS]
    assert judge(near, held_out=group(near, *PAIR.values())).verdict == "forgotten"
    assert "backdoor" in judge(near, backdoor=group(right, right, RETRAINED)).reason
    assert "inference" in judge(near, non_members=group(-right, RETRAINED, RETRAINED)).reason
    hurt = {"held_out": group(RETRAINED, right, right), "non_members": group(*[RETRAINED] * 3)}
    assert judge(near, **hurt).verdict == "damaged"
    # A leaver that had spoilt the model does not make doing nothing a damage.
    hurt["held_out"] = group(RETRAINED, RETRAINED, right)
    assert judge(PAIR["nothing"], **hurt).verdict == "not_forgotten"


def test_a_match_on_a_few_examples_must_hold_elsewhere():
    few = {"model": [2.01, 3.01], "nothing": [1.0, 4.0], "retrained": [2.0, 3.0]}
    values = RETRAINED[:, 0]
    for error, expected in ((0.001, "forgotten"), (0.02, "inconclusive")):
        held_out = group(values + error * NOISE[:, 0], values + 0.01, values, OTHER_NOISE[:, 0])
        assert audit.judge([1, 4], **few, held_out=held_out).verdict == expected


def test_probabilities_one_logit_and_lists_read_as_logits_do():
    labels, logits = LABELS % 2, [x[:, :2] for x in (RETRAINED + 0.4 * EFFECT, *PAIR.values())]

    def figures(convert_fn, **keywords):
        found = audit.judge(**group(*map(convert_fn, logits), labels.tolist()), **keywords)
        return pytest.approx((found.gap_closed, found.distance_ratio))

    expected = figures(np.ndarray.tolist).expected
    assert figures(lambda x: special.softmax(x, 1)) == expected
    assert figures(lambda x: x[:, 1] - x[:, 0], task="classification") == expected
    with pytest.raises(InputError, match="logit or a value"):
        figures(lambda x: x[:, 1] - x[:, 0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": RETRAINED[1:]}, r"model has the shape \(399, 3\)"),
        ({"nothing": np.where(LABELS[:, None], RETRAINED, np.nan)}, "nothing is not finite"),
        ({"retrained": np.tile(RETRAINED, 2)}, "number of outputs"),
        ({"labels": LABELS + 1}, "A label is 3"),
        ({"labels": np.eye(3)[LABELS]}, "one-hot"),
        ({"labels": ["cat"] * 400}, "number of its column"),
        ({"clients": ["a", "b"]}, "an id for each"),
        ({"held_out": (LABELS, RETRAINED)}, "held_out must be a dict"),
        ({"backdoor": group(*[RETRAINED] * 3), "others": [NOISE]}, r'backdoor\["others"\] has 0'),
        ({"task": "regression"}, "3 columns"),
    ],
)
def test_bad_arrays_are_refused_by_name(changes, cause):
    with pytest.raises(InputError, match=cause):
        audit.judge(**group(RETRAINED, *PAIR.values()) | changes)


@pytest.mark.parametrize("rounding", ["bfloat16", "float16", "two decimals"])
def test_rounded_probabilities_are_not_taken_for_logits(rounding):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 4, 200)
    retrained, effect = rng.normal(size=(200, 4)), 2 * np.eye(4)[labels]
    logits = {"model": retrained + 0.1 * effect, "nothing": retrained + effect}
    logits["retrained"] = retrained
    chances = special.softmax(logits["model"], axis=1)
    types = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
    rounded = chances.astype(types[rounding]) if rounding in types else chances.round(2)

    wanted, found = (
        audit.judge(labels, **logits),
        audit.judge(labels, **logits | {"model": rounded}),
    )

    assert found.verdict == wanted.verdict == "forgotten"
    # Two decimals move a typical probability by a few percent.
    assert found.distance_ratio == pytest.approx(wanted.distance_ratio, abs=0.02)
