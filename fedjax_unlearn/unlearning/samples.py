"""A small trained federation, on which the examples in docstrings run."""

import functools

import numpy as np
import optax

from fedjax_unlearn.federated import Federation, History, Model, ServerState, squared_error


@functools.cache
def trained_line(history: str = "replay") -> tuple[Federation, ServerState, History]:
    """Ten rounds of least squares on the clients C0 to C7, of which C1 disagrees with the rest."""
    rng = np.random.default_rng(0)
    inputs = {f"C{n}": rng.normal(size=(8, 3)).astype(np.float32) for n in range(8)}
    examples = {name: (x, x.sum(1) * (-1 if name == "C1" else 1)) for name, x in inputs.items()}
    model = Model(lambda key: np.zeros(3, np.float32), lambda w, x: x @ w, squared_error)
    federation = Federation(model, examples, client_optimizer=optax.sgd(0.1), batch_size=8)
    return federation, *federation.train(federation.init(seed=0), 10, History(history))
