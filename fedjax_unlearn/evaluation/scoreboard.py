"""Scores several models on the same groups of examples."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
import optax

from fedjax_unlearn._internal.tasks import NEXT_TOKEN
from fedjax_unlearn.audit import attacks, metrics
from fedjax_unlearn.audit.metrics import Outputs
from fedjax_unlearn.evaluation.groups import CURVE_GROUPS, GROUPS, GroupFn, thinned
from fedjax_unlearn.federated import Federation, History, ServerState
from fedjax_unlearn.federated.model import evaluate

Trained = tuple[Federation, ServerState]

_CURVE_POINTS = 10
_PERTURBATION = 1e-5


def perturbed(state: ServerState) -> ServerState:
    """Adds noise of 1e-5 to the parameters.

    Training magnifies rounding errors. A retraining from this initialisation shows how near to the
    exact retraining any method can be expected to come.

    Args:
        state: The state before round 0.
    """
    noise = optax.tree.random_like(jax.random.key(0), state.params)
    return state._replace(params=optax.tree.add_scale(state.params, _PERTURBATION, noise))


def trivial(found: Outputs) -> dict[str, float]:
    """The score of the best prediction that reads no input.

    Args:
        found: A model's outputs on a group, with the labels.
    """
    if found.task.has_classes:
        counts = np.bincount(found.labels[found.known], minlength=1)
        return {"trivial_accuracy": float(counts.max() / len(found.labels))}
    if found.task is NEXT_TOKEN:
        _, counts = np.unique(found.labels[found.labels >= 0], return_counts=True)
        shares = counts / counts.sum()
        return {"trivial_perplexity": float(np.exp(-shares @ np.log(shares)))}
    return {"trivial_rmse": float(found.labels.std(dtype=np.float64))}


def marks(num_rounds: int) -> set[int]:
    """The rounds at which a curve has a point: up to ten, evenly spaced.

    Args:
        num_rounds: The length of the curve.

    Examples:
        >>> sorted(marks(3))
        [1, 2, 3]
    """
    return set(np.ceil(np.linspace(0, num_rounds, _CURVE_POINTS + 1)[1:]).astype(int).tolist())


class Scoreboard:
    """Scores models on named groups of examples.

    Args:
        group_fn: Gives each group.
        curve_groups: The groups that curves follow.
    """

    def __init__(self, group_fn: GroupFn, curve_groups: Collection[str] = CURVE_GROUPS) -> None:
        self._group_fn = group_fn
        self._curve_groups = curve_groups

    def sampling(self, name: str, most: int) -> "Scoreboard":
        """The scoreboard that scores only a sample of one large group.

        Args:
            name: The group.
            most: The most examples in the sample.
        """
        return Scoreboard(thinned(self._group_fn, name, most), self._curve_groups)

    def num_examples(self, federation: Federation, groups: Collection[str]) -> int:
        """How many examples an evaluation of these groups covers.

        Args:
            federation: The federation whose encoder prepares the examples.
            groups: The names of the groups to score on.
        """
        return sum(len(self._group_fn(federation, name).labels) for name in groups)

    def outputs(self, model: Trained, groups: Collection[str] = GROUPS) -> dict[str, Outputs]:
        """A model's outputs on each group that has examples.

        Args:
            model: The federation and the state to score.
            groups: The names of the groups to score on.
        """
        federation, state = model
        found = {name: self._group_fn(federation, name) for name in groups}
        return {
            name: Outputs(
                *evaluate(federation.model, state.params, state.stats, inputs, labels), labels
            )
            for name, (inputs, labels, *_) in found.items()
            if len(labels)
        }

    def scores(self, model: Trained, groups: Collection[str] = GROUPS) -> dict[str, Any]:
        """Each group's measures.

        Args:
            model: The federation and the state to score.
            groups: The names of the groups to score on.
        """
        scores = {}
        for name, one in self.outputs(model, groups).items():
            scores[name] = metrics.summarize(one) | ({} if name == "backdoor" else trivial(one))
            if name.startswith("forgotten") and not one.known.all():
                scores[name]["loss"] = None  # It is infinite, and the rest would look well fitted.
            *_, rows, users = self._group_fn(model[0], name)
            if rows is not None and users is not None:
                scores[name] |= metrics.rate_loss((one.labels - one.values)[rows], users)
        return scores

    def metrics(self, model: Trained, groups: Collection[str] = GROUPS) -> dict[str, Any]:
        """The scores under the keys of `run --json`, such as `forgotten_loss` and `accuracy`.

        Args:
            model: The federation and the state to score.
            groups: The names of the groups to score on.
        """
        flat = dict.fromkeys(("retained_loss", "forgotten_loss", "unknown_loss"))
        for group, measures in self.scores(model, groups).items():
            for measure, value in measures.items():
                if group == "backdoor":
                    flat["backdoor_success"] = measures["accuracy"]
                elif group == "held_out" or not measure.startswith("trivial_"):
                    is_main = group == "held_out" and measure != "loss"
                    flat[measure if is_main else f"{group}_{measure}"] = value
        return flat

    def closeness(self, model: Trained, nothing: Trained, retrained: Trained) -> dict[str, Any]:
        """`gap_closed`, `distance` and `distance_ratio`, on the leavers' training examples.

        Args:
            model: The federation and the state to score.
            nothing: The unchanged model.
            retrained: The retrained model.
        """
        found = (self.outputs(one, ["forgotten"]) for one in (model, nothing, retrained))
        outputs = metrics.aligned([one["forgotten"] for one in found if one])
        if not outputs:
            return dict.fromkeys(("gap_closed", "distance", "distance_ratio"))
        own, unmoved = (metrics.distance(one, outputs[2]) for one in outputs[:2])
        return {
            "gap_closed": metrics.gap_closed(*metrics.misfits(outputs)[1]),
            "distance": own,
            "distance_ratio": own / unmoved if own is not None and unmoved else None,
        }

    def group(self, federation: Federation, name: str) -> tuple[Any, np.ndarray]:
        """A group's inputs and labels.

        Args:
            federation: The federation whose encoder prepares the examples.
            name: The group.
        """
        return self._group_fn(federation, name)[:2]

    def min_k_auc(self, model: Trained) -> float | None:
        """The AUC of the Min-K% membership attack on text, or `None` for other data.

        Args:
            model: The federation and the state to score.
        """
        scores = [one.by_heart().get("min_k") for one in self._members_and_others(model)]
        is_possible = len(scores) > 1 and all(one is not None for one in scores)
        return attacks.roc(*scores)["auc"] if is_possible else None  # type: ignore[arg-type]

    def _members_and_others(self, model: Trained) -> list[Outputs]:
        groups = [name for name in attacks.NON_MEMBERS if self.num_examples(model[0], [name])]
        return list(self.outputs(model, ["forgotten", *groups[:1]]).values())

    def attack_auc(self, model: Trained) -> float | None:
        """The AUC of the loss attack on the leavers' examples, or `None` without non-members.

        Args:
            model: The federation and the state to score.
        """
        found = self._members_and_others(model)
        return attacks.roc(*(one.confidences() for one in found))["auc"] if len(found) > 1 else None

    def point(self, model: Trained) -> dict[str, Any]:
        """The measures that a curve shows, with the round.

        Args:
            model: The federation and the state to score.
        """
        measures = self.metrics(model, self._curve_groups)
        return {"round": int(model[1].round)} | {
            k: v for k, v in measures.items() if v is not None and "trivial" not in k
        }

    def curve(
        self, model: Trained, history: History, rounds: Sequence[int] | None = None
    ) -> list[dict[str, Any]]:
        """The measures at some stored rounds, and now.

        A point is marked `estimated` where a removal has put its estimate in a round's place.

        Args:
            model: The federation and the state to score.
            history: The history that ends in the model.
            rounds: The rounds to score, if the history holds them. By default, those of `marks`.
        """
        federation, now = model
        points = []
        for one in history.read(marks(history.stop) if rounds is None else set(rounds)):
            state = now._replace(params=one.params, stats=one.stats, round=one.round)
            points.append(self.point((federation, state)))
            points[-1] |= {"estimated": True} if one.estimated else {}
        return [*points, self.point(model)]
