"""A small trained federation, on which the examples in docstrings run."""

import functools
from typing import Any

import numpy as np
import optax

from fedjax_unlearn import federated
from fedjax_unlearn.federated import Federation, History, Model, ServerState
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.unlearning.forget import forget
from fedjax_unlearn.unlearning.protocol import Method, Policy
from fedjax_unlearn.unlearning.removal import Removal


@functools.cache
def trained() -> tuple[Federation, ServerState, History]:
    """Ten rounds of logistic regression on the clients C0 to C7. C1 has its labels flipped."""
    rng = np.random.default_rng(0)
    examples = {}
    for number in range(8):
        inputs = rng.normal(size=(8, 12)).astype(np.float32)
        examples[f"C{number}"] = inputs, np.int32((inputs.sum(1) > 0) != (number == 1))
    start = np.float32(0.1 * rng.normal(size=(12, 2)))
    model = Model(lambda key: start, lambda w, x: x @ w, federated.cross_entropy)
    federation = Federation(model, examples, client_optimizer=optax.sgd(0.5), batch_size=8)
    return federation, *federation.train(federation.init(seed=0), 10, History("full"))


def forget_c1(method: Method | Policy | str, **options: Any) -> Removal:
    """Removes C1 from the `trained` federation.

    Args:
        method: As for `unlearning.forget`.
        **options: The noise and the guard, as for `unlearning.forget`.
    """
    return forget(*trained(), ["C1"], method, **options)


def report(removal: Removal) -> None:
    """Prints C1's loss before a removal, after the removal, and after a retraining.

    Args:
        removal: From `forget_c1`.
    """
    federation, state, _ = trained()
    examples = federation.clients.read(federation.clients.rows_of(np.array([1])))
    before, after, retrained = (
        evaluate(federation.model, one.params, None, *examples)[1].mean()
        for one in (state, removal.state, forget_c1("retrain").state)
    )
    print(f"C1's loss: {before:.2f} -> {after:.2f} (retrained: {retrained:.2f})")
