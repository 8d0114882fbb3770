"""Whether a model that was trained privately still needs unlearning, on MNIST's writers.

    python -m experiments.privacy --data_dir=FOLDER

The folder holds MNIST's and QMNIST's files. The settings were chosen on seed 100.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax
from absl import app, flags
from scipy import optimize

from experiments import recording
from experiments.default_removal.trials import train
from fedjax_unlearn import federated, models, unlearning
from fedjax_unlearn._internal import accounting, hashing, tasks
from fedjax_unlearn.audit import attacks
from fedjax_unlearn.data import images
from fedjax_unlearn.federated.model import evaluate

_DATA_DIR = flags.DEFINE_string("data_dir", None, "MNIST's and QMNIST's files.", required=True)
_SEEDS = flags.DEFINE_list("seeds", "0,1,2", "Each draws its own leavers and strangers.")

MODEL = models.as_model(models.MLP(10), models.ModelSpec((28, 28, 1), 10, "classification"))
ROUNDS, DELTA, NUM_LEAVERS = 30, 1e-5, 40
# The clipping norm for each ε.
CLIP_NORMS = {2: 0.5, 8: 1.0, math.inf: None}
_SGD = optax.sgd(0.3)


def noise_for(epsilon: float, num_clients: int) -> float:
    """The noise multiplier at which the rounds spend this ε."""

    def excess(noise: float) -> float:
        return accounting.epsilon([num_clients] * ROUNDS, None, noise, DELTA) - epsilon

    return optimize.brentq(excess, 1, 100, xtol=1e-3) if epsilon < math.inf else 0.0


def measure(writers: Mapping[str, Any], test: Any, epsilon: float, seed: int) -> dict[str, Any]:
    """The accuracy, and an attack that tells the leavers from writers who never trained."""
    chosen = hashing.lowest(writers, 2 * NUM_LEAVERS, "privacy", seed)
    leavers, strangers = np.random.default_rng(seed).permutation(chosen).reshape(2, -1).tolist()
    members = {name: own for name, own in writers.items() if name not in strangers}
    noise = noise_for(epsilon, len(members))
    federation = federated.Federation(
        MODEL,
        members,
        client_optimizer=_SGD,
        batch_size=20,
        clip_norm=CLIP_NORMS[epsilon],
        noise_multiplier=noise,
    )
    state, history = federation.train(federation.init(seed), ROUNDS)
    removal = unlearning.forget(federation, state, history, leavers)

    def confidences(state: federated.ServerState) -> np.ndarray:
        found = []
        for inputs, labels in map(writers.__getitem__, leavers + strangers):
            logits, _ = evaluate(MODEL, state.params, None, inputs, labels)
            found.append(tasks.CLASSIFICATION.confidence_fn(logits, labels).mean())
        return np.array(found)

    # The attacker has the other writers' data, and learns from it how hard each writer is.
    retained = removal.federation
    usual = confidences(train(retained, retained.init(1000 + seed), ROUNDS))
    figures: dict[str, Any] = {"noise_multiplier": noise, "ran": removal.method.name}
    for name, one in (("dropped", state), ("removed", removal.state)):
        figures[f"auc_{name}"] = attacks.roc(*np.split(confidences(one) - usual, 2))["auc"]
        logits, _ = evaluate(MODEL, one.params, None, *test)
        figures[f"accuracy_{name}"] = tasks.CLASSIFICATION.quality_fn(logits, test.labels)
    if noise:
        figures["epsilon_after"] = accounting.epsilon(
            [len(members)] * ROUNDS + [len(retained.ids)] * ROUNDS, None, noise, DELTA
        )
    return figures


def main(_: Sequence[str]) -> None:
    dataset = images.read_mnist_writers(Path(_DATA_DIR.value))
    assert dataset.owners is not None
    writers = {name: tuple(dataset.train.take(rows)) for name, rows in dataset.owners.items()}
    lines = []
    for epsilon in CLIP_NORMS:
        found = [measure(writers, dataset.test, epsilon, int(seed)) for seed in _SEEDS.value]
        recording.record("privacy", str(epsilon), found)
        cells = [f"{epsilon:g}", f"{found[0]['noise_multiplier']:.1f}"]
        for key, form in (
            ("accuracy_dropped", ".1%"),
            ("auc_dropped", ".2f"),
            ("auc_removed", ".2f"),
        ):
            values = [one[key] for one in found]
            cells.append(f"{np.mean(values):{form}} ± {np.std(values, ddof=1):{form}}")
        cells += [f"`{found[0]['ran']}`", f"{found[0].get('epsilon_after', math.inf):.1f}"]
        lines.append(f"| {' | '.join(cells)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    app.run(main)
