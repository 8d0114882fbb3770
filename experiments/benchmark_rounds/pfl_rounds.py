"""Times pfl's FedAvg on an `.npz` workload. It runs in an environment of its own.

Usage: python pfl_rounds.py DATA.npz BATCH_SIZE CLIENTS_PER_ROUND ROUNDS MODEL
MODEL is mlp or cnn. Prints the seconds of each round as a JSON list.

pfl uses several cores either through PyTorch's threads or as one worker process for each. For
the latter, put this after `python`:
-m torch.distributed.run --master_addr=127.0.0.1 --nproc_per_node=CORES
"""

import itertools
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops.selector import get_framework_module
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import nn


class Classifier(nn.Sequential):
    """A stack of layers with the two methods that pfl asks of a module."""

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self(x), y)

    def metrics(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, Any]:
        """pfl always evaluates in its first round; with no metric, that costs nothing."""
        return {}


class Clock(TrainingProcessCallback):
    """Notes the time at the start and after each round."""

    def on_train_begin(self, *, model: PyTorchModel) -> Metrics:
        self.times = [time.perf_counter()]
        return Metrics()

    def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
        self.times.append(time.perf_counter())
        return False, Metrics()


def dense(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return layers[:-1]


def mlp() -> Classifier:
    return Classifier(*dense(784, 100, 100, 10))


def lenet() -> Classifier:
    first = nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    # PyTorch's pooling on a CPU is vectorised only with the channels last.
    return Classifier(*first, *second, *dense(400, 120, 84, 10)).to(
        memory_format=torch.channels_last
    )


MODELS = {"mlp": mlp, "cnn": lenet}


def seats(num_clients: int, clients_per_round: int) -> Iterator[int]:
    """Uniform cohorts without repeats, one client at a time; pfl's own sampler would repeat."""
    rng = np.random.default_rng(0)
    while True:
        yield from rng.choice(num_clients, clients_per_round, replace=False).tolist()


def main(path: str, batch_size: int, clients_per_round: int, rounds: int, name: str) -> None:
    with np.load(path) as arrays:
        x, y, client = arrays["x"], arrays["y"].astype(np.int64), arrays["client"]
    images = torch.from_numpy(x).float().reshape(-1, 1, 28, 28)
    # Tensors are made once, and a Dataset that is kept also keeps its batches.
    clients = [
        Dataset((images[client == one], torch.from_numpy(y[client == one])))
        for one in np.unique(client)
    ]
    torch.manual_seed(0)
    module = MODELS[name]()
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1.0))
    data = FederatedDataset(clients.__getitem__, seats(len(clients), clients_per_round).__next__)
    clock = Clock()
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds,
            train_cohort_size=clients_per_round,
            val_cohort_size=None,
        ),
        SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=0.05, local_batch_size=batch_size
        ),
        NNEvalHyperParams(local_batch_size=batch_size),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    if get_framework_module().distributed.global_rank == 0:
        print(json.dumps(np.diff(clock.times).tolist()))


if __name__ == "__main__":
    if len(sys.argv) != 6 or sys.argv[5] not in MODELS:
        sys.exit(__doc__)
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
