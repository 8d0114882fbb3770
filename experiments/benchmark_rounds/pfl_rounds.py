"""Times pfl's FedAvg on an `.npz` workload. It runs in an environment of its own.

Usage: python pfl_rounds.py DATA.npz BATCH_SIZE CLIENTS_PER_ROUND ROUNDS MODEL
MODEL is a key of `MODELS`. Prints the seconds of each round as a JSON list. It uses any GPU.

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
        if torch.cuda.is_available():
            torch.cuda.synchronize()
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


def pfl_cnn() -> Classifier:
    convolutions = nn.Conv2d(3, 32, 3), nn.ReLU(inplace=True), nn.Conv2d(32, 64, 3), nn.ReLU(True)
    *hidden, last = dense(14 * 14 * 64, 128, 10)
    layers = *convolutions, nn.MaxPool2d(2), nn.Dropout(0.25), *hidden, nn.Dropout(0.5), last
    return Classifier(*layers).to(memory_format=torch.channels_last)


def normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(2, outputs))


class Block(nn.Module):
    """A residual block, which halves the image where it gains channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            normed(inputs, outputs, 3, stride), nn.ReLU(), normed(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else normed(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def resnet18() -> Classifier:
    blocks = itertools.starmap(
        Block, itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))
    )
    layers = normed(3, 64, 3), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), *dense(512, 10)
    return Classifier(*layers).to(memory_format=torch.channels_last)


MODELS = {"mlp": mlp, "cnn": lenet, "pfl_cnn": pfl_cnn, "resnet18": resnet18}
LEARNING_RATES = {"pfl_cnn": 0.1}


def seats(num_clients: int, clients_per_round: int) -> Iterator[int]:
    """Uniform cohorts without repeats, one client at a time; pfl's own sampler would repeat."""
    rng = np.random.default_rng(0)
    while True:
        yield from rng.choice(num_clients, clients_per_round, replace=False).tolist()


def main(path: str, batch_size: int, clients_per_round: int, rounds: int, name: str) -> None:
    with np.load(path) as arrays:
        x, y, client = arrays["x"], arrays["y"].astype(np.int64), arrays["client"]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images = torch.from_numpy(x).to(device).float()
    images = images.permute(0, 3, 1, 2) / 255 if x.shape[-1] == 3 else images.reshape(-1, 1, 28, 28)
    # Tensors are made once, and a Dataset that is kept also keeps its batches.
    clients = [
        Dataset((images[client == one], torch.from_numpy(y[client == one]).to(device)))
        for one in np.unique(client)
    ]
    torch.manual_seed(0)
    module = MODELS[name]().to(device)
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
            local_num_epochs=1,
            local_learning_rate=LEARNING_RATES.get(name, 0.05),
            local_batch_size=batch_size,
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
