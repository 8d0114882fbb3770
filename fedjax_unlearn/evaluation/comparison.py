"""Tries removal methods side by side, and trains on after each."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import optax

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.options import RemovalConfig, take_options
from fedjax_unlearn._internal.progress import Progress, silent
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.evaluation import groups
from fedjax_unlearn.evaluation.scoreboard import Scoreboard, Trained, marks
from fedjax_unlearn.federated import Federation, History, ServerState
from fedjax_unlearn.unlearning import Method, Policy, Removal
from fedjax_unlearn.unlearning.forget import remove
from fedjax_unlearn.unlearning.forget_set import ForgetSet, Leavers, split
from fedjax_unlearn.unlearning.methods import build
from fedjax_unlearn.unlearning.protocol import KEYWORDS, check, obstacle
from fedjax_unlearn.unlearning.request import Request

DEFAULT_METHODS = ("retrain", "drop", "noise", "reset_rows", "fedrecovery", "residual", "auto")
Metrics = Mapping[str, Callable[[PyTree], Any]]


def compare(
    federation: Federation,
    state: ServerState,
    history: History,
    leavers: Leavers,
    methods: Sequence[Method | Policy | str] | None = None,
    *,
    held_out: tuple[PyTree, Any] | None = None,
    continue_rounds: int = 0,
    metrics: Metrics | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Scores the trained model, and what each method makes of it, as the `compare` command does.

    Args:
        federation: The federation that trained the model, or the federation of the last removal.
        state: The trained state.
        history: The history that came with the state.
        leavers: Who or what goes, as for `unlearning.forget`.
        methods: By default retraining, the controls, and whichever of `fedrecovery`, `residual` and
            `auto` can run. If retraining is among them, each result has its distance from
            retraining.
        held_out: Test `(inputs, labels)`, with `[n, ...]` arrays.
        continue_rounds: Rounds to train after each removal, with and without its guard.
        metrics: Your own measures by name, each a function of a model's parameters.
        **options: The noise and the guard, as for `unlearning.forget`.

    Returns:
        For each model its `method`, `stage`, `guard`, `metrics` and `params`; and for a removal its
        `cost`.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> results = compare(*samples.trained(), ["C1"], ["retrain", "drop"])
        >>> [(one["method"], one["metrics"]["distance_ratio"]) for one in results]
        [('none', 1.0), ('retrain', 0.0), ('drop', 1.0)]
    """
    config = take_options(RemovalConfig, options)
    if options:
        raise InputError(f"compare has no option {name_some(options)}.")
    if not federation.backend.holds_examples:
        raise InputError("compare scores the clients' examples, and these clients train elsewhere.")
    forget_set = split(federation, leavers)
    board = Scoreboard(groups.of_forget_set(forget_set, held_out=held_out))
    chosen = [build(one, {}) for one in methods or DEFAULT_METHODS]

    def describe(params: PyTree) -> dict[str, Any]:
        own = {name: float(metric_fn(params)) for name, metric_fn in (metrics or {}).items()}
        return {"metrics": own, "params": params}

    comparison = Comparison(forget_set, state, history, board, describe_fn=describe)
    return comparison.results(chosen, config, continue_rounds, named=bool(methods))


class Comparison:
    """Applies several methods to one request, and scores each result.

    Args:
        forget_set: What goes and what stays.
        state: The trained state.
        history: The history that came with the state.
        board: The examples to score on.
        progress: Told how far the work has come.
        describe_fn: Gives more `metrics`, and any other keys, for a result with these parameters.
    """

    def __init__(
        self,
        forget_set: ForgetSet,
        state: ServerState,
        history: History,
        board: Scoreboard,
        progress: Progress = silent,
        describe_fn: Callable[[PyTree], dict[str, Any]] = lambda params: {"metrics": {}},
    ) -> None:
        if not forget_set.ids:
            raise InputError("Name what to forget, with `clients`, `rows` or `classes`.", KEYWORDS)
        self._request = (forget_set, state, history)
        self._board = board
        self._progress = progress
        self._describe_fn = describe_fn
        self._trained: Trained = forget_set.retained, state
        self._retrained: Trained | None = None

    def results(
        self,
        methods: Sequence[Method | Policy],
        options: RemovalConfig,
        continue_rounds: int,
        named: bool,
    ) -> list[dict[str, Any]]:
        """Scores the trained model, each method's removal, and more rounds after each removal.

        Args:
            methods: The methods to compare.
            options: The noise and the guard.
            continue_rounds: Rounds to train after each removal, with and without its guard.
            named: Whether the user named the methods. If not, a method that cannot run is left out,
                and the controls do not train on.
        """
        if continue_rounds < 0:
            raise InputError(
                f"`continue_rounds` is {continue_rounds}; it must be 0 or more.",
                ["continue_rounds"],
            )
        usable = []
        for method in methods:
            request = Request(*self._request, _options_for(method, options), rewrite=False)
            if named or isinstance(method, Policy) or not obstacle(method, request):
                check(method, request)
                usable.append(method)

        removals: dict[int, Removal] = {}
        # Retraining goes first, as the measure of the others. Noise goes last, to match their size.
        for at, method in sorted(
            enumerate(usable), key=lambda x: _is_noise(x[1]) - _is_exact(x[1])
        ):
            removals[at] = self.remove(method, options, removals.values())
        pairs = [(method.name, removals[at]) for at, method in enumerate(usable)]
        results = [self.trained(), *(self.forgotten(*pair) for pair in pairs)]
        for name, removal in pairs if continue_rounds else ():
            for guard in dict.fromkeys(("none", removal.guard["kind"])):
                if named or not removal.method.is_control:
                    results.append(self.go_on(name, guard, removal, continue_rounds))
        return results

    def remove(
        self, method: Method | Policy, options: RemovalConfig, earlier: Iterable[Removal] = ()
    ) -> Removal:
        """Applies one method, without writing a new history.

        Args:
            method: The method.
            options: The noise and the guard.
            earlier: Other methods' removals. Unless the options give the noise a size, the noise
                control is as large as the largest of their corrections.
        """
        options = _options_for(method, options)
        if _is_noise(method) and options.noise_scale is None and options.epsilon is None:
            norms = [one.info["correction_norm"] for one in earlier if not one.method.exact]
            scale = max(norms, default=0) / math.sqrt(optax.tree.size(self._trained[1].params))
            options = dataclasses.replace(options, noise_scale=scale)
        removal = remove(*self._request, method, options, rewrite=False, progress=self._progress)
        if _is_exact(method):
            self._retrained = removal.federation, removal.state
        return removal

    def trained(self) -> dict[str, Any]:
        """Scores the trained model, with its curve during training."""
        curve = self._board.curve(self._trained, self._request[2])
        return self._result("none", "trained", self._trained, self._retrained) | {"curve": curve}

    def forgotten(self, name: str, removal: Removal) -> dict[str, Any]:
        """Scores the model straight after a removal.

        Args:
            name: The method's name in the result.
            removal: From `remove`.
        """
        model = removal.federation, removal.state
        result = self._result(name, "forgotten", model, self._retrained)
        for key in ("noise", "cost", "estimated_error", "why"):
            result[key] = getattr(removal, key)
        return result | {"ran": removal.method.name, "settings": dict(removal.method.settings)}

    def _train_on(self, guard: str, removal: Removal, num_rounds: int) -> Iterator[Trained]:
        """Yields the model after each further round."""
        federation, state = removal.federation, removal.state
        if guard == "none" and not removal.method.exact:
            federation = federation.replace(guards=self._trained[0].guards)
        steps = federation.rounds(state, int(state.round) + num_rounds)
        return ((federation, step.after) for step in steps)

    def go_on(self, name: str, guard: str, removal: Removal, num_rounds: int) -> dict[str, Any]:
        """Trains on after a removal, and scores the model on the way and at the end.

        Args:
            name: The method's name in the result.
            guard: The kind of the removal's guard, or `none` to train under the earlier guards
                alone.
            removal: From `remove`.
            num_rounds: The rounds to train.
        """
        model = removal.federation, removal.state
        curve = [self._board.point(model)]
        marked = marks(num_rounds)
        for done, model in enumerate(self._train_on(guard, removal, num_rounds), 1):
            self._progress(f"Continuing after {name}, guard {guard}", done, num_rounds)
            if done in marked:
                curve.append(self._board.point(model))
        return self._result(name, "continued", model, None) | {"guard": guard, "curve": curve}

    def measure(self, model: Trained, goal: Trained | None) -> dict[str, Any]:
        """A model's metrics, and its distance from a retrained model.

        Args:
            model: The federation and the state to score.
            goal: The retrained model, or `None` if there is none.
        """
        metrics = self._board.metrics(model) | {"attack_auc": self._board.attack_auc(model)}
        return metrics | self._board.closeness(model, self._trained, goal) if goal else metrics

    def _result(
        self, name: str, stage: str, model: Trained, goal: Trained | None
    ) -> dict[str, Any]:
        more = self._describe_fn(model[1].params)
        metrics = self.measure(model, goal) | more["metrics"]
        return {"method": name, "stage": stage, "guard": "none", **more, "metrics": metrics}


def _is_noise(method: Method | Policy) -> bool:
    return isinstance(method, Method) and method.is_noise


def _is_exact(method: Method | Policy) -> bool:
    return isinstance(method, Method) and method.exact


def _options_for(method: Method | Policy, options: RemovalConfig) -> RemovalConfig:
    """Retraining takes no noise or guard, and no control but the noise control takes noise."""
    if _is_exact(method):
        return RemovalConfig()
    if isinstance(method, Method) and method.is_control and not method.is_noise:
        return dataclasses.replace(options, noise_scale=None, epsilon=None, distance_bound=None)
    return options
