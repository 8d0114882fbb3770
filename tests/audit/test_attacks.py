import math

import numpy as np
import pytest

from fedjax_unlearn.audit import attacks


def test_auc_is_the_share_of_pairs_in_order():
    rng = np.random.default_rng(0)
    members, others = rng.normal(1, size=300).round(1), rng.normal(size=500).round(1)
    found, signs = attacks.roc(members, others), np.sign(members[:, None] - others)
    assert found["auc"] == pytest.approx((signs.mean() + 1) / 2)
    assert found["tpr"] == pytest.approx(np.mean(members > np.sort(others)[-6]))


def test_u_lira_nears_the_best_possible_auc_and_finds_nothing_where_nothing_is():
    rng = np.random.default_rng(0)
    unlearned, never, again = rng.normal(size=(3, 200, 50)) + 10 * rng.normal(size=50)
    # Unit Gaussians one apart allow Φ(1/√2) = 0.760; fitting to 100 models loses a little.
    assert attacks.u_lira(unlearned + 1, never)["auc"] == pytest.approx(0.76, abs=0.02)
    assert attacks.u_lira(again, never)["auc"] == pytest.approx(0.5, abs=0.02)


def test_epsilon_is_the_largest_over_thresholds_and_intervals():
    """Against a grid of 0.01, on values that are 0.1 apart and whose limits fall between."""
    rng = np.random.default_rng(0)
    unlearned = rng.normal(0.5, rng.choice([0.4, 1, 3], 12), size=(12, 12)).round(1)
    never = rng.normal(0, 2, size=(12, 12)).round(1)
    for a, b, actual in zip(unlearned.T, never.T, attacks.epsilons(unlearned, never), strict=True):
        (narrow, wide), (low, high) = (sorted((a, b), key=key) for key in (np.ptp, np.median))
        cuts, shifts = np.arange(-20.005, 20, 0.01)[:, None], np.arange(-2.003, 2.01, 0.01)
        right = (narrow.max() + shifts)[:, None, None]
        left = right - np.ptp(narrow) + shifts[:, None]
        inside = [((left <= x) & (x <= right)).mean(-1).ravel() for x in (narrow, wide)]
        fnr = np.append((high < cuts).mean(1), 1 - inside[0])
        fpr = np.append((low >= cuts).mean(1), inside[1])
        if (fnr + fpr == 0).any():
            assert actual == math.inf
            continue
        fnr, fpr = (one[(fnr > 0) & (fpr > 0)] for one in (fnr, fpr))
        best = np.maximum((1 - 1e-5 - fpr) / fnr, (1 - 1e-5 - fnr) / fpr).max(initial=1)
        assert actual == pytest.approx(math.log(best))
    assert attacks.forgetting_quality(never, never) == 1
    assert attacks.forgetting_quality(never + 100, never) == 0


def test_a_collapsed_spread_earns_no_points_although_its_centre_is_right():
    never = np.random.default_rng(0).normal(size=(32, 20))
    assert attacks.forgetting_quality(0.009 * never + np.median(never, 0), never) == 0
    assert attacks.forgetting_quality(0.1 * never[::-1], never) < 0.15


def test_klom_is_the_divergence_of_histograms_from_the_retrained_side():
    rng = np.random.default_rng(0)
    unlearned, never = rng.normal(1, 0.5, size=(100, 3)), rng.normal(size=(100, 3))
    for a, b, actual in zip(unlearned.T, never.T, attacks.klom(unlearned, never), strict=True):
        edges = np.histogram_bin_edges([*a, *b], 20)
        q, p = (np.histogram(one, edges)[0] / 100 for one in (a, b))
        expected = sum(x * math.log(x / max(y, 1e-5)) for x, y in zip(p, q, strict=True) if x)
        assert actual == pytest.approx(expected)
    assert attacks.klom(0 * never, 0 * never).tolist() == [0, 0, 0]
