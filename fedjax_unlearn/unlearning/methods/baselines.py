"""What every other method is measured against: exact retraining, and three controls."""

import contextlib
import itertools

import jax
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import ServerState, records
from fedjax_unlearn.federated.federation import first_state, train_until
from fedjax_unlearn.unlearning.protocol import Method, factory
from fedjax_unlearn.unlearning.request import Request


@factory
def retrain() -> Method:
    """Trains again without the leavers, and without anyone who was forgotten before.

    This is exact unlearning, the baseline of Bourtoule et al., "Machine Unlearning":
    `w ← Train(retained clients)`. Ours is paired with the original run, since it keeps the seed.
    The result has the same bits as a fresh run on data that never held the leavers, on the same
    devices and versions. Only the noise and the cohorts of private training are drawn afresh.

    It discards earlier corrections, noise and guards, and needs neither a history nor the leavers'
    examples. With a history, it skips the rounds before the leavers' first. If the server's
    optimizer has a state, it starts at the last earlier round that stores that state.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> retained = samples.trained()[0].without(["C1"])
        >>> fresh, _ = retained.train(retained.init(seed=0), rounds=10)
        >>> np.array_equal(samples.forget_c1(retrain()).state.params, fresh.params)
        True
    """

    def remove(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        federation = request.retained.federation
        history = request.history
        start = None
        with contextlib.suppress(InputError):  # A damaged history only rules the shortcut out.
            start = _shared_start(state, request)
        if start is None:
            start = history.initial or first_state(federation, state.seed)
        first = int(start.round)
        for record in history.read(range(first)):
            request.log_fn(record)
        draft = request.draft if request.rewrite else None
        if draft and history.shares:
            draft.shares = history.shares.until(first)
        end = train_until(federation, start, history.stop, request.on_step, draft)
        return end, {"first_round": first}

    return Method(remove, leaves="retrained")


def untouched_rounds(request: Request) -> int:
    """How many of the first stored rounds a retraining may reuse, if no leaver was in them.

    Args:
        request: The request.
    """
    history = request.history
    retained = request.forget_set.retained
    # A history has no client's own state, and what is fitted anew changes every round.
    if (
        history.kind == "none"
        or history.start
        or not history.repeats
        or retained.backend.selector
        or retained.recipe.scaffold
        or retained.recipe.noise_multiplier
        or retained.backend.refitted() is not retained.backend
    ):
        return 0
    approximate = itertools.takewhile(lambda one: not one.exact, reversed(history.requests))
    return min([history.stop, *(one.first_round for one in approximate)])


def _shared_start(state: ServerState, request: Request) -> ServerState | None:
    """The last stored state that a retraining would also reach, once that has been checked."""
    federation = request.retained.federation
    rounds = range(untouched_rounds(request))
    if len(rounds) < 2:
        return None
    hashes = records.id_hashes(federation.clients)
    initial = request.training.initial
    previous = found = None
    cohorts = federation.cohorts(state.seed, rounds)
    stored = request.history.read(rounds)
    for round, cohort, record in zip(rounds, cohorts, stored, strict=False):
        if record.round != round:
            break
        if previous is not None and (record.opt_state or not jax.tree.leaves(initial.opt_state)):
            found = previous, record
        is_same_cohort = np.array_equal(hashes[cohort], record.cohort)
        if request.replay.leaving(record).any() or not is_same_cohort:
            break
        previous = record
    if found is None:
        return None
    before, start = (
        initial._replace(params=one.params, stats=one.stats, round=np.int32(one.round))
        for one in found
    )
    # Other devices or versions would have rounded differently in every round.
    (step,) = federation.rounds(before, found[1].round, request.history.takes_updates)
    request.retained.count(step.sizes)
    if not trees.same_bits(step.info.totals, found[0].totals):
        return None
    return start._replace(opt_state=trees.fill(initial.opt_state, found[1].opt_state or {}))


@factory
def drop() -> Method:
    """Leaves the model unchanged, `w ← w`. The leavers only miss later rounds.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(drop()))
        C1's loss: 1.11 -> 1.11 (retrained: 2.06)
    """
    return Method(_nothing, leaves="unchanged", is_control=True)


@factory
def add_noise() -> Method:
    """Adds the request's Gaussian noise, and no correction: `w ← w + N(0, σ²I)`.

    This control shows how much of another method's forgetting is only damage.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> samples.report(samples.forget_c1(add_noise(), noise_scale=0.1))
        C1's loss: 1.11 -> 1.49 (retrained: 2.06)
    """
    return Method(_nothing, is_control=True, is_noise=True, name="noise")


@factory
def reset_rows() -> Method:
    """Resets the embedding rows that no retained client touches, such as a leaver's own.

    Examples:
        >>> import optax
        >>> from fedjax_unlearn import federated, unlearning
        >>> model = federated.Model(
        ...     lambda key: {"bias": np.zeros(2)},
        ...     lambda params, inputs: params["bias"][inputs["user"]],
        ...     federated.squared_error,
        ...     tables=(federated.Table("bias", field="user"),),
        ... )
        >>> users = {user: ({"user": [user]}, [4.0]) for user in range(2)}
        >>> federation = federated.Federation(
        ...     model, users, client_optimizer=optax.sgd(0.5), batch_size=1
        ... )
        >>> trained = federation.train(federation.init(seed=0), 1, federated.History("none"))
        >>> unlearning.forget(federation, *trained, [0], reset_rows()).state.params["bias"].tolist()
        [0.0, 4.0]
    """
    return Method(_nothing, resets_rows=True, is_control=True)


def _nothing(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
    return state, {}
