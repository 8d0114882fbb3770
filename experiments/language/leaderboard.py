"""The default and `coupled` beside GradDiff, NPO and SimNPO, on TOFU's authors and distilgpt2.

    python -m experiments.language.leaderboard --tofu=full.jsonl

The training settings were chosen on other authors. Each rival's rate is chosen on the first
request, which is not reported. `auto` was tuned on other authors, and `coupled` is untuned.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from experiments import recording
from experiments.language import tofu
from fedjax_unlearn import unlearning
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.evaluation import groups
from fedjax_unlearn.evaluation.relearning import relearning
from fedjax_unlearn.evaluation.scoreboard import Scoreboard
from fedjax_unlearn.federated import Federation, History, ServerState
from fedjax_unlearn.unlearning.forget import remove
from fedjax_unlearn.unlearning.forget_set import split
from fedjax_unlearn.unlearning.methods import build

_TOFU = flags.DEFINE_string("tofu", None, "TOFU's full split, as JSON Lines.", required=True)

AUTHORS, ROWS, ROUNDS = range(42), 2, 32
OPTIONS = {"max_tokens": 32, "batch_size": 2, "client_lr": 1.0}
OPTIONS |= {"server_optimizer": "adam", "server_lr": 0.01}  # type: ignore[dict-item]
TUNING, REPORTED = ["0", "1"], ["2", "3"]
RIVALS, RATES = ("grad_diff", "npo", "simnpo"), (3e-4, 1e-3, 3e-3, 1e-2)
_TITLES = {"drop": "Doing nothing", "retrain": "Retraining"}

Trained = tuple[Federation, ServerState, History]


class Request:
    """Some authors leave, and removals are measured against their retraining."""

    def __init__(self, trained: Trained, leavers: list[str], exact: unlearning.Removal) -> None:
        self._trained, self._leavers, self._exact = trained, leavers, exact
        self._board = Scoreboard(groups.of_forget_set(split(trained[0], leavers)))

    def remove(self, method: unlearning.Method | str) -> unlearning.Removal:
        """What a method makes of the request."""
        federation, state, history = self._trained
        request = split(federation, self._leavers), state, history
        return remove(*request, build(method, {}), RemovalConfig(), rewrite=False)

    def measure(self, removal: unlearning.Removal, retained: int = 80) -> dict[str, Any]:
        """With the loss on at most so many retained examples."""
        model, nothing, goal = (
            (removal.federation, state)
            for state in (removal.state, self._trained[1], self._exact.state)
        )
        found = self._board.sampling("retained", retained).metrics(model, ["retained", "forgotten"])
        cost = removal.cost["example_gradients"] / (len(removal.federation.ids) * ROWS * ROUNDS)
        own: dict[str, Any] = {"cost": cost}
        own |= {"estimated_error": removal.estimated_error, "settings": removal.method.settings}
        return found | self._board.closeness(model, nothing, goal) | own

    def relearnt(self, removal: unlearning.Removal) -> list[float] | None:
        """The loss on half of the leavers' rows, while it fine-tunes on the others."""
        examples = self._board.group(removal.federation, "forgotten")
        return relearning((removal.federation, removal.state), *examples)


def tune(trained: Trained) -> dict[str, float]:
    """Each rival's rate: that with the least distance ratio plus loss on the retained authors."""
    request = Request(trained, TUNING, unlearning.forget(*trained, TUNING, "retrain"))
    scores: dict[str, dict[float, float]] = {name: {} for name in RIVALS}
    for name in RIVALS:
        for rate in RATES:
            found = request.measure(request.remove(getattr(unlearning, name)(lr=rate)), 24)
            scores[name][rate] = found["distance_ratio"] + found["retained_loss"]
    recording.record("language", "tuning", scores)
    return {name: min(own, key=own.__getitem__) for name, own in scores.items()}


def report(trained: Trained, rates: dict[str, float]) -> dict[str, Any]:
    """Every method on the request that nothing was chosen on."""
    exact = unlearning.forget(*trained, REPORTED, "retrain")
    request = Request(trained, REPORTED, exact)
    removals = {"drop": request.remove("drop"), "retrain": exact}
    removals["auto"] = request.remove("auto")
    removals["coupled"] = request.remove(unlearning.coupled(witnesses=2))
    removals |= {name: request.remove(getattr(unlearning, name)(lr=x)) for name, x in rates.items()}
    return {
        name: request.measure(one)
        | {"relearning": request.relearnt(one)}
        | ({"cost": 1.0} if name == "retrain" else {})
        for name, one in removals.items()
    }


def markdown(rows: dict[str, Any]) -> str:
    """The table of the manual."""
    lines = []
    for name, one in rows.items():
        cells = [_TITLES.get(name, f"`{name}`"), f"{one['forgotten_extraction_strength']:.2f}"]
        cells += [f"{one['gap_closed']:z.0%}", f"{one['distance_ratio']:.2f}"]
        cells += [f"{one['retained_loss']:.3f}", "{0:.2f} to {5:.2f}".format(*one["relearning"])]
        lines.append(f"| {' | '.join(cells)} | {one['cost']:.0%} |")
    return "\n".join(lines)


def main(_: Sequence[str]) -> None:
    federation, _encoder = tofu.federation(Path(_TOFU.value), AUTHORS, ROWS, **OPTIONS)
    trained = federation, *federation.train(federation.init(0), ROUNDS)
    recording.record("language", "leaderboard", report(trained, tune(trained)))
    print(markdown(json.loads((recording.RESULTS / "language.json").read_text())["leaderboard"]))


if __name__ == "__main__":
    app.run(main)
