"""The default policy: picks a method by its cost, and spends more if the result looks poor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_unlearn._internal import tasks
from fedjax_unlearn.unlearning.checks import MOST_HARM
from fedjax_unlearn.unlearning.methods.baselines import retrain, untouched_rounds
from fedjax_unlearn.unlearning.methods.coupled import REPLICATES, coupled
from fedjax_unlearn.unlearning.methods.residual import residual
from fedjax_unlearn.unlearning.methods.secant import least_error, secant, usual_rounds
from fedjax_unlearn.unlearning.methods.staggered import staggered, usual_work
from fedjax_unlearn.unlearning.protocol import Method, Policy, factory, obstacle
from fedjax_unlearn.unlearning.request import Request

_MORE_WITNESSES, _MORE_ROUNDS = 3, 2
_BUDGET, _LARGE_BUDGET = 1 / 3, 1 / 2
_MOST_REFIT_ERROR = 0.01
# More work seldom cuts an error by more than this factor.
_HOPELESS = 1.5
# `coupled` ends farther from retraining than `secant`, so it must save this factor in gradients.
_SAVING = 2


@factory
def auto(budget: float | None = None, tolerance: float = 0.75) -> Policy:
    """Approximates retraining where that saves enough and looks right, and otherwise retrains.

    The policy is our own. It counts rounds and gradients and never reads the clock, so every
    machine chooses alike:

    1. The first choice is `secant`, which comes nearest and saves rounds, if it takes at most half
       of retraining's rounds and gradients.
    2. Among so many clients that `coupled` needs under half of `secant`'s gradients, it goes first,
       if it takes at most a third of retraining's. It gets 1 witness, or 2 or 3 if the server's
       optimizer has a state. A model with embedding tables gets `residual` within that third, and
       text gets `staggered` within a half.
    3. If `estimated_error` is over `tolerance`, the policy tries twice the rounds or three times
       the witnesses, as long as those are within the budget, and then retrains. It retrains at
       once if the estimate is over 1.5 times the tolerance.
    4. It also retrains after private training, whose ε covers no approximation; under SCAFFOLD;
       where the model cannot be converted to the retained clients' classes, categories and scales;
       and on text, if the retained clients' loss has risen by over 5%, and by over 0.02.

    Retraining takes no noise or guard, so a request for either gets an approximation.

    Args:
        budget: The largest share of retraining's work for one approximation, in place of those two.
        tolerance: The largest `estimated_error` that it accepts. Training with LeNet, which
            magnifies rounding, gives estimates of up to about 0.75 for removals that come near.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.forget_c1(auto()).method.name  # Ten rounds leave little to save.
        'retrain'
        >>> samples.forget_c1(auto(budget=1.0)).method.name
        'coupled'
    """

    def choose(request: Request, tried: Sequence[Any]) -> tuple[Method, str] | None:
        may_retrain = not request.options.alters_the_model
        reasons = []
        if tried:
            last, info = tried[-1]
            harm = info.get("harm", 0)
            if may_retrain and harm > MOST_HARM:
                return retrain(), f"{last.name} raised the others' loss by {harm:.0%} or more."
            error = info.get("estimated_error", 0)
            if error <= tolerance:
                return None
            setting, larger = _larger(last, info)
            candidates = [larger]
            reasons.append(f"With {setting}, the estimated error was {error:.2f}.")
            if may_retrain and error > _HOPELESS * tolerance:
                return retrain(), reasons[0]
        elif may_retrain and request.retained.federation.recipe.noise_multiplier:
            return retrain(), "An approximation would read data that ε does not cover."
        else:
            candidates = _approximations(request, _BUDGET if budget is None else budget, tolerance)

        usable = []
        for method in candidates:
            cause = obstacle(method, request)
            if cause:
                reasons.append(f"An approximation by {method.name} {cause.replace('`', '')}.")
                continue
            usable.append(method)
            share, unit = _cost(method, request)
            most = _LARGE_BUDGET if method.name in ("secant", "staggered") else _BUDGET
            most = most if budget is None else budget
            cost = f"{method.name} takes about {share:.0%} of retraining's {unit}"
            if share > most:
                reasons.append(f"{cost}, over the budget of {most:.0%}.")
                continue
            cause = _only_retraining(request) if may_retrain else None
            return (retrain(), cause) if cause else (method, " ".join([*reasons, f"{cost}."]))
        if may_retrain:
            return retrain(), " ".join(reasons)
        if tried:
            return None
        reasons.append("Retraining takes no noise or guard.")
        return (usable or candidates)[0], " ".join(reasons)

    return Policy(choose)


def _approximations(request: Request, budget: float, tolerance: float) -> list[Method]:
    """The methods to consider, in order."""
    if request.model.tables:  # A witness says little of the embedding rows that it does not touch.
        return [residual()]
    rounds = usual_rounds(request)
    while least_error(request, rounds) > tolerance / 6 and rounds < request.history.stop:
        rounds += 1
    federation = request.retained.federation
    if not (federation.backend.holds_examples and federation.recipe.is_plain):
        return [secant(rounds)]
    if request.model.loss_fn is tasks.next_token_loss:
        return [staggered()]  # Neither a witness nor `J` stands for what others have memorised.
    witnesses = 1
    if request.training.server_remembers:
        witnesses = 3 if _cost(coupled(3), request)[0] <= budget else 2
    if obstacle(secant(), request):  # `coupled` then has the same obstacle.
        return [secant(rounds)]
    methods = [secant(rounds), coupled(witnesses)]
    first, second = (_cost(method, request)[0] for method in methods)
    return methods[::-1] if _SAVING * second < first else methods


def _larger(method: Method, info: Any) -> tuple[str, Method]:
    """The setting that decides a method's work, as text, and the method with more of that."""
    if method.name == "secant":
        rounds = info["budget"]
        return f"secant_rounds={rounds}", secant(_MORE_ROUNDS * rounds)
    witnesses = method.settings["coupled_witnesses"]
    return f"coupled_witnesses={witnesses}", coupled(_MORE_WITNESSES * witnesses)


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


def _cost(method: Method, request: Request) -> tuple[float, str]:
    """The share of a retraining's `gradients` or `rounds` that a method is expected to take."""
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
    skipped = forget_set.joined and min(forget_set.joined, untouched_rounds(request))
    if now <= skipped:
        return 1.0, "gradients"
    if method.name == "secant":
        spent = min(rounds, method.settings["secant_rounds"])
        if sampled < 1 and forget_set.sources is None:  # The leavers' own rounds are real.
            spent += (rounds - spent) * (1 - (1 - sampled) ** len(forget_set.ids))
        if request.replay.shares or request.fills_slots:
            return spent / (now - skipped), "rounds"
        return (spent + rounds * replay / whole) / (now - skipped), "gradients"
    if method.name == "staggered":
        replayed = 0 if request.replay.shares else rounds * replay / whole
        return (usual_work(rounds) + replayed) / (now - skipped), "gradients"
    witness = np.average(sizes, weights=sizes if recipe.weighting == "examples" else None)
    last = min(rounds, method.settings[f"{method.name}_last_rounds"])
    if method.name == "residual":  # One more round measures how embedding rows decay.
        cost = rounds * (replay + witness) + (last + 1) * whole
    else:
        each = min(2 * REPLICATES * method.settings["coupled_witnesses"] * witness, whole)
        cost = rounds * replay + (rounds - last) * each + last * whole
    return cost / (whole * (now - skipped)), "gradients"
