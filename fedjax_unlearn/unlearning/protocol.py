"""What a removal method is, and which requests it can serve."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from fedjax_unlearn._internal import tasks
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.unlearning.guards import GUARDS
from fedjax_unlearn.unlearning.request import CLEANED_FOR_METHOD, REBUILDING, Request

KEYWORDS = ("method", "history", "dataset", "clients", "rows", "classes", "server_optimizer")
"""The options that a removal's errors may name."""
_LEAVES = ("corrected", "rewritten", "rebuilt", "retrained", "unchanged")
_NEEDS_ROWS = "needs the leavers' rows"
_Settings = ParamSpec("_Settings")


class Method(NamedTuple):
    """A removal method: what it needs, and what it leaves. A factory makes it from its settings.

    The method only moves the parameters. `forget` then projects the move off earlier guards, adds
    any noise, and estimates running statistics again.

    Attributes:
        remove_fn: `(state, request) -> (state, info)`. `info` holds numbers for the ledger. Its
            `example_gradients` and `messages` (vectors sent) count towards the cost, and its
            `rounds` replace the count of the calls to `train`. Its `estimated_error` is the
            method's own estimate of its distance ratio.
        guard: The guard that follows the removal by default.
        history: The stored rounds that the method needs: `none`, the `last`, those since the
            leavers `joined`, `all`, or all in `full`, with every client's update.
        needs_leavers: Whether it reads the leavers' examples.
        takes_text: Whether it works on a model of the next token.
        leaves: What becomes of the state and the history:

            - `corrected`: `forget` takes the leavers out of the stored rounds, and resets the
              server's optimizer.
            - `rewritten`: the method logs each round that it changes, and returns the server
              optimizer's state. It then works with any server optimizer, not only a linear one.
            - `rebuilt`: the method trains again from round 0, logs a history of its own, and
              returns the server optimizer's state.
            - `retrained`: likewise, and exactly. Its state is taken as it is, without any guard.
            - `unchanged`: statistics and the server's optimizer stay, as after doing nothing.
        resets_rows: Whether embedding rows that no retained client touches go back to their start.
        is_control: Whether the method is only a baseline for other methods, and learns nothing from
            data.
        is_noise: Whether it is the control that only adds noise. `evaluation.compare` makes that
            noise as large as the other methods' corrections, and gives the other controls none.
        is_ordinary: Whether it asks only ordinary rounds of the retained clients, so that it can
            follow the stored rounds of clients that train elsewhere, and under any aggregator. It
            trains again each round in which another client takes a leaver's slot.
        asks_nobody: Whether it reads only the history, and neither trains a client nor reads one.
        name: The method's name in the ledger.
        settings: The method's settings in the ledger, by flag.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> def halve(state, request):
        ...     return state._replace(params=state.params / 2), {}
        >>> samples.report(samples.forget_c1(Method(halve)))
        C1's loss: 1.11 -> 0.88 (retrained: 2.06)
    """

    remove_fn: Callable[[ServerState, Request], tuple[ServerState, dict[str, float]]]
    guard: str = "none"
    history: str = "none"
    needs_leavers: bool = False
    takes_text: bool = True
    leaves: str = "corrected"
    resets_rows: bool = False
    is_control: bool = False
    is_noise: bool = False
    is_ordinary: bool = False
    asks_nobody: bool = False
    name: str = "custom"
    settings: Mapping[str, Any] = {}

    @property
    def exact(self) -> bool:
        """Whether the result is that of a run which never had the leavers."""
        return self.leaves == "retrained"

    @property
    def rebuilds(self) -> bool:
        """Whether it replaces the whole history."""
        return self.leaves in REBUILDING

    def __hash__(self) -> int:
        return hash(self[:-1])


class Policy(NamedTuple):
    """Picks methods for a request, one after another, until it accepts a result.

    Attributes:
        choose_fn: `(request, tried) -> (method, why)`, or `None` to keep the last of the
            `(method, info)` pairs that were tried.
        name: The policy's name in results.
        settings: The arguments of the policy's factory, by flag.

    Examples:
        >>> from fedjax_unlearn.unlearning import coupled, retrain, samples
        >>> def cautious(request, tried):
        ...     if not tried:
        ...         return coupled(), "It is cheap."
        ...     _, info = tried[-1]
        ...     return (retrain(), "It was unsure.") if info.get("estimated_error") else None
        >>> removal = samples.forget_c1(Policy(cautious))
        >>> removal.method.name, removal.why
        ('retrain', 'It was unsure.')
    """

    choose_fn: Callable[[Request, Sequence[tuple[Method, Any]]], tuple[Method, str] | None]
    name: str = "custom"
    settings: Mapping[str, Any] = {}

    def __hash__(self) -> int:
        return hash(self[:-1])


_Made = TypeVar("_Made", Method, Policy)


def factory(make_fn: Callable[_Settings, _Made]) -> Callable[_Settings, _Made]:
    """Decorates a factory, so that its methods carry its name, and its arguments as settings.

    Args:
        make_fn: Returns a `Method` or a `Policy`.
    """

    @functools.wraps(make_fn)
    def make(*args: _Settings.args, **kwargs: _Settings.kwargs) -> _Made:
        bound = inspect.signature(make_fn).bind(*args, **kwargs)
        bound.apply_defaults()
        # A NumPy scalar would round differently from the Python number that the ledger replays.
        for key, value in bound.arguments.items():
            if isinstance(value, np.generic):
                bound.arguments[key] = value.item()
        method = make_fn(*bound.args, **bound.kwargs)
        name = make_fn.__name__ if method.name == "custom" else method.name
        settings = {f"{name}_{key}": value for key, value in bound.arguments.items()}
        return method._replace(name=name, settings=settings)

    return make


def check(method: Method | Policy, request: Request) -> None:
    """Raises `InputError`, before any work is done, if a method cannot serve a request.

    Args:
        method: The method. A policy's choices are checked as it makes them.
        request: The request, with its options.
    """
    is_exact = isinstance(method, Method) and method.exact
    if not request.forget_set.ids and not (is_exact and request.history.requests):
        raise InputError("Name what to forget, with `clients`, `rows` or `classes`.", KEYWORDS)
    if isinstance(method, Policy):
        return
    if method.leaves not in _LEAVES:
        raise InputError(f"The method leaves {method.leaves!r}. Use one of {name_some(_LEAVES)}.")
    if method.guard not in GUARDS:
        raise InputError(f"The method's guard is {method.guard!r}. Use one of {name_some(GUARDS)}.")
    cause = obstacle(method, request)
    if cause:
        way_out = "Leave them out" if method.exact else "`method=retrain` always works"
        if cause.startswith(_NEEDS_ROWS):
            way_out = f"Point `dataset` at a copy that has them; or {way_out}"
        raise InputError(f"`method={method.name}` {cause}. {way_out}.", KEYWORDS)


def obstacle(method: Method, request: Request) -> str | None:
    """Why a method cannot serve a request, or `None` if it can.

    Args:
        method: The method.
        request: The request, with its options.

    Returns:
        The rest of a sentence that starts with the method's name. It states a fact and gives no
        advice, since the ledger keeps it as the reason for a retraining.
    """
    federation = request.forget_set.retained
    if method.exact:
        return "is exact, and takes no noise or guard" if request.options.alters_the_model else None
    if not method.takes_text and federation.model.loss_fn is tasks.next_token_loss:
        return "needs one prediction for each example, and this is text"
    if method.rebuilds and federation.recipe.noise_multiplier:
        return "would train the model again without the noise of private training"
    is_plain = federation.recipe.is_plain and federation.backend.holds_examples
    if (request.options.guard or method.guard) == "fedosd" and not is_plain:
        return "with `guard=fedosd` needs the weighted mean of clients that train here"
    return _history_obstacle(method, request) or _examples_obstacle(method, request)


def _history_obstacle(method: Method, request: Request) -> str | None:
    """Why the method cannot follow the stored rounds."""
    if method.history == "none":
        return None
    forget_set = request.forget_set
    history = request.history
    recipe = forget_set.retained.recipe
    if recipe.scaffold:
        return "would need the past control variates of SCAFFOLD, which no history keeps"
    if recipe.aggregator is not None and not method.is_ordinary:
        return "follows the stored rounds under the weighted mean, and this is another aggregator"
    if recipe.aggregator is not None and not (request.replay.shares or request.fills_slots):
        return "needs the leavers' shares under this aggregator, and the history lacks them"
    if not (forget_set.retained.backend.holds_examples or method.is_ordinary or method.asks_nobody):
        return "needs more than ordinary rounds of the clients, which train elsewhere"
    if history.kind == "none" or (method.history == "full" and history.kind != "full"):
        needed = "`history=full`" if method.history == "full" else "history"
        return f"needs {needed}, and this model was trained with `history={history.kind}`"
    joined = forget_set.joined
    first = {"last": max(joined, history.stop - 1), "joined": joined}.get(method.history, 0)
    rewrites = method.leaves == "rewritten"
    if rewrites and jax.tree.leaves(request.state.opt_state):
        first = 0  # The server optimizer's state is built again from all the aggregates.
    if first < history.start:
        return f"needs rounds {first + 1} to {history.start}, which were purged or not kept"
    if not rewrites and not request.training.server_is_linear:
        return "cannot undo rounds of this `server_optimizer`, whose steps are not linear"
    if method.rebuilds and forget_set.sources is not None:
        return "removes whole clients, not `rows` or `classes`"
    return None


def _examples_obstacle(method: Method, request: Request) -> str | None:
    """Why the leavers' examples, which the method or its guard needs, are not at hand."""
    forget_set = request.forget_set
    federation = forget_set.retained
    guard = request.options.guard or method.guard
    needs_rows = method.needs_leavers or guard in ("ogd", "penalty")
    # Shares are means over rounds, which do not give the exact residuals that other methods need.
    # Clients that train elsewhere have nothing better.
    takes_shares = method.leaves == "rewritten" or method.history == "none"
    takes_shares |= not federation.backend.holds_examples
    is_replayed = request.history.kind == "replay" and not (takes_shares and request.replay.shares)
    is_replayed &= federation.recipe.is_plain and not (method.is_ordinary and request.fills_slots)
    replays = is_replayed and method.history != "none" and not method.rebuilds
    if forget_set.trained is None and (needs_rows or replays or forget_set.sources is not None):
        whose = name_some(forget_set.ids)
        return f"{_NEEDS_ROWS}, and those of {whose} are missing or have changed"
    if not federation.backend.holds_examples:
        if needs_rows:
            return "needs the leavers' examples, and the clients train elsewhere"
        if replays or (is_replayed and request.rewrite and method.leaves in CLEANED_FOR_METHOD):
            return (
                "would ask the leavers, who train elsewhere, to repeat their rounds, since "
                "the history has neither their updates nor their shares"
            )
    if method.needs_leavers and forget_set.examples is None:
        return "needs training examples, and those rows were held out"
    return None
