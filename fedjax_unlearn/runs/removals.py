"""Works out a removal in memory. `forget` stores the outcome, and a comparison only scores it."""

import functools
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn import hashing, unlearning
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.federated import Clients, ServerState, placement
from fedjax_unlearn.runs import enrolment, replay, retraining
from fedjax_unlearn.runs.config import RemovalConfig, take_options
from fedjax_unlearn.runs.engine import Engine, is_finite
from fedjax_unlearn.runs.journal import Journal
from fedjax_unlearn.runs.loaded import LoadedRun
from fedjax_unlearn.runs.manifest import in_order
from fedjax_unlearn.runs.rounds import Federation
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import guards, registry, removal

RETRAIN = "retrain"


class Plan(NamedTuple):
    """A method with its checked options. `method` is `None` for retraining."""

    name: str
    method: unlearning.Method | None
    settings: dict[str, Any]
    config: RemovalConfig

    @property
    def guard(self) -> str:
        """The guard that was asked for, or the method's own."""
        return "none" if self.method is None else self.config.guard or self.method.guard


class Outcome(NamedTuple):
    """The model after a removal, the piece that it adds to the guard, and the ledger's details."""

    engine: Engine
    state: ServerState
    piece: guards.Piece | None
    details: dict[str, Any]


def make_plan(name: str, options: Mapping[str, Any]) -> Plan:
    """Checks a method's name, and sorts the options into its settings, the noise and the guard."""
    settings = dict(options)
    config = take_options(RemovalConfig, settings)
    if name == RETRAIN:
        registry.build_method("drop", settings)  # Refuses settings that no method has.
        return Plan(name, None, {}, config)
    return Plan(name, *registry.build_method(name, settings), config)


class Departure:
    """Some clients about to leave a run, once they are known to be able to.

    Attributes:
        ids: The leavers.
        roster: The run's roster without them.
        has_rows: Whether the data still has their rows as they were in training.
    """

    def __init__(self, run: LoadedRun, clients: Sequence[object]) -> None:
        manifest, ids = run.manifest, in_order({str(name) for name in clients})
        if again := [name for name in ids if name in manifest.forgotten]:
            raise InputError(
                f'Client {name_some(again)} is already forgotten; see "receipt". To make earlier '
                "removals exact, use --method=retrain without --clients."
            )
        if controls := [name for name in ids if name in manifest.roster.unknown]:
            raise InputError(
                f"Client {name_some(controls)} never trained: it is an unknown client."
            )
        enrolment.require_among(ids, manifest.roster.members, "this run")
        self.run, self.ids, self.roster = run, ids, manifest.roster.without(ids)
        if not self.roster.members:
            raise InputError(
                "That would forget every client and leave no model. Keep at least one, or delete "
                "the run's folder."
            )
        run.population.require_unaltered(self.roster)
        self.has_rows = not run.population.altered(manifest.roster, ids)
        self.number = len(manifest.ledger) + 1

    @functools.cached_property
    def retained(self) -> Federation:
        """The clients that stay, under today's encoder."""
        return Federation(self.run.engine, self.run.population, self.roster)

    @functools.cached_property
    def leavers(self) -> Clients | None:
        """The leavers' examples, if the data has them."""
        return (
            self.run.population.pack(self.ids, self.run.engine.encoder) if self.has_rows else None
        )

    def check(self, plan: Plan) -> None:
        """Refuses a plan that this run cannot carry out, before any work is done."""
        if plan.method is None:
            return
        if not self.ids:
            raise InputError("Name the clients to forget with --clients.")
        replay.require_history(self.run, plan.name, plan.method.history, self.ids)
        if plan.guard == "ogd" and not self.has_rows:
            others = "--guard=direction or " if self.run.config.train.history == "full" else ""
            raise InputError(
                f"The rows of client {name_some(self.ids)} are missing or have changed, and the "
                f"guard needs them. Point --dataset at a copy that has them, or use {others}"
                "--method=retrain."
            )

    def retrain(self, journal: Journal | None = None) -> Outcome:
        """The exact removal."""
        started = time.perf_counter()
        engine, state, gradients = retraining.retrain(self.run, self.roster, journal)
        cost = {"seconds": time.perf_counter() - started, "example_gradients": gradients}
        details = {"settings": {}, "noise": None, "guard": {"kind": "none"}, "cost": cost}
        return Outcome(engine, state, None, details)

    def remove(self, plan: Plan, history: replay.Replay) -> Outcome:
        """An approximate removal, with its guard built while the leavers' rows are at hand."""
        assert plan.method is not None
        run, started = self.run, time.perf_counter()
        retained = placement.local_copy(self.retained.clients)
        request = unlearning.Request(
            run.engine.model, retained, self.leavers, history.residuals, self._key("method")
        )
        noise, noise_key = self._noise(plan.config)
        state, change, info = removal.remove(
            plan.method,
            run.state,
            request,
            initial=run.initial,
            guard=run.guard,
            noise_scale=noise["scale"] if noise else 0.0,
            noise_key=noise_key,
            batch_size=run.config.train.batch_size,
        )
        if not is_finite(state):
            raise InputError(
                f"--method={plan.name} gave a model that is not finite, which was not saved. "
                "Use a smaller scale or less noise, or --method=retrain."
            )
        piece, guard = self._guard(plan, state, change)
        info = {key: np.asarray(value).item() for key, value in info.items()}
        gradients = history.example_gradients + info.pop("example_gradients", 0)
        cost = {
            "seconds": time.perf_counter() - started,
            "example_gradients": int(gradients) + guard.get("examples", 0),
        }
        info["correction_norm"] = float(jax.jit(optax.tree.norm)(change))
        details = {"settings": plan.settings, "noise": noise, "guard": guard, "cost": cost}
        return Outcome(run.engine, state, piece, details | {"info": info})

    def _guard(
        self, plan: Plan, state: ServerState, change: PyTree
    ) -> tuple[guards.Piece | None, dict[str, Any]]:
        model, config = self.run.engine.model, plan.config
        if plan.guard == "none":
            return None, {"kind": "none"}
        if plan.guard == "direction":
            return guards.direction_piece(model, change), {"kind": "direction"}
        assert self.leavers is not None
        capacity = config.ogd_capacity or guards.default_capacity(state.params)
        piece, count = guards.output_piece(
            model, state, self.leavers, config.ogd_variant, capacity, self._key("guard")
        )
        total = int(self.leavers.sizes.sum())
        guard = {"kind": "ogd", "variant": config.ogd_variant, "capacity": capacity}
        return piece, guard | {"examples": count, "examples_dropped": total - count}

    def _noise(self, config: RemovalConfig) -> tuple[dict[str, Any] | None, jax.Array]:
        """What the ledger may know of the noise, and the key, which it may not."""
        key = self._key("noise", config.noise_seed)
        if config.epsilon is None or config.distance_bound is None:
            noise = {"scale": config.noise_scale, "seed": config.noise_seed}
            return (noise if config.noise_scale else None), key
        if config.noise_seed is None:
            key = _as_key(secrets.randbits(64))
        bounds = {
            "epsilon": config.epsilon,
            "beta": config.beta,
            "distance_bound": config.distance_bound,
        }
        return {
            "scale": unlearning.gaussian_sigma(**bounds),
            "seed": config.noise_seed,
        } | bounds, key

    def _key(self, purpose: str, seed: int | None = None) -> jax.Array:
        seed = self.run.config.job.seed if seed is None else seed
        return _as_key(hashing.hash_of(purpose, seed, self.number))


def _as_key(bits: int) -> jax.Array:
    return jax.random.wrap_key_data(
        jax.device_put(np.array(divmod(bits, 2**32), np.uint32)), impl="threefry2x32"
    )
