"""`forget`: the way of one request, from the leavers' ids to the new state.

| Step | File |
|---|---|
| Split the federation into what stays and what goes | `forget_set.py` |
| Gather what a method may use, and open the new history | `request.py` |
| Refuse a method that cannot serve the request | `protocol.py` |
| Choose a method, and move the parameters | `methods/` |
| Add the noise and the guard, and close the new history | `removal.py` |
"""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.options import RemovalConfig, take_options
from fedjax_unlearn._internal.progress import Progress, silent
from fedjax_unlearn.federated import Federation, History, ServerState
from fedjax_unlearn.federated.federation import Step
from fedjax_unlearn.unlearning import methods
from fedjax_unlearn.unlearning.forget_set import ForgetSet, Leavers, split
from fedjax_unlearn.unlearning.protocol import Method, Policy, check
from fedjax_unlearn.unlearning.removal import Attempt, Removal, finish
from fedjax_unlearn.unlearning.request import Request


def forget(
    federation: Federation,
    state: ServerState,
    history: History,
    leavers: Leavers,
    method: Method | Policy | str = "auto",
    **options: Any,
) -> Removal:
    """Removes clients, or some of their examples, from a trained model. No argument is changed.

    Args:
        federation: The federation that trained the model, or the federation of the last removal.
            It may lack the leavers, if their examples are gone.
        state: The trained state.
        history: The history that came with the state.
        leavers: Clients' ids; or `{id: examples}`, with the positions or the `[n]` mask of the
            examples that go.
        method: A `Method`, a `Policy`, or the name of a built-in method.
        **options: The guard: `guard`, `guard_rounds`, `ogd_variant`, `ogd_capacity` and
            `penalty_delta`. The noise: `noise_scale`, or `epsilon` with `beta` and
            `distance_bound`; and `noise_seed`. They are the flags of the `forget` command.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> federation, state, history = samples.trained()
        >>> removal = forget(federation, state, history, ["C1"])
        >>> removal.method.name, "C1" in removal.federation.ids
        ('retrain', False)
        >>> state, history = removal.federation.train(removal.state, 2, removal.history)
    """
    config = take_options(RemovalConfig, options)
    if options:
        raise InputError(f"forget has no option {name_some(options)}.")
    forget_set = split(federation, leavers, history.lineage or state.lineage)
    removal = remove(forget_set, state, history, methods.build(method, {}), config)
    if federation.recipe.noise_multiplier and removal.reads_data:
        text = f"{removal.method.name} reads data without noise, so ε is now infinite."
        warnings.warn(text, stacklevel=2)
    return removal


def remove(
    forget_set: ForgetSet,
    state: ServerState,
    history: History,
    method: Method | Policy,
    options: RemovalConfig,
    *,
    rewrite: bool = True,
    progress: Progress = silent,
    on_step: Callable[[Step], None] = lambda step: None,
) -> Removal:
    """`forget`, for a federation that is already split.

    Args:
        forget_set: What goes and what stays.
        state: The trained state.
        history: The history that came with the state.
        method: What moves the parameters, or a policy that chooses among methods.
        options: The noise and the guard.
        rewrite: Whether to write the new history. If not, `Removal.history` is of no use.
        progress: Told how far the replay or the retraining has come.
        on_step: Told of each round of a retraining.
    """
    started = time.perf_counter()
    new_request = functools.partial(
        Request,
        forget_set,
        state,
        history,
        options,
        rewrite=rewrite,
        progress=progress,
        on_step=on_step,
    )
    request = new_request()
    check(method, request)
    if isinstance(method, Method):
        return finish([_attempt(method, new_request(leaves=method.leaves))], None, started)

    attempts: list[Attempt] = []
    choice = method.choose_fn(request, [])
    if choice is None:
        raise InputError(f"The policy {method.name} chose no method. Its first call must give one.")
    while choice is not None:
        chosen, why = choice
        check(chosen, request)
        attempts.append(_attempt(chosen, new_request(leaves=chosen.leaves)))
        choice = method.choose_fn(request, [(one.method, one.info) for one in attempts])
    return finish(attempts, why, started)


def _attempt(method: Method, request: Request) -> Attempt:
    """Has a method move the parameters."""
    moved, info = method.remove_fn(request.state._replace(selectors=None), request)
    numbers = {key: np.asarray(value).item() for key, value in info.items()}
    return Attempt(method, request, moved, numbers)
