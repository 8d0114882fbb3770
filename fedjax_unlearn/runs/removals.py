"""Works out a removal in memory. `forget` stores the outcome, and a comparison only scores it."""

import secrets
import sys
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_unlearn import hashing, hosts, trees, unlearning
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs import retraining, selecting
from fedjax_unlearn.runs.config import RemovalConfig
from fedjax_unlearn.runs.departure import Departure
from fedjax_unlearn.runs.engine import Engine, round_lr, server_gain
from fedjax_unlearn.runs.journal import Journal
from fedjax_unlearn.runs.plans import Plan
from fedjax_unlearn.runs.replay import Replay
from fedjax_unlearn.runs.rounds import Work
from fedjax_unlearn.trees import is_finite
from fedjax_unlearn.unlearning import guards, removal, steering
from fedjax_unlearn.unlearning.protocol import Request, Training


class Outcome(NamedTuple):
    """The model after a removal, the piece that it adds to the guard, and the ledger's details."""

    engine: Engine
    state: ServerState
    piece: guards.Piece | None
    details: dict[str, Any]


def retrain(departure: Departure, journal: Journal | None = None) -> Outcome:
    """The exact removal."""
    run, started = departure.run, time.perf_counter()
    engine, state, work = retraining.retrain(run, {0: departure.roster}, journal=journal)
    cost = work.cost(time.perf_counter() - started, state.params)
    details = {"settings": {}, "noise": None, "guard": {"kind": "none"}, "cost": cost}
    return Outcome(engine, state, None, details)


def remove(departure: Departure, plan: Plan, history: Replay) -> Outcome:
    """An approximate removal, with its guard built while the leavers' rows are at hand."""
    assert plan.method is not None
    run, started = departure.run, time.perf_counter()
    request = _request(departure, history)
    noise, noise_key = _noise(departure, plan.config)
    removed = removal.remove(
        plan.method,
        run.state._replace(selectors=None),
        request,
        guard=run.guard,
        noise_scale=noise["scale"] if noise else 0.0,
        noise_key=noise_key,
    )
    if not is_finite(removed.state):
        raise InputError(
            f"--method={plan.name} gave a model that is not finite, which was not saved. "
            "Use a smaller scale or less noise, or --method=retrain."
        )
    piece, guard = _guard(departure, plan, request, removed)

    info = {key: np.asarray(value).item() for key, value in removed.info.items()}
    groups = [*history.groups, request.retained, *filter(None, [request.leavers])]
    gradients = info.pop("example_gradients", 0) + guard.get("examples", 0)
    gradients += sum(group.example_gradients for group in groups)
    messages = info.pop("messages", 0) + sum(group.messages for group in groups)
    chunks = [] if plan.method.history == "none" else [chunk.file for chunk in run.manifest.history]
    stored = sum(map(run.store.size_of, chunks))
    stored += sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(piece))
    info["correction_norm"] = float(np.linalg.norm(trees.ravel(removed.change)))
    details = {"settings": plan.settings, "noise": noise, "guard": guard, "info": info}
    details["cost"] = Work(gradients, messages).cost(
        time.perf_counter() - started, run.state.params, stored
    )
    selectors = selecting.without(run.state.selectors, departure.gone.clients)
    return Outcome(run.engine, removed.state._replace(selectors=selectors), piece, details)


def _request(departure: Departure, history: Replay) -> Request:
    run, config = departure.run, departure.run.config.train
    retained = departure.retained.group()
    rate = round_lr(config, np.asarray(retained.clients.sizes))
    training = Training(
        run.initial,
        config.batch_size,
        config.clients_per_round,
        server_gain(config, sys.maxsize) or 0.0,
        config.server_momentum * (config.server_optimizer == "momentum"),
        rate,
        config.client_lr_decay,
    )
    return Request(
        run.engine.model,
        retained,
        departure.leavers(),
        history.residuals,
        _key(departure, "method"),
        training,
        history.records,
        history.log,
    )


def _guard(
    departure: Departure, plan: Plan, request: Request, removed: removal.Removal
) -> tuple[guards.Piece | None, dict[str, Any]]:
    run, config, state = departure.run, plan.config, removed.state
    if plan.guard == "direction":
        return guards.direction_piece(request.model, removed.change), {"kind": "direction"}
    if plan.guard == "fedosd":
        return steering.Anchor(run.state.params), {"kind": "fedosd"}
    if plan.guard == "none" or request.leavers is None:
        return None, {"kind": "none"}
    leavers = request.leavers.clients
    if plan.guard == "penalty":
        rate = config.penalty_delta * (request.training.round_lr or run.config.train.client_lr)
        piece = guards.penalty_piece(state.stats, leavers, rate)
        return piece, {"kind": "penalty", "delta": config.penalty_delta}
    capacity = config.ogd_capacity or guards.default_capacity(state.params)
    piece, count = guards.output_piece(
        request.model, state, leavers, config.ogd_variant, capacity, _key(departure, "guard")
    )
    guard = {"kind": "ogd", "variant": config.ogd_variant, "capacity": capacity}
    return piece, guard | {
        "examples": count,
        "examples_dropped": int(np.sum(leavers.sizes)) - count,
    }


def _noise(departure: Departure, config: RemovalConfig) -> tuple[dict[str, Any] | None, jax.Array]:
    """What the ledger may know of the noise, and the key, which it may not."""
    key = _key(departure, "noise", config.noise_seed)
    if config.epsilon is None or config.distance_bound is None:
        noise = {"scale": config.noise_scale, "seed": config.noise_seed}
        return (noise if config.noise_scale else None), key
    if config.noise_seed is None:
        key = _as_key(hosts.by_writer(lambda: secrets.randbits(64)))
    bounds = {
        "epsilon": config.epsilon,
        "beta": config.beta,
        "distance_bound": config.distance_bound,
    }
    return {"scale": unlearning.gaussian_sigma(**bounds), "seed": config.noise_seed} | bounds, key


def _key(departure: Departure, purpose: str, seed: int | None = None) -> jax.Array:
    seed = departure.run.config.training_seed if seed is None else seed
    return _as_key(hashing.hash_of(purpose, seed, departure.number))


def _as_key(bits: int) -> jax.Array:
    words = jax.device_put(np.array(divmod(bits, 2**32), np.uint32))
    return jax.random.wrap_key_data(words, impl="threefry2x32")
