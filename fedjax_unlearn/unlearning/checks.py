"""What `secant`, `coupled` and `staggered` measure of their own results."""

from collections.abc import Sequence

import numpy as np

from fedjax_unlearn._internal import tasks, trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.unlearning import sampling
from fedjax_unlearn.unlearning.request import Request

MOST_HARM = 0.05
"""The `harm` beyond which an audit finds damage: the loss is 5% higher, and the perplexity 2%."""
_EXAMPLES_CHECKED, _LEAST_LOSS = 64, 0.4
# Without the leavers' examples, two models are compared on so many retained examples.
_EXAMPLES_COMPARED = 512
# A spread in the outputs is about this many times that in the parameters.
_OUTPUTS_PER_PARAMETERS = 3
MOST_ERROR = 1e3


def spreads(request: Request, models: Sequence[PyTree]) -> list[float]:
    """How far some models are from the last, over the change that the last makes.

    Both are measured in the outputs on the leavers' examples, or else on retained examples. Where
    the clients train elsewhere, that is estimated from the parameters.

    Args:
        request: The request.
        models: Each run's parameters.
    """
    models = [request.state.params, *models]
    if request.retained.federation.backend.holds_examples:
        points, factor = _predictions(request, models), 1
    else:
        points, factor = [trees.ravel(params) for params in models], _OUTPUTS_PER_PARAMETERS
    change, *differences = (float(np.linalg.norm(own - points[-1])) for own in points[:-1])
    ratios = factor * np.array(differences) / max(change, 1e-30)
    return np.nan_to_num(ratios, nan=2.0).clip(max=MOST_ERROR).tolist()


def harm(request: Request, state: ServerState) -> dict[str, float]:
    """On text, the share by which a removal has raised the loss on retained examples.

    What one client has memorised shows in no other client's updates, so `spreads` can miss it. A
    loss under 0.4 counts as 0.4.

    Args:
        request: The request.
        state: The state after the removal.
    """
    model = request.model
    if model.loss_fn is not tasks.next_token_loss:
        return {}
    examples = sampling.sample_examples(request.retained.clients, _EXAMPLES_CHECKED, request.key)
    old, new = (
        evaluate(model, one.params, one.stats, *examples)[1].mean()
        for one in (request.state, state)
    )
    share = np.nan_to_num((new - old) / max(old, _LEAST_LOSS), nan=1.0)
    return {"harm": float(share.clip(max=MOST_ERROR))}


def _predictions(request: Request, models: Sequence[PyTree]) -> list[np.ndarray]:
    if request.leavers is None:
        clients = request.retained.clients
        inputs, labels = sampling.sample_examples(clients, _EXAMPLES_COMPARED, request.key)
    else:
        clients = request.leavers.clients
        inputs, labels = clients.read(clients.rows_of(request.leavers.indices))
    stats = request.state.stats
    outputs = [evaluate(request.model, params, stats, inputs, labels)[0] for params in models]
    # A model with a loss of its own may have any outputs, which then count as they are.
    task = tasks.task_of(labels)
    has_logits = outputs[0].ndim > labels.ndim and outputs[0].shape[-1] > 1
    if task is tasks.REGRESSION or not has_logits:
        return outputs
    return [task.prediction_fn(logits, labels) for logits in outputs]
