"""Shadow federations for the strong audit.

The shadows judge a method on this data, not one trained model. Each shadow trains all its clients
from round 0 with a seed of its own, and forgets the leavers in one request.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn._internal.progress import Progress
from fedjax_unlearn.audit import attacks
from fedjax_unlearn.evaluation.scoreboard import Scoreboard, Trained
from fedjax_unlearn.federated import Federation, History
from fedjax_unlearn.unlearning import Method
from fedjax_unlearn.unlearning.forget import remove
from fedjax_unlearn.unlearning.forget_set import ForgetSet


def strong_audit(
    everyone: Federation,
    forget_set: ForgetSet,
    method: Method,
    options: RemovalConfig,
    board: Scoreboard,
    *,
    seed: int,
    rounds: int,
    num_shadows: int,
    progress: Progress,
) -> dict[str, Any]:
    """U-LiRA, KLoM and the NeurIPS 2023 score of a method, each beside that of retraining.

    Args:
        everyone: The federation with the leavers in it.
        forget_set: What goes and what stays.
        method: The method to judge.
        options: The noise and the guard.
        board: The examples to score on.
        seed: Keys the shadows' seeds.
        rounds: The rounds that each shadow trains.
        num_shadows: The shadows in each of three sets: unlearned, retrained, and retrained again as
            the reference.
        progress: Told how far the work has come.
    """
    retained = forget_set.retained.replace(backend=forget_set.retained.backend.refitted())

    def retrained(seed: int) -> Trained:
        return retained, retained.train(retained.init(seed), rounds, History("none"))[0]

    def unlearned(seed: int) -> Trained:
        kind = method.history if method.history in ("none", "full") else "replay"
        trained = everyone.train(everyone.init(seed), rounds, History(kind))
        removal = remove(forget_set, *trained, method, options, rewrite=False)
        return removal.federation, removal.state

    def measure(name: str, train_fn: Callable[[int], Trained]) -> tuple[np.ndarray, float]:
        confidences, qualities = [], []
        for index in range(num_shadows):
            model = train_fn(hashing.hash_of("shadow", seed, name, index) >> 32)
            confidences.append(board.outputs(model, ["forgotten"])["forgotten"].confidences())
            scores = board.scores(model, ["retained", "held_out"]).values()
            qualities.append([_quality(one) for one in scores])
            progress(f"Shadows: {name}", index + 1, num_shadows)
        return np.stack(confidences), float(np.prod(np.array(qualities, float).mean(0)))

    never, quality = measure("never trained", retrained)
    sets = {
        "model": measure("unlearned", retrained if method.exact else unlearned),
        "retrained": measure("ceiling", retrained),
    }
    results: dict[str, Any] = {"num_shadows": num_shadows, "method": method.name}
    for name, (confidences, own_quality) in sets.items():
        forgetting = attacks.forgetting_quality(confidences, never)
        score = forgetting * own_quality / quality if quality else None
        divergences = attacks.klom(confidences, never)
        results[name] = attacks.u_lira(confidences, never) | {
            "klom": float(divergences.mean()),
            "klom_p95": float(np.quantile(divergences, 0.95)),
            "forgetting_quality": forgetting,
            "score": score,
        }
    return results


def _quality(scores: dict[str, Any]) -> float:
    """A group's accuracy, or the inverse of its error: higher is better."""
    return scores.get("accuracy", 1 / (scores.get("rmse") or scores.get("perplexity") or np.inf))
