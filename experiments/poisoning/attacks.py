"""Four attacks among ten clients of the digits, under each aggregator, then traced and removed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from experiments.poisoning.tracing import NUM_INPUTS, TRAINING, deal, predictions, source
from fedjax_unlearn import federated, unlearning
from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.federated import Federation, records

NUM_CLIENTS, ROUNDS, SEEDS = 10, 100, (0, 1, 2)
SOURCE, TARGET = 1, 7
RULES = {
    "mean": None,
    "median": federated.median(),
    "trimmed_mean": federated.trimmed_mean(3),
    "krum": federated.krum(3),
}


def _triggered(images: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
    images = images.copy()
    images[:, rows, 0] = 1
    return images


def _planted(own: Examples, rows: slice = slice(None)) -> Examples:
    inputs, labels = own.inputs.copy(), own.labels.copy()
    inputs[::2], labels[::2] = _triggered(inputs[::2], rows), TARGET
    return Examples(inputs, labels)


class Attack(NamedTuple):
    """What some clients do.

    Attributes:
        num_attackers: How many clients attack.
        poison_fn: `(examples, number) -> examples`, an attacker's data.
        scale_fn: `round -> factor` on an attacker's update. At 0 it is absent.
        has_trigger: Whether it aims at triggered images, or else at the class `SOURCE`.
        local_epochs: An attacker's passes over its data in a round.
    """

    num_attackers: int
    poison_fn: Callable[[Examples, int], Examples]
    scale_fn: Callable[[int], float] = lambda round: 1
    has_trigger: bool = True
    local_epochs: int = 2


ATTACKS = {
    # Bagdasaryan et al., "How To Backdoor Federated Learning".
    "Model replacement": Attack(
        1, lambda own, _: _planted(own), lambda round: NUM_CLIENTS * (round == 90), local_epochs=10
    ),
    # Xie et al., "DBA: Distributed Backdoor Attacks against Federated Learning".
    "Split backdoor": Attack(3, lambda own, number: _planted(own, slice(number, None, 3))),
    "Early backdoor": Attack(1, lambda own, _: _planted(own), lambda round: round < 40),
    "Flipped labels": Attack(
        3,
        lambda own, _: own._replace(labels=np.where(own.labels == SOURCE, TARGET, own.labels)),
        has_trigger=False,
    ),
}


def _trial(attack: Attack, rule: Any, seed: int) -> dict[str, Any]:
    model, examples, size = source("digits")
    clients, test = deal(examples, size, NUM_CLIENTS, seed)
    attackers = hashing.lowest(clients, attack.num_attackers, "attackers", seed)
    if not attack.has_trigger:  # Flipping takes examples to flip.
        attackers = sorted(clients, key=lambda c: -np.sum(clients[c].labels == SOURCE))[
            : attack.num_attackers
        ]
    poisoned = {c: attack.poison_fn(clients[c], n) for n, c in enumerate(attackers)}
    honest = Federation(model, clients, local_epochs=2, **TRAINING)
    malicious = Federation(model, clients | poisoned, local_epochs=attack.local_epochs, **TRAINING)
    start = honest.init(seed)

    def train(params: Any, ids: Sequence[str], round: int) -> tuple[Any, np.ndarray]:
        """Attackers are no part of the simulator, so they answer from behind a `Remote`."""
        state, cohort = start._replace(params=params, round=round), np.searchsorted(honest.ids, ids)
        record = honest.train_cohort(state, cohort)
        updates, weights = records.as_matrix(record), record.weights.copy()
        is_attacker, scale = np.isin(ids, attackers), attack.scale_fn(round)
        weights[is_attacker] *= scale > 0
        if scale and is_attacker.any():
            theirs = malicious.train_cohort(state, cohort[is_attacker])
            updates[is_attacker] = scale * records.as_matrix(theirs)
        return trees.unravel(updates, params), weights

    sizes = {name: len(own.labels) for name, own in clients.items()}
    federation = Federation(model, federated.Remote(train, sizes), aggregator=rule)
    state, history = federation.train(start, ROUNDS)
    aimed = test.take(test.labels != TARGET if attack.has_trigger else test.labels == SOURCE)
    aimed = aimed._replace(inputs=_triggered(aimed.inputs)) if attack.has_trigger else aimed
    bad = np.flatnonzero(predictions(model, state.params, aimed) == TARGET)[:NUM_INPUTS]
    suspects = (
        unlearning.trace(federation, state, history, *aimed.take(bad)).suspects if len(bad) else []
    )
    ours, exact = (
        unlearning.forget(federation, state, history, attackers, m) for m in ("auto", "retrain")
    )
    states = {"trained": state, "removed": ours.state, "retrained": exact.state}
    named = len(set(suspects) & set(attackers))
    return {
        **{k: np.mean(predictions(model, s.params, aimed) == TARGET) for k, s in states.items()},
        **{"attackers": attack.num_attackers, "named": named, "honest": len(suspects) - named},
        "method": ours.method.name,
    }


def study() -> dict[str, dict[str, list[dict[str, Any]]]]:
    """Every attack under every aggregator, for each seed."""
    return {
        title: {
            name: [_trial(attack, rule, seed) for seed in SEEDS] for name, rule in RULES.items()
        }
        for title, attack in ATTACKS.items()
    }
