"""One FLRD experiment's training run, through the core API."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from experiments.flrd.data import PRESETS, Federation
from fedjax_unlearn import federated, models
from fedjax_unlearn.federated import Clients, Selector, ServerState

_NUM_EVALUATIONS = 20
# As for the teacher of `selection.flrd`.
_TUNING_EXAMPLES, _MOST_PASSES = 1000, 12


class FineTuning(NamedTuple):
    """A control without selection: the server trains the model on its validation set.

    Attributes:
        each_round: Whether the next round starts from the result. If not, only the model that is
            scored is fine-tuned.
        rate: The learning rate, as a share of the clients'.
    """

    each_round: bool
    rate: float


class Compiled(NamedTuple):
    """An algorithm's functions under `jax.jit`, and `(params, inputs) -> logits`."""

    init: Callable[..., ServerState]
    step: Callable[..., Any]
    scores: Callable[..., jax.Array]
    logits: Callable[..., jax.Array]


class Outcome(NamedTuple):
    """What a run leaves. `scores` and `losses` are `[clients, examples]`, at the last model."""

    accuracies: list[float]
    scores: np.ndarray
    losses: np.ndarray
    kept: np.ndarray


def compile_round(dataset: str, federation: Federation, selector: Selector | None) -> Compiled:
    """The round of a data set's preset. It must be given the selector's data as an argument."""
    stripped = None if selector is None else selector._replace(data=None)
    return _compile(dataset, federation.test.inputs.shape[1:], stripped)


def train(
    dataset: str,
    federation: Federation,
    selector: Selector | None,
    seed: int,
    rounds: int,
    keep: np.ndarray | None = None,
    tuning: FineTuning | None = None,
) -> Outcome:
    """Trains with this selector, on the `[clients, examples]` that `keep` allows, or on all."""
    compiled, preset = compile_round(dataset, federation, selector), PRESETS[dataset]
    clients: Clients = federated.pack_clients(federation.clients)
    shape = preset.num_clients, preset.client_size
    num_rows = shape[0] * shape[1]
    if keep is not None:
        clients = clients._replace(keep=np.pad(keep.ravel(), (0, len(clients.labels) - num_rows)))
    clients, data, test_inputs = jax.device_put(
        (clients, selector and selector.data, federation.test.inputs)
    )

    state, accuracies, kept = compiled.init(np.uint32(seed), clients), [], np.zeros(shape[0])
    tune = None if tuning is None else _tuner(dataset, federation, tuning.rate)
    for done in range(1, rounds + 1):
        state, info = compiled.step(state, clients, data)
        params = tune(state) if tune else state.params
        if tuning and tuning.each_round:
            state = state._replace(params=params)
        kept += np.asarray(info.slots.weights)[: shape[0]] / preset.client_size / rounds
        if (rounds - done) % max(rounds // _NUM_EVALUATIONS, 1) == 0:
            predicted = np.asarray(compiled.logits(params, test_inputs)).argmax(-1)
            accuracies.append(100 * float(np.mean(predicted == federation.test.labels)))
    losses = federated.cross_entropy(compiled.logits(params, clients.inputs), clients.labels)
    scores = -losses if selector is None else compiled.scores(state, clients, data)
    by_client = [np.asarray(x)[:num_rows].reshape(shape) for x in (scores, losses)]
    return Outcome(accuracies, by_client[0], by_client[1], kept)


def _tuner(dataset: str, federation: Federation, rate: float) -> Callable[[ServerState], Any]:
    """`state -> params`, after a round in which the validation set is the only client."""
    inputs, labels = federation.validation
    passes = min(-(-_TUNING_EXAMPLES // len(labels)), _MOST_PASSES)
    step = _compile(dataset, inputs.shape[1:], None, rate, passes).step
    server = jax.device_put(federated.pack_clients({"server": (inputs, labels)}))
    return lambda state: step(state, server)[0].params


@functools.cache
def _compile(
    dataset: str,
    input_shape: tuple[int, ...],
    selector: Selector | None,
    rate: float = 1,
    epochs: int = 1,
) -> Compiled:
    preset = PRESETS[dataset]
    spec = models.ModelSpec(input_shape, preset.num_classes, "classification")
    model = models.as_model(models.MLP(preset.num_classes, preset.hidden), spec)
    algorithm = federated.fed_avg(
        model,
        client_optimizer=optax.sgd(rate * preset.learning_rate),
        local_epochs=epochs,
        batch_size=preset.batch_size,
        selector=selector,
    )
    return Compiled(
        *map(jax.jit, (algorithm.init, algorithm.step, algorithm.scores, model.apply_fn))
    )
