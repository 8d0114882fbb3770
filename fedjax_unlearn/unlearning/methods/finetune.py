"""Fine-tuning: more rounds on the retained clients, and nothing else."""

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.unlearning.methods import recovery
from fedjax_unlearn.unlearning.protocol import Method, Request, factory


@factory
def finetune(rounds: int = recovery.ROUNDS) -> Method:
    """Trains on without the leavers, and relies on the model to forget them by itself.

    The usual baseline, as in Kurmanji et al., "Towards Unbounded Machine Unlearning". Here each
    step is a round of the federation's own training, `w ← w + A(R)` under FedAvg, for the aggregate
    `A(R)` of the retained clients' updates. The run's count of rounds stays as it is.

    Args:
        rounds: Rounds of the retained clients.

    Examples:
        >>> finetune(rounds=3).settings
        {'finetune_rounds': 3}
    """
    if rounds < 1:
        raise InputError(f"rounds is {rounds}; it must be at least 1.")

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        return recovery.recover(state, request, rounds), {}

    return Method(remove)
