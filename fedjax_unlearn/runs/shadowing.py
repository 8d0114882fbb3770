"""Shadow federations for the strong audit, trained together under `vmap` over their seeds.

They judge a method on this data: every shadow trains all its clients from round 0, and forgets all
that the run has forgotten in one request, with the settings of the run's last request.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from fedjax_unlearn import hashing, trees
from fedjax_unlearn.audit import shadows
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import Algorithm, ServerState, placement
from fedjax_unlearn.progress import silent
from fedjax_unlearn.runs import plans, removals
from fedjax_unlearn.runs.config import AuditConfig
from fedjax_unlearn.runs.departure import Departure, Target
from fedjax_unlearn.runs.engine import Engine
from fedjax_unlearn.runs.history_files import HistoryWriter
from fedjax_unlearn.runs.loaded import LoadedRun, save_state
from fedjax_unlearn.runs.manifest import Manifest, Roster
from fedjax_unlearn.runs.population import Gone, Population
from fedjax_unlearn.runs.replay import Replay
from fedjax_unlearn.runs.rounds import Federation
from fedjax_unlearn.runs.scoreboard import Scoreboard, Trained
from fedjax_unlearn.runs.store import Store
from fedjax_unlearn.trees import PyTree, is_finite
from fedjax_unlearn.unlearning import records

# Shadows in one vmap: their histories are on disk together, and their parameters in memory.
_MOST_TOGETHER = 8
_MOST_PARAMETERS = 2**24


def strong_audit(
    run: LoadedRun, gone: Gone, everyone: Roster, config: AuditConfig
) -> dict[str, Any]:
    """U-LiRA and the NeurIPS 2023 score, each beside what a second set of retrainings gets."""
    entry, board = run.manifest.ledger[-1], Scoreboard(run.population, run.manifest.roster, gone)
    options = {"guard": "none", "noise_scale": (entry["noise"] or {}).get("scale")}
    plan = plans.make_plan(entry["method"], entry["settings"] | options)
    trainer = _Shadows(run, entry["round"], config.num_shadows)

    def measure(models: Iterator[Trained]) -> tuple[np.ndarray, float]:
        confidences, qualities = [], []
        for model in models:
            confidences.append(board.outputs(*model, ["forgotten"])["forgotten"].confidences())
            scores = board.evaluator(model[0]).scores(model[1], ["retained", "held_out"]).values()
            qualities.append(
                [one.get("accuracy", 1 / (one.get("rmse") or np.inf)) for one in scores]
            )
        return np.stack(confidences), float(np.prod(np.array(qualities, float).mean(0)))

    retained = run.population, run.manifest.roster
    never, quality = measure(trainer.trained("never trained", *retained))
    if plan.method is None:
        unlearned = trainer.trained("unlearned", *retained)
    else:
        unlearned = trainer.unlearned(gone, everyone, plan)
    sets = {
        "model": measure(unlearned),
        "retrained": measure(trainer.trained("ceiling", *retained)),
    }
    results: dict[str, Any] = {"num_shadows": config.num_shadows, "method": plan.name}
    for name, (confidences, own_quality) in sets.items():
        forgetting = shadows.forgetting_quality(confidences, never)
        score = forgetting * own_quality / quality if quality else None
        results[name] = shadows.u_lira(confidences, never) | {
            "forgetting_quality": forgetting,
            "score": score,
        }
    return results


class _Shadows:
    def __init__(self, run: LoadedRun, num_rounds: int, count: int) -> None:
        self._run, self._num_rounds, self._count = run, num_rounds, count
        most = min(_MOST_TOGETHER, max(1, _MOST_PARAMETERS // optax.tree.size(run.state.params)))
        self._width = -(-count // -(-count // most))

    def trained(self, name: str, population: Population, roster: Roster) -> Iterator[Trained]:
        """One set of shadows, with seeds of its own."""
        engine, federation = self._set_up(population, roster)
        for seeds in self._seeds(name):
            yield from ((engine, state) for state in self._train(engine, federation, seeds))

    def unlearned(self, gone: Gone, everyone: Roster, plan: plans.Plan) -> Iterator[Trained]:
        """Shadows that trained with the leavers. Each is a run on disk until it has forgotten."""
        run, population = self._run, gone.before
        fingerprints = {name: str(population.fingerprint(name)) for name in everyone.members}
        members = dict.fromkeys(everyone.members, 0)
        roster = dataclasses.replace(
            everyone, intakes=[0], members=members, fingerprints=fingerprints
        )
        struck = [
            np.setdiff1d(population.owners[c], gone.after.rows(c, "all"))
            for c in set(gone.clients) - set(gone.leavers)
        ]
        target = Target(gone.leavers, [row for rows in struck for row in rows.tolist()])
        engine, federation = self._set_up(population, roster)
        for seeds in self._seeds("unlearned"):
            with tempfile.TemporaryDirectory(dir=run.store.staging()) as folder:
                stores = [Store(Path(tempfile.mkdtemp(dir=folder)), private=True) for _ in seeds]
                writers = [HistoryWriter(store) for store in stores]
                log_fns = (
                    []
                    if plan.method and plan.method.history == "none"
                    else [w.append for w in writers]
                )
                states = self._train(engine, federation, seeds, log_fns)
                for seed, store, writer, state in zip(seeds, stores, writers, states, strict=True):
                    config = run.config._replace(
                        job=dataclasses.replace(run.config.job, training_seed=seed)
                    )
                    file = save_state(store, engine, state)
                    store.commit(
                        Manifest(config, roster, file, self._num_rounds, history=writer.flush())
                    )
                    shadow = LoadedRun(store, silent, {})
                    shadow.population = population
                    departure = Departure(shadow, target)
                    yield (
                        engine,
                        removals.remove(departure, plan, Replay(departure, amend=False)).state,
                    )

    def _set_up(self, population: Population, roster: Roster) -> tuple[Engine, Federation]:
        engine = Engine(
            self._run.config.train, population.fit_encoder(roster.members, roster.members)
        )
        return engine, Federation(engine, population, roster)

    def _seeds(self, name: str) -> Iterator[list[int]]:
        key = "shadow", self._run.config.training_seed, name
        for first in range(0, self._count, self._width):
            self._run.progress(f"Shadows: {name}", first, self._count)
            yield [
                hashing.hash_of(*key, n) >> 32
                for n in range(first, min(first + self._width, self._count))
            ]
        self._run.progress(f"Shadows: {name}", self._count, self._count)

    def _train(
        self,
        engine: Engine,
        federation: Federation,
        seeds: list[int],
        log_fns: Sequence[Callable[..., None]] = (),
    ) -> list[ServerState]:
        starts = [
            federation.seated(engine.initial_state(seed)) for seed in np.resize(seeds, self._width)
        ]
        states = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
        algorithm, data = (
            engine.selecting(federation.selector),
            federation.selector and federation.selector.data,
        )
        feed = federation.feed
        clients = feed.resident or placement.replicate(feed.clients.in_memory(), feed.mesh)
        for _ in range(self._num_rounds):
            before = states
            states, info = jax.device_get(_step_together(algorithm, states, clients, data))
            for index, log_fn in enumerate(log_fns):
                log_fn(
                    records.record_round(
                        trees.nth(before, index), trees.nth(info, index), federation.layout
                    )
                )
        if not is_finite(states):
            raise InputError("A shadow federation diverged. Audit without --strong.")
        return [trees.nth(states, index)._replace(selectors=None) for index in range(len(seeds))]


@functools.partial(jax.jit, static_argnames="algorithm")
def _step_together(algorithm: Algorithm, *args: PyTree) -> PyTree:
    return jax.vmap(algorithm.step, (0, None, None))(*args)
