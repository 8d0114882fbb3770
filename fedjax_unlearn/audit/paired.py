"""A model beside doing nothing and retraining: the measures that a verdict rests on.

The three share a seed, so whatever tells them apart on a leaver's examples is due to the leavers.
The exception is the *floor*: training magnifies rounding, and a retraining whose initialisation is
perturbed by 1e-5 shows by how much.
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
    """Each model's outputs on one group of examples.

    Attributes:
        model: The model that is judged.
        nothing: The unchanged model, which still holds the leavers.
        retrained: The paired retraining.
        shaken: The same retraining from a perturbed initialisation, if there is one.
        others: Retrainings with other seeds.
    """

    model: Outputs
    nothing: Outputs
    retrained: Outputs
    shaken: Outputs | None = None
    others: Sequence[Outputs] = ()

    @property
    def compared(self) -> list[Outputs]:
        """All the models but the perturbed retraining, in the order of the fields."""
        return [*self[:3], *self.others]

    def take(self, rows: np.ndarray) -> "Models":
        """Returns every model's outputs on some of the examples.

        Args:
            rows: Their indices, or a mask.
        """
        model, nothing, retrained, *others = (one.take(rows) for one in self.compared)
        return Models(model, nothing, retrained, self.shaken and self.shaken.take(rows), others)

    def quality(self, measure: str) -> "Finding":
        """Measures each model's accuracy, RMSE or perplexity, whichever the task has.

        Args:
            measure: The name to report it under.
        """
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
        """Labels one measure's values by model.

        Args:
            measure: Its name.
            values: In the order of `Models.compared`.
        """
        return cls(measure, float(values[0]), float(values[1]), [float(x) for x in values[2:]])

    @property
    def target(self) -> float:
        """The paired retraining's value."""
        return self.retrained[0]

    @property
    def spread(self) -> float:
        """The standard deviation between seeds; 0 with only one."""
        return float(np.std(self.retrained, ddof=1)) if len(self.retrained) > 1 else 0.0

    def fits_another_seed(self) -> bool:
        """Whether the model's value is within the t prediction interval of one more retraining."""
        count = len(self.retrained)
        if count < 2:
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
        examples: The number of examples.
        loss: The mean loss of each model.
        loss_error: The standard error of the model's loss minus the retraining's. The part of that
            difference which is in proportion to the leavers' effect does not count as error.
        loss_floor: How far a perturbed initialisation moves the retraining's mean loss.
        is_equal: Whether the model's predictions are the retraining's.
        distance_ratio: `None`, like `trace` and `floor`, if doing nothing is retraining.
        trace: The share of the leavers' effect that is left.
        floor: The distance ratio of the perturbed retraining, if there is one.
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
        """Measures how close the model is to the retraining.

        Args:
            models: The outputs on the examples to measure on.
            whose: How a reason refers to those examples' loss, such as "the leaver's".
        """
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
        excess = losses[0] - losses[2]
        gap = losses[1] - losses[2]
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
        """Where the model's mean loss lies: 0 is doing nothing, and 1 is retraining."""
        return metrics.gap_closed(self.loss.model, self.loss.nothing, self.loss.target)

    def figures(self) -> dict[str, float | None]:
        """The figures that `Judgement.per_client` gives for a leaver."""
        keys = ("gap_closed", "distance_ratio", "trace", "floor", "examples")
        return {key: getattr(self, key) for key in keys}


class Attack(NamedTuple):
    """Membership inference on each model.

    Attributes:
        results: What `attacks.roc` gives, in the order of `Models.compared`.
        error: The sampling error of an AUC.
        calibrated: Whether retrainings with other seeds took out how hard each example is. The
            paired retraining cannot do so: beside it, the least residue would reveal the leaver.
    """

    results: list[dict[str, Any]]
    error: float
    calibrated: bool

    @classmethod
    def on(cls, members: Models, others: Models) -> "Attack":
        """Attacks each model. No model is calibrated by its own confidences.

        Args:
            members: The outputs on examples that the leavers trained on.
            others: The outputs on examples that nobody trained on.
        """
        pairs = zip(members.compared, others.compared, strict=True)
        scores = np.stack([np.concatenate([one.confidences() for one in pair]) for pair in pairs])
        count = len(members.model.labels)
        seeds = range(3, len(scores))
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
    """Turns each model's outputs by group into each group's `Models`.

    Args:
        model: The outputs of the model that is judged, by the name of the group.
        nothing: The same for the unchanged model.
        retrained: The same for the paired retraining.
        shaken: The same for the retraining from a perturbed initialisation, which may lack groups.
        others: The same for each retraining with another seed.
    """
    return {
        name: Models(
            own, nothing[name], retrained[name], (shaken or {}).get(name), [x[name] for x in others]
        )
        for name, own in model.items()
    }
