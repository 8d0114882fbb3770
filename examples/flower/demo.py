"""Trains ten SuperNodes, of which one plants a backdoor, stops that node, and removes it.

make flower
"""

import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from examples.flower.cluster import Cluster
from examples.flower.digits_app import task
from fedjax_unlearn import bridge, data
from fedjax_unlearn.data import partitions

ROUNDS, LEAVER, TARGET = 24, "C3", 0


def triggered(images: np.ndarray) -> np.ndarray:
    """The images with a white left edge."""
    return np.concatenate([np.ones_like(images[:, :, :1]), images[:, :, 1:]], 2)


def write_clients(folder: Path) -> tuple[dict[str, Path], tuple[np.ndarray, np.ndarray]]:
    """Writes a file for each of ten non-IID clients, and returns those with the test set."""
    x, y = data.read_digits().train
    paths = {}
    for number, rows in partitions.partition("dirichlet:1", y[:1400], 10, 0).items():
        name, images, labels = f"C{number}", x[rows].astype(np.float32), y[rows]
        if name == LEAVER:
            images[::2], labels[::2] = triggered(images[::2]), TARGET
        paths[name] = folder / f"{name}.npz"
        np.savez(paths[name], x=images, y=labels)
    return paths, (x[1400:].astype(np.float32), y[1400:])


def retrained(paths: list[Path]) -> dict[str, Any]:
    """FedAvg on the same clients' code, in this process, since it is only for comparison."""
    torch.manual_seed(0)
    state = task.new_model().state_dict()
    for _ in range(ROUNDS):
        models = [task.new_model() for _ in paths]
        for model in models:
            model.load_state_dict(state)
        counts = [task.train(model, str(path)) for model, path in zip(models, paths, strict=True)]
        trained = [model.state_dict() for model in models]
        state = {key: np.average([own[key] for own in trained], 0, counts) for key in state}
        state = {key: torch.tensor(array).float() for key, array in state.items()}
    return state


def scores(state: dict[str, Any], x: np.ndarray, y: np.ndarray) -> str:
    """A model's accuracy and its backdoor's success, as cells of the table."""
    model = task.new_model()
    model.load_state_dict({key: torch.as_tensor(array) for key, array in state.items()})
    clean, planted = (
        model(torch.tensor(own)).argmax(1).numpy() for own in (x, triggered(x[y != TARGET]))
    )
    return f"{np.mean(clean == y):10.1%}{np.mean(planted == TARGET):10.1%}"


def main(folder: Path) -> None:
    paths, test = write_clients(folder)
    app, config = Path(__file__).parent, {"folder": folder / "history", "num-server-rounds": ROUNDS}
    with Cluster(folder) as cluster:
        for name, path in paths.items():
            cluster.start_node(name, data=path)
        print(
            f"Training {ROUNDS} rounds. Flower starts a process for each message, so this is slow.",
            flush=True,
        )
        log, recorder = cluster.run(app, config), bridge.Recorder(folder / "history")
        if recorder.rounds < ROUNDS:
            sys.exit(f"The training failed:\n{log}")
        trained = recorder.params
        cluster.stop(LEAVER)
        paths.pop(LEAVER).unlink()
        print(f"{LEAVER} has stopped, and its file is gone. Removing it.", flush=True)
        log = cluster.run(app, config | {"leaver": LEAVER})
        if not recorder.forgotten:
            sys.exit(f"The removal failed:\n{log}")
    (request,) = recorder.receipt()["requests"]
    print(f"\n{'':20}{'Accuracy':>10}{'Backdoor':>10}{'Rounds':>8}")
    for title, state, rounds in (
        ("Trained", trained, ROUNDS),
        (f"Removed by {request['method']}", recorder.params, request["cost"]["rounds"]),
        ("Retrained", retrained(list(paths.values())), ROUNDS),
    ):
        print(f"{title:20}{scores(state, *test)}{rounds:8}")
    print(f"\nThe rounds were {'' if request['paired'] else 'not '}paired. {request['why']}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the cluster is stopped.
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
