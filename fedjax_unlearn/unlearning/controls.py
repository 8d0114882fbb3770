"""Controls: what a forgetting figure has to beat."""

from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.unlearning.protocol import Method, Request


def drop() -> Method:
    """Does nothing to the model; the leavers only miss later rounds."""
    return Method(_nothing, keeps_state=True)


def noise() -> Method:
    """Adds the request's Gaussian noise, and no correction."""
    return Method(_nothing)


def reset_rows() -> Method:
    """Resets the embedding rows that no retained client touches, such as a leaver's own."""
    return Method(_nothing, resets_rows=True)


def _nothing(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
    return state, {}
