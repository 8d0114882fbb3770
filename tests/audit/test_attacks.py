import math

import numpy as np
import pytest

from fedjax_unlearn.audit import attacks, shadows, verdict
from fedjax_unlearn.audit.metrics import Outputs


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
    assert shadows.u_lira(unlearned + 1, never)["auc"] == pytest.approx(0.76, abs=0.02)
    assert shadows.u_lira(again, never)["auc"] == pytest.approx(0.5, abs=0.02)


def test_epsilon_is_the_largest_over_thresholds():
    rng = np.random.default_rng(0)
    unlearned, never = rng.normal(size=(2, 12, 5)) + np.array([0.5, 0])[:, None, None]
    for example, actual in enumerate(shadows.epsilons(unlearned, never)):
        a, b, best = unlearned[:, example], never[:, example], 1.0
        for threshold in (*a, *b):
            errors = np.array([np.mean(a < threshold), np.mean(b >= threshold)])
            for one, other in (errors, errors[::-1], 1 - errors, 1 - errors[::-1]):
                best = max(best, (1 - 1e-5 - one) / other) if one and other else best
        assert actual == pytest.approx(math.log(best))
    assert shadows.forgetting_quality(never, never) == 1
    assert shadows.forgetting_quality(never + 100, never) == 0


@pytest.mark.parametrize(
    ("leaver_error", "other_error", "expected"),
    [
        (1.0, 1, "forgotten"),
        (0.6, 1, "not_forgotten"),
        (1.3, 1, "over_forgotten"),
        (1, 1.1, "damaged"),
    ],
)
def test_each_rule(leaver_error, other_error, expected):
    def model(leaver, other=1.0):
        errors = {"forgotten": np.full(5, leaver), "retained": np.full(5, other)}
        return {name: Outputs(e, e**2, np.zeros(5)) for name, e in errors.items()}

    references = [model(error) for error in (1.0, 1.01, 0.99)]
    judgement = verdict.judge(model(leaver_error, other_error), model(0.5), references)
    assert judgement.verdict == expected
    assert judgement.gap_closed == pytest.approx((leaver_error**2 - 0.25) / 0.75)
