"""Exact removal: the run again from round 0, on data that never held the leavers."""

import dataclasses

import numpy as np

from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs.engine import Engine
from fedjax_unlearn.runs.journal import Journal
from fedjax_unlearn.runs.loaded import LoadedRun, grow_state
from fedjax_unlearn.runs.manifest import Roster
from fedjax_unlearn.runs.rounds import Federation
from fedjax_unlearn.unlearning.guards import NO_GUARD


def retrain(
    run: LoadedRun, roster: Roster, journal: Journal | None
) -> tuple[Engine, ServerState, int]:
    """Trains the roster's members as they joined, by the same steps as `train` and `update`.

    The encoder is fitted again, so the model may lose a class or rows of a table.

    Returns:
        The new engine and state, and the number of example gradients that they took.
    """
    population, config, last = run.population, run.config, run.manifest.round
    intakes = sorted(set(roster.members.values()))
    starts = [roster.intakes[intake] for intake in intakes]
    cost = 0
    for intake, start, stop in zip(intakes, starts, [*starts[1:], last], strict=True):
        newcomers = [name for name, at in roster.members.items() if at == intake]
        if intake == intakes[0]:
            engine = Engine(config.train, population.fit_encoder(newcomers, roster.members))
            # If all earlier clients have left, their rounds had empty cohorts.
            state = engine.initial_state(config.job.seed)._replace(round=np.int32(start))
        else:
            encoder = population.extend_encoder(engine.encoder, newcomers)
            engine, state = grow_state(config.train, encoder, state)
        if start == stop:
            continue
        members = {name: at for name, at in roster.members.items() if at <= intake}
        federation = Federation(engine, population, dataclasses.replace(roster, members=members))
        for after in federation.train(state, NO_GUARD, stop, journal):
            state = after
            run.progress("Retraining", int(state.round), last)
        cost += federation.example_gradients
    return engine, state, cost
