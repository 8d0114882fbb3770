"""The default policy: picks a method by its cost, and spends more if the result looks poor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_unlearn.unlearning.methods.baselines import retrain, untouched_rounds
from fedjax_unlearn.unlearning.methods.coupled import REPLICATES, coupled
from fedjax_unlearn.unlearning.methods.residual import residual
from fedjax_unlearn.unlearning.protocol import Method, Policy, factory, obstacle
from fedjax_unlearn.unlearning.request import Request

_MOST_HARM = 0.05
_MORE_WITNESSES = 3
_MOST_REFIT_ERROR = 0.01


@factory
def auto(budget: float = 1 / 3, tolerance: float = 0.3) -> Policy:
    """Retrains where that is cheap, and approximates retraining where it is not.

    The policy is our own. It counts gradients and never reads the clock, so every machine chooses
    alike:

    1. The approximation is `residual` for a model with embedding tables, and otherwise `coupled`.
       `coupled` gets 1 witness, or 3 if the server's optimizer has a state (2 if 3 are over the
       budget).
    2. The policy retrains if the approximation cannot run, or would take over `budget` of
       retraining's gradients. It also retrains after private training, whose ε covers no
       approximation, and where the model cannot be converted to the classes, categories and scales
       of the retained clients.
    3. If `estimated_error` is over `tolerance`, the policy tries three times the witnesses if those
       are within the budget, and retrains if not.
    4. On text, the policy retrains if `coupled` has raised the retained clients' loss by over 5%.

    Retraining takes no noise or guard, so a request for either gets an approximation.

    Args:
        budget: The largest share of retraining's gradients that one approximation may take.
        tolerance: The largest `estimated_error` that it accepts.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> print(samples.forget_c1(auto()).why)
        coupled takes about 86% of retraining's gradients, over the budget of 33%.
        >>> samples.forget_c1(auto(budget=1.0)).method.name
        'coupled'
    """

    def choose(request: Request, tried: Sequence[Any]) -> tuple[Method, str] | None:
        may_retrain = not request.options.alters_the_model
        if not tried:
            if may_retrain and request.retained.federation.recipe.noise_multiplier:
                return retrain(), "An approximation would read data that ε does not cover."
            method, reason = _approximation(request, budget)
            cause = obstacle(method, request)
            if cause:
                reason = f"An approximation by {method.name} {cause.replace('`', '')}."
                return retrain() if may_retrain else method, reason
            cause = _only_retraining(request) if may_retrain else None
            if cause:
                return retrain(), cause
        else:
            last, info = tried[-1]
            harm = info.get("harm", 0)
            if may_retrain and harm > _MOST_HARM:
                return retrain(), f"{last.name} raised the others' loss by {harm:.0%}."
            error = info.get("estimated_error", 0)
            if error <= tolerance:
                return None
            witnesses = last.settings["coupled_witnesses"]
            method = coupled(_MORE_WITNESSES * witnesses)
            reason = f"With coupled_witnesses={witnesses}, the estimated error was {error:.2f}."
        share = _share_of_retraining(method, request)
        cost = f"{method.name} takes about {share:.0%} of retraining's gradients"
        if share <= budget:
            return method, f"{reason} {cost}.".strip()
        if may_retrain:
            return retrain(), f"{reason} {cost}, over the budget of {budget:.0%}.".strip()
        return None if tried else (method, f"{reason} Retraining takes no noise or guard.".strip())

    return Policy(choose)


def _only_retraining(request: Request) -> str | None:
    """Why an approximation that could run would not serve."""
    forget_set = request.forget_set
    if forget_set.retained.timeline.growth.keys() & set(forget_set.ids):
        return "Only a retraining can take some rows from a client that was given more."
    refit = forget_set.retained.backend.refit(request.state)
    if refit is None or refit.error > _MOST_REFIT_ERROR:
        return (
            "The classes, categories or scales are other ones without the leavers, and only a "
            "retraining can take this model to them."
        )
    return None


def _approximation(request: Request, budget: float) -> tuple[Method, str]:
    if request.model.tables:
        return residual(), "A witness says little of the embedding rows that it does not touch."
    is_remote = not request.retained.federation.backend.holds_examples
    if is_remote or not request.training.server_remembers:
        return coupled(1), ""
    return coupled(3 if _share_of_retraining(coupled(3), request) <= budget else 2), ""


def _share_of_retraining(method: Method, request: Request) -> float:
    """The gradients that a method is expected to take, over those of a retraining."""
    forget_set = request.forget_set
    recipe = request.retained.federation.recipe
    sizes = request.retained.clients.sizes[request.retained.indices].astype(float)
    sampled = min(1, (recipe.clients_per_round or np.inf) / len(sizes))
    whole = sampled * sizes.sum()  # The examples of one round.
    replay = 0.0
    if forget_set.trained is not None:
        replay = forget_set.trained.clients.sizes.sum() * (1 if forget_set.sources is None else 2)
    replay = sampled * (replay + (sampled < 1) * len(forget_set.ids) * sizes.mean())

    now = request.history.stop
    rounds = now - forget_set.joined
    witness = np.average(sizes, weights=sizes if recipe.weighting == "examples" else None)
    last = min(rounds, method.settings[f"{method.name}_last_rounds"])
    if method.name == "residual":  # One more round measures how embedding rows decay.
        cost = rounds * (replay + witness) + (last + 1) * whole
    else:
        each = min(2 * REPLICATES * method.settings["coupled_witnesses"] * witness, whole)
        cost = rounds * replay + (rounds - last) * each + last * REPLICATES * whole
    skipped = forget_set.joined and min(forget_set.joined, untouched_rounds(request))
    return cost / (whole * (now - skipped)) if now > skipped else 1.0
