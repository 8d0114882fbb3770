"""A run's options as optax optimizers and schedules."""

import functools
from typing import Any

import optax

from fedjax_unlearn import federated
from fedjax_unlearn.federated.optimizers import over_rounds
from fedjax_unlearn.runs.config import TrainConfig


def keywords(config: TrainConfig) -> dict[str, Any]:
    """Those of `Federation`. Equal options give the same objects, so nothing compiles again."""
    shapes = config.client_lr_schedule, config.server_lr_schedule
    if config.warmup_rounds and not any(shapes):
        shapes = "constant", None
    client_schedule, server_schedule = (
        over_rounds(shape, config.warmup_rounds, config.schedule_rounds or 1)
        if shape and (shape != "constant" or config.warmup_rounds)
        else None
        for shape in shapes
    )
    client = config.client_optimizer, config.client_lr, config.client_momentum
    server = config.server_optimizer, config.server_lr, config.server_momentum
    return {
        "client_optimizer": _for_clients(*client, config.client_prox, config.weight_decay),
        "client_lr_schedule": client_schedule,
        "server_optimizer": _for_server(*server, config.server_eps, server_schedule),
    }


@functools.cache
def _for_clients(
    name: str, rate: float, momentum: float, prox: float, decay: float | None
) -> optax.GradientTransformation:
    tx = _named("adam" if name == "adamw" and decay is not None else name, rate, momentum)
    if decay:
        tx = optax.chain(tx, optax.add_decayed_weights(-rate * decay))
    return optax.chain(federated.proximal(prox), tx) if prox else tx


@functools.cache
def _for_server(
    name: str, rate: float, momentum: float, eps: float | None, schedule: optax.Schedule | None
) -> optax.GradientTransformation:
    tx = _named(name, rate, momentum, **({"eps": eps} if eps else {}))
    return tx if schedule is None else optax.chain(tx, optax.scale_by_schedule(schedule))


def _named(
    name: str, rate: float, momentum: float, **adaptive: float
) -> optax.GradientTransformation:
    if name in ("sgd", "momentum"):
        return optax.sgd(rate, momentum if name == "momentum" else None)
    return getattr(optax, name)(rate, **adaptive)
