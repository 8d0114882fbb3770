"""Times FedJAX's FedAvg on an `.npz` workload. It runs in an environment of its own.

Usage: python fedjax_rounds.py DATA.npz BATCH_SIZE CLIENTS_PER_ROUND ROUNDS BACKEND MODEL
MODEL is mlp or cnn. Prints the seconds of each round as a JSON list.
"""

import json
import sys
import time

import fedjax
import haiku as hk
import jax
import numpy as np


def mlp() -> fedjax.Model:
    return fedjax.models.emnist.create_dense_model(only_digits=True, hidden_units=100)


def lenet() -> fedjax.Model:
    def forward(batch: dict[str, jax.Array]) -> jax.Array:
        x = batch["x"]
        for features, padding in ((6, "SAME"), (16, "VALID")):
            x = jax.nn.relu(hk.Conv2D(features, 5, padding=padding)(x))
            # Pooled through a reshape, as ours is: a window's gradient is slower on a CPU.
            x = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, features).max((2, 4))
        return hk.nets.MLP([120, 84, 10])(x.reshape(len(x), -1))

    return fedjax.create_model_from_haiku(
        transformed_forward_pass=hk.transform(forward),
        sample_batch={"x": np.zeros((1, 28, 28, 1), np.float32)},
        train_loss=lambda batch, logits: fedjax.metrics.unreduced_cross_entropy_loss(
            batch["y"], logits
        ),
    )


MODELS = {"mlp": mlp, "cnn": lenet}


def main(
    path: str, batch_size: int, clients_per_round: int, rounds: int, backend: str, name: str
) -> None:
    with np.load(path) as arrays:
        x, y, client = arrays["x"], arrays["y"].astype(np.int32), arrays["client"]
    data = fedjax.InMemoryFederatedData(
        {b"%d" % one: {"x": x[client == one], "y": y[client == one]} for one in np.unique(client)}
    )
    fedjax.set_for_each_client_backend(backend)
    model = MODELS[name]()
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
    if len(sys.argv) != 7 or sys.argv[6] not in MODELS:
        sys.exit(__doc__)
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), *sys.argv[5:])
