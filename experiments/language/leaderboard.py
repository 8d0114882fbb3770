"""The default beside GradDiff, NPO and SimNPO, on TOFU's authors and distilgpt2.

    python -m experiments.language.leaderboard --tofu=full.jsonl

The training settings were chosen on other authors. Each rival's rate is chosen on the first
request, which is not reported. The default was tuned on that request and three more.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from experiments import recording
from experiments.language import tofu
from experiments.leaderboard import search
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
TUNING, REPORTED = ["0", "1"], ["6", "7"]
FURTHER = [["10", "11"], ["12", "13"], ["14", "15"]]
# Each rival runs for its published ten epochs, and for about half of retraining's gradients. The
# last figure is the rate that its search starts from. A long, unbounded ascent needs a low one.
RIVALS = [(name, 10, 5e-4) for name in ("grad_diff", "npo", "simnpo")]
RIVALS += [("grad_diff", 150, 5e-5), ("npo", 150, 5e-4), ("simnpo", 150, 5e-4)]
_RATES, _FEWEST_TRIES = search.ladder(1e-6, 0.05)[::2], 3

Trained = tuple[Federation, ServerState, History]


class Request:
    """Some authors leave, and removals are measured against their retraining."""

    def __init__(self, trained: Trained, leavers: list[str]) -> None:
        self._trained, self._leavers = trained, leavers
        self.exact = self.remove("retrain")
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
            for state in (removal.state, self._trained[1], self.exact.state)
        )
        found = self._board.sampling("retained", retained).metrics(model, ["retained", "forgotten"])
        cost = removal.cost["example_gradients"] / (len(removal.federation.ids) * ROWS * ROUNDS)
        own = {"cost": cost, "method": removal.method.name, "settings": removal.method.settings}
        return found | self._board.closeness(model, nothing, goal) | own

    def relearnt(self, removal: unlearning.Removal) -> list[float] | None:
        """The loss on half of the leavers' rows, while it fine-tunes on the others."""
        examples = self._board.group(removal.federation, "forgotten")
        return relearning((removal.federation, removal.state), *examples)


def tune(request: Request, name: str, epochs: int, rate: float) -> unlearning.Method:
    """A rival at the rate with the least distance ratio plus loss on the retained authors."""
    scores = {}

    def rival(settings: search.Settings) -> unlearning.Method:
        return getattr(unlearning, name)(epochs=epochs, **settings)

    def score(settings: search.Settings) -> float:
        found = request.measure(request.remove(rival(settings)), 24)
        scores[settings["lr"]] = found["distance_ratio"] + found["retained_loss"]
        return scores[settings["lr"]]

    best = search.search({"lr": search.Knob(_RATES, rate)}, score, _FEWEST_TRIES)
    recording.record("language", f"tuning {name}, {epochs} epochs", scores)
    return rival(best.settings)


def report(request: Request, rivals: Sequence[unlearning.Method]) -> list[dict[str, Any]]:
    """Every method on the request that nothing was chosen on."""
    removals = [request.remove("drop"), request.exact, request.remove("auto")]
    removals += map(request.remove, rivals)
    return [request.measure(one) | {"relearning": request.relearnt(one)} for one in removals]


def further(trained: Trained, leavers: list[str]) -> list[dict[str, Any]]:
    """Doing nothing, retraining and the default on one more such request."""
    request = Request(trained, leavers)
    rows = list(
        map(request.measure, (request.remove("drop"), request.exact, request.remove("auto")))
    )
    recording.record("language", f"authors {' and '.join(leavers)}", rows)
    return rows


def markdown(rows: Sequence[dict[str, Any]]) -> str:
    """The table of the manual."""
    lines = []
    for one, title in itertools.zip_longest(rows, ["Doing nothing", "Retraining", "The default"]):
        name, settings = one["method"], one["settings"]
        title = title or f"`{name}`, {settings[f'{name}_epochs']} epochs"
        cells = [title, f"{one['forgotten_extraction_strength']:.2f}"]
        cells += [f"{one['gap_closed']:z.0%}", f"{one['distance_ratio']:.2f}"]
        cells += [f"{one['retained_loss']:.3f}", "{0:.2f} to {5:.2f}".format(*one["relearning"])]
        lines.append(f"| {' | '.join(cells)} | {one['cost']:.0%} |")
    return "\n".join(lines)


def by_request(requests: Sequence[Sequence[dict[str, Any]]]) -> str:
    """The manual's second table, from each request's doing nothing, retraining and default."""
    lines = []
    for number, (nothing, exact, own) in enumerate(requests, 1):
        cells = [str(number), f"`{own['method']}`"]
        cells += [f"{one['forgotten_extraction_strength']:.2f}" for one in (own, exact)]
        cells += [f"{one['retained_loss']:.3f}" for one in (own, exact, nothing)]
        cells += [f"{own['gap_closed']:z.0%}", f"{own['distance_ratio']:.2f}"]
        lines.append(f"| {' | '.join(cells)} | {own['cost']:.0%} |")
    return "\n".join(lines)


def main(_: Sequence[str]) -> None:
    federation, _encoder = tofu.federation(Path(_TOFU.value), AUTHORS, ROWS, **OPTIONS)
    trained = federation, *federation.train(federation.init(0), ROUNDS)
    tuning = Request(trained, TUNING)
    rivals = [tune(tuning, *rival) for rival in RIVALS]
    rows = report(Request(trained, REPORTED), rivals)
    recording.record("language", "leaderboard", rows)
    print(markdown(rows))
    print(by_request([rows[:3], *(further(trained, leavers) for leavers in FURTHER)]))


if __name__ == "__main__":
    app.run(main)
