"""A model beside doing nothing and retraining: the measures that a verdict rests on.

The three share a seed, so whatever tells them apart on a leaver's examples is due to the leavers.
The exception is the *floor*: training magnifies rounding, and a retraining whose start is shaken by
1e-5 shows by how much.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from fedjax_unlearn.audit import attacks, metrics
from fedjax_unlearn.audit.metrics import Outputs

_COVERAGE = 0.99


class Models(NamedTuple):
    """What each model makes of one group of examples.

    Attributes:
        model: The one that is judged.
        nothing: Doing nothing.
        retrained: The paired retraining.
        shaken: That retraining from a shaken start, if there is one.
        others: Retrainings with other seeds.
    """

    model: Outputs
    nothing: Outputs
    retrained: Outputs
    shaken: Outputs | None = None
    others: Sequence[Outputs] = ()

    @property
    def compared(self) -> list[Outputs]:
        """All but the shaken one, in order."""
        return [*self[:3], *self.others]

    def take(self, rows: np.ndarray) -> "Models":
        """The same on some of the examples."""
        model, nothing, retrained, *others = (one.take(rows) for one in self.compared)
        return Models(model, nothing, retrained, self.shaken and self.shaken.take(rows), others)

    def quality(self, measure: str) -> "Finding":
        """The accuracy or the RMSE of each."""
        found = (one.task.quality_fn(one.values, one.labels) for one in self.compared)
        return Finding.of(
            measure, [one if math.isfinite(one) else metrics.LARGEST for one in found]
        )


class Finding(NamedTuple):
    """One measure for the model, for doing nothing, and for each retraining, the paired first."""

    measure: str
    model: float
    nothing: float
    retrained: list[float]

    @classmethod
    def of(cls, measure: str, values: Sequence[float]) -> "Finding":
        """From values in the order of `Models.compared`."""
        return cls(measure, float(values[0]), float(values[1]), [float(x) for x in values[2:]])

    @property
    def target(self) -> float:
        """The paired retraining's."""
        return self.retrained[0]

    @property
    def spread(self) -> float:
        """The standard deviation between seeds; 0 with only one."""
        return float(np.std(self.retrained, ddof=1)) if len(self.retrained) > 1 else 0.0

    def fits_another_seed(self) -> bool:
        """Whether the model's is within the t prediction interval of one more retraining."""
        if (count := len(self.retrained)) < 2:
            return False
        width = stats.t.ppf((1 + _COVERAGE) / 2, count - 1) * self.spread * math.sqrt(1 + 1 / count)
        return bool(abs(self.model - np.mean(self.retrained)) <= width)

    def __str__(self) -> str:
        return (
            f"{self.measure} is {self.model:.3g}, against {self.target:.3g} for retraining and "
            f"{self.nothing:.3g} for doing nothing"
        )


class Closeness(NamedTuple):
    """Where a model lies between doing nothing and retraining, on some examples.

    With `e` the predictions of doing nothing less the retraining's, and `d` the model's less the
    retraining's, the distance ratio is `‖d‖ / ‖e‖` and the trace is `⟨d, e⟩ / ‖e‖²`.

    Attributes:
        examples: How many there are.
        loss: The mean loss of each model.
        loss_error: The standard error of the model's less the retraining's, from what is left of
            each example's once being part of the way from doing nothing is taken out.
        loss_floor: How far shaking moves the retraining's.
        is_equal: Whether the model's predictions are the retraining's.
        distance_ratio: `None`, like the next two, if doing nothing is retraining.
        trace: The share of the leavers' effect that is left.
        floor: The distance ratio of the shaken retraining, if there is one.
    """

    examples: int
    loss: Finding
    loss_error: float
    loss_floor: float
    is_equal: bool
    distance_ratio: float | None
    trace: float | None
    floor: float | None

    @classmethod
    def of(cls, models: Models, whose: str) -> "Closeness":
        """Measures them."""
        everyone = metrics.aligned([*models.compared, models.shaken or models.retrained])
        model, nothing, retrained, *_, shaken = everyone
        name, (*losses, shaken_losses) = metrics.misfits_by_example(everyone)
        goal = retrained.predictions()
        own, effect, floor = (one.predictions() - goal for one in (model, nothing, shaken))
        size = float(np.linalg.norm(effect))
        ratio, trace, floor_ratio = (
            metrics.finite_or_none(one / size) if size else None
            for one in (np.linalg.norm(own), own @ effect / (size or 1), np.linalg.norm(floor))
        )
        excess, gap = losses[0] - losses[2], losses[1] - losses[2]
        scatter = excess - gap * (excess @ gap / (gap @ gap or 1))
        return cls(
            len(excess),
            Finding.of(f"{whose} {name}", [one.mean() for one in losses]),
            float(stats.sem(scatter)) if len(scatter) > 1 else 0.0,
            abs(float(np.mean(shaken_losses - losses[2]))),
            not own.any(),
            ratio,
            trace,
            floor_ratio if models.shaken else None,
        )

    @property
    def gap_closed(self) -> float | None:
        """Of the mean loss: 0 is doing nothing, and 1 is retraining."""
        return metrics.gap_closed(self.loss.model, self.loss.nothing, self.loss.target)

    def figures(self) -> dict[str, float | None]:
        """Those that a result gives."""
        keys = ("gap_closed", "distance_ratio", "trace", "floor", "examples")
        return {key: getattr(self, key) for key in keys}


class Attack(NamedTuple):
    """Membership inference on each model.

    Attributes:
        results: What `attacks.roc` gives, in the order of `Models.compared`.
        error: The sampling error of an AUC.
        calibrated: Whether retrainings with other seeds took out how hard each example is. The
            paired one cannot: beside it, the least residue would look like all of the leaver.
    """

    results: list[dict[str, Any]]
    error: float
    calibrated: bool

    @classmethod
    def on(cls, members: Models, others: Models) -> "Attack":
        """Runs it. No model is calibrated by itself."""
        pairs = zip(members.compared, others.compared, strict=True)
        scores = np.stack([np.concatenate([one.confidences() for one in pair]) for pair in pairs])
        count, seeds = len(members.model.labels), range(3, len(scores))
        results = [
            attacks.calibrated_attack(own, scores[[i for i in seeds if i != at]], count)
            for at, own in enumerate(scores[: 3 if len(seeds) == 1 else None])
        ]
        return cls(results, attacks.auc_error(count, len(others.model.labels)), bool(seeds))

    @property
    def auc(self) -> Finding:
        """Each model's AUC."""
        return Finding.of("the attack's AUC", [one["auc"] for one in self.results])

    def to_json(self) -> dict[str, Any]:
        """The results on the three paired models, by name."""
        named = dict(zip(Models._fields[:3], self.results, strict=False))
        return named | {"auc_error": self.error, "calibrated": self.calibrated}


def by_group(
    model: Mapping[str, Outputs],
    nothing: Mapping[str, Outputs],
    retrained: Mapping[str, Outputs],
    shaken: Mapping[str, Outputs] | None = None,
    others: Sequence[Mapping[str, Outputs]] = (),
) -> dict[str, Models]:
    """Turns each model's outputs by group into each group's `Models`."""
    return {
        name: Models(
            own, nothing[name], retrained[name], (shaken or {}).get(name), [x[name] for x in others]
        )
        for name, own in model.items()
    }
