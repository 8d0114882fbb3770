"""The model and its local training. Nothing here knows of unlearning."""

import numpy as np
import torch


def new_model() -> torch.nn.Module:
    """A small MLP for 8 × 8 images, which always starts from the same weights."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)
        return torch.nn.Sequential(torch.nn.Flatten(), *layers)


def train(model: torch.nn.Module, path: str) -> int:
    """Trains on one client's file for some epochs of SGD, and returns its number of examples."""
    with np.load(path) as arrays:
        x, y = torch.tensor(arrays["x"]), torch.tensor(arrays["y"]).long()
    for _ in range(3):
        for rows in torch.randperm(len(y)).split(20):
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            with torch.no_grad():
                for weights in model.parameters():
                    weights.add_(weights.grad, alpha=-0.2)
    return len(y)
