"""The run again from round 0: exact removal, and the references of an audit."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np

from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.runs.engine import Engine
from fedjax_unlearn.runs.journal import Journal
from fedjax_unlearn.runs.loaded import LoadedRun, grow_state
from fedjax_unlearn.runs.manifest import Roster
from fedjax_unlearn.runs.rounds import Federation, Work
from fedjax_unlearn.unlearning.guards import NO_GUARD


def retrain(
    run: LoadedRun,
    rosters: Mapping[int, Roster],
    *,
    seed: int | None = None,
    journal: Journal | None = None,
    task: str = "Retraining",
) -> tuple[Engine, ServerState, Work]:
    """Trains members as they joined, by the same steps as `train` and `update`.

    The encoder is fitted again, so the model may lose a class or rows of a table.

    Args:
        run: Gives the data, the options and the number of rounds.
        rosters: The roster from each round on. The first is the one that the encoder is fitted to.
        seed: In place of the run's training seed. The data and its splits stay as they are.
        journal: Gets the rounds.
        task: The name under which progress is reported.
    """
    everyone, last, work = rosters[min(rosters)], run.manifest.round, Work()
    source = run.population.after(everyone.strikes)
    intakes = sorted(set(everyone.members.values()))
    for intake, following in itertools.zip_longest(intakes, intakes[1:]):
        start = everyone.intakes[intake]
        end = last if following is None else everyone.intakes[following]
        newcomers = [name for name, at in everyone.members.items() if at == intake]
        if intake == intakes[0]:
            engine = Engine(run.config.train, source.fit_encoder(newcomers, everyone.members))
            state = engine.initial_state(run.config.training_seed if seed is None else seed)
            # If all earlier clients have left, their rounds had empty cohorts.
            state = state._replace(round=np.int32(start))
        else:
            encoder = source.extend_encoder(engine.encoder, newcomers)
            engine, state = grow_state(run.config.train, encoder, state)

        cuts = sorted({start, end, *(cut for cut in rosters if start < cut < end)})
        for first, stop in itertools.pairwise(cuts):
            roster = rosters[max(cut for cut in rosters if cut <= first)]
            members = {name: at for name, at in roster.members.items() if at <= intake}
            roster = dataclasses.replace(roster, members=members)
            if not members:
                state = state._replace(round=np.int32(stop))
                continue
            federation = Federation(engine, source.after(roster.strikes), roster, work)
            for after in federation.train(state, NO_GUARD, stop, journal):
                state = after
                run.progress(task, int(state.round), last)
    return engine, state, work
