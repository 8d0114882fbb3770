"""The ordinary rounds with which several rivals restore the model after their own step."""

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, selector
from fedjax_unlearn.unlearning import optimizers, sampling
from fedjax_unlearn.unlearning.protocol import Request

ROUNDS = 10
"""The papers train until accuracy is back, which takes a test set. This many is the default."""


def require_rounds(rounds: int) -> None:
    """Refuses a negative number of recovery rounds."""
    if rounds < 0:
        raise InputError(f"recovery_rounds is {rounds}; it must be 0 or more.")


def recover(state: ServerState, request: Request, rounds: int) -> ServerState:
    """The state with the parameters that so many rounds of the retained clients lead to.

    The rounds are part of the request. They count towards its cost, draw cohorts and batches of
    their own, and are neither counted among the run's rounds nor kept in its history. The server's
    optimizer starts afresh, since its momentum holds the leavers.
    """
    if not rounds:
        return state
    retained, replay = request.retained, request.replay
    start = state._replace(
        seed=sampling.seed_of(request.key, "recovery"),
        opt_state=optimizers.reset(state.opt_state, request.training.initial.opt_state),
        selectors=selector.without(replay.state.selectors, replay.forget_set.ids),
    )
    for step in retained.federation.rounds(start, int(state.round) + rounds):
        retained.count(step.sizes)
    return state._replace(params=step.after.params)
