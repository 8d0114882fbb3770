"""Controls: what a forgetting figure has to beat."""

from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.unlearning.protocol import Method, Request, factory


@factory
def drop() -> Method:
    """Does nothing to the model; the leavers only miss later rounds.

    Examples:
        >>> drop().leaves
        'unchanged'
    """
    return Method(_nothing, leaves="unchanged", is_control=True)


@factory
def add_noise() -> Method:
    """Adds the request's Gaussian noise, and no correction: `w ← w + N(0, σ²I)`.

    Examples:
        >>> add_noise().name
        'noise'
    """
    return Method(_nothing, is_control=True, name="noise")


@factory
def reset_rows() -> Method:
    """Resets the embedding rows that no retained client touches, such as a leaver's own.

    Examples:
        >>> reset_rows().resets_rows
        True
    """
    return Method(_nothing, resets_rows=True, is_control=True)


def _nothing(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
    return state, {}
