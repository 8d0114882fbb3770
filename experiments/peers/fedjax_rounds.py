"""Times FedJAX's FedAvg on an `.npz` workload. It runs in an environment of its own.

Usage: python fedjax_rounds.py DATA.npz BATCH_SIZE CLIENTS_PER_ROUND ROUNDS BACKEND
Prints the seconds of each round as a JSON list.
"""

import json
import sys
import time

import fedjax
import jax
import numpy as np


def main(path: str, batch_size: int, clients_per_round: int, rounds: int, backend: str) -> None:
    with np.load(path) as arrays:
        x, y, client = arrays["x"], arrays["y"].astype(np.int32), arrays["client"]
    data = fedjax.InMemoryFederatedData(
        {b"%d" % one: {"x": x[client == one], "y": y[client == one]} for one in np.unique(client)}
    )
    fedjax.set_for_each_client_backend(backend)
    model = fedjax.models.emnist.create_dense_model(only_digits=True, hidden_units=100)
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        grad_fn=fedjax.model_grad(model),
        client_optimizer=fedjax.optimizers.sgd(0.05),
        server_optimizer=fedjax.optimizers.sgd(1.0),
        client_batch_hparams=fedjax.ShuffleRepeatBatchHParams(batch_size=batch_size, num_epochs=1),
    )
    sampler = fedjax.client_samplers.UniformGetClientSampler(data, clients_per_round, seed=0)
    state = algorithm.init(model.init(jax.random.PRNGKey(0)))
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        state, _ = algorithm.apply(state, sampler.sample())
        jax.block_until_ready(state.params)
        seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:5]), sys.argv[5])
