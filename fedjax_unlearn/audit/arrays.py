"""`judge`: the paired audit of a model from any framework, given as arrays of its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.tasks import TASKS
from fedjax_unlearn.audit import verdict
from fedjax_unlearn.audit.metrics import Outputs
from fedjax_unlearn.audit.paired import Models
from fedjax_unlearn.audit.result import Judgement

_NEEDED = ("labels", "model", "nothing", "retrained")
# The log of a probability that has rounded to zero.
_LEAST_LOGIT = -100.0
# How far from 1 the sum of probabilities may be, in float32 and in a type or a text of few digits.
_FINE, _COARSE = 1e-5, 0.1


def judge(
    labels: ArrayLike,
    *,
    model: ArrayLike,
    nothing: ArrayLike,
    retrained: ArrayLike,
    clients: ArrayLike | None = None,
    shaken: ArrayLike | None = None,
    others: Sequence[ArrayLike] = (),
    held_out: Mapping[str, Any] | None = None,
    non_members: Mapping[str, Any] | None = None,
    backdoor: Mapping[str, Any] | None = None,
    task: str | None = None,
) -> Judgement:
    """Judges whether a model has forgotten each leaver, from outputs on their training examples.

    Outputs are `[n, classes]` logits or probabilities, or `[n]` values.

    Args:
        labels: `[n]`: each example's class as the number of its column, or its true value.
        model: The outputs of the model that is judged.
        nothing: The outputs of the unchanged model, which still holds the leavers, after as many
            rounds.
        retrained: The outputs of a retraining without the leavers, **with the same seed**.
        clients: `[n]`, the id of each example's client, compared as text. By default `leaver`.
        shaken: The outputs of the same retraining from an initialisation perturbed by 1e-5. They
            give the floor, which is training's own noise. Without them the floor is 0, and the
            verdict can only be stricter.
        others: The outputs of retrainings with other seeds. They calibrate the attack.
        held_out: Test examples, to find damage. It maps `labels`, `model`, `nothing`, `retrained`
            and, if there are any, `others` to the same arrays for the test examples.
        non_members: Likewise, for examples that are like the leavers' and that nobody trained on,
            for membership inference. It may have `clients`. By default `held_out` serves.
        backdoor: Likewise, for examples with a trigger, whose `labels` are the backdoor's target.
        task: `classification`, for `[n]` logits of the second of two classes; or `regression`.

    Examples:
        >>> stars = np.array([5, 1, 4, 2])
        >>> retrained = np.full(4, 3.0)
        >>> ours = np.array([3.1, 2.9, 4.0, 2.0])  # Bob's ratings are still there.
        >>> ids = ["Ann", "Ann", "Bob", "Bob"]
        >>> result = judge(stars, model=ours, nothing=stars, retrained=retrained, clients=ids)
        >>> result.verdict, result.per_client["Ann"]["verdict"]
        ('not_forgotten', 'forgotten')
    """
    leavers = {"labels": labels, "model": model, "nothing": nothing, "retrained": retrained}
    leavers |= {"shaken": shaken, "others": others, "clients": clients}  # type: ignore[dict-item]
    task = _task(labels, model, task)
    given = {
        "forgotten": ("", leavers),
        "held_out": ("held_out", held_out),
        "forgotten_held_out": ("non_members", non_members),
        "backdoor": ("backdoor", backdoor),
    }
    groups, owners = {}, {}
    for name, (keyword, arrays) in given.items():
        if arrays is not None:
            groups[name], ids = _group(keyword, arrays, task, len(others))
            if ids is not None:
                owners[name] = ids
    owners.setdefault("forgotten", np.full(len(groups["forgotten"].model.labels), "leaver"))
    return verdict.judge_models(groups, owners)


def _task(labels: ArrayLike, outputs: ArrayLike, named: str | None) -> str:
    """Tells classes from values by the outputs' shape, since ratings are often integers too."""
    if named is not None and named not in TASKS:
        raise InputError(f"task is {named!r}; it must be one of {name_some(TASKS)}.")
    values = _numbers("model", outputs)
    if values.ndim > 1 and values.shape[-1] > 1:
        return named or "classification"
    is_binary = np.isin(_numbers("labels", labels), (0, 1)).all()
    if named is None and is_binary and (np.abs(values - 0.5) > 1.5).any():
        raise InputError(
            "The labels are 0 and 1, and model has one output for each example, which may be a "
            'logit or a value. Pass task="classification" or task="regression".'
        )
    return named or "regression"


def _group(
    keyword: str, arrays: Mapping[str, Any], task: str, num_others: int
) -> tuple[Models, np.ndarray | None]:
    """One group's outputs, and the client of each of its examples."""

    def name(key: str) -> str:
        return f'{keyword}["{key}"]' if keyword else key

    known = {*_NEEDED, "others", "shaken", "clients"}
    if not isinstance(arrays, Mapping) or not set(_NEEDED) <= arrays.keys() <= known:
        raise InputError(f"{keyword} must be a dict of arrays with the keys {name_some(_NEEDED)}.")
    others = arrays.get("others", ())
    if len(others) != num_others:
        raise InputError(f"{name('others')} has {len(others)} models, and others has {num_others}.")
    labels = _numbers(name("labels"), arrays["labels"])
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1 or not len(labels) or not np.isfinite(labels).all():
        raise InputError(
            f"{name('labels')} has the shape {labels.shape}; it must hold one finite number for "
            "each example, with no one-hot rows, and there must be an example."
        )
    outputs_fn = _logits if task == "classification" else _values

    def outputs(key: str, array: ArrayLike) -> Outputs:
        values = _numbers(name(key), array)
        if values.ndim not in (1, 2) or len(values) != len(labels):
            raise InputError(
                f"{name(key)} has the shape {values.shape}, and there are {len(labels):,} labels. "
                "It must be [n, classes] or [n], with the examples in the same order."
            )
        values = np.where(values == -np.inf, _LEAST_LOGIT, values) if values.ndim > 1 else values
        bad = np.argwhere(~np.isfinite(values))
        if len(bad):
            raise InputError(f"{name(key)} is not finite for example {bad[0][0]}.")
        return outputs_fn(name(key), values.reshape(len(labels), -1), labels)

    shaken, ids = arrays.get("shaken"), arrays.get("clients")
    if ids is not None and np.shape(ids) != labels.shape:
        raise InputError(
            f"{name('clients')} has the shape {np.shape(ids)}; it must hold an id for each of the "
            f"{len(labels):,} examples."
        )
    model, nothing, retrained = (outputs(key, arrays[key]) for key in _NEEDED[1:])
    floor = None if shaken is None else outputs("shaken", shaken)
    models = Models(model, nothing, retrained, floor, [outputs("others", one) for one in others])
    widths = {one.values.shape[1:] for one in models.compared}
    if len(widths) > 1:
        raise InputError(
            f"The models differ in their number of outputs ({name_some(sorted(widths))}). Give "
            "each the same columns; that of a class which a model lacks is -inf."
        )
    return models, None if ids is None else np.asarray(ids)


def _numbers(name: str, array: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(array).astype(np.float64)
    except (TypeError, ValueError) as error:
        hint = " Give each class as the number of its column." * ("labels" in name)
        raise InputError(f"{name} is not an array of numbers ({error}).{hint}") from None


def _logits(name: str, values: np.ndarray, labels: np.ndarray) -> Outputs:
    if values.shape[1] == 1:
        values = np.column_stack([np.zeros_like(values), values])
    elif (values >= 0).all() and np.allclose(values.sum(1), 1, rtol=0, atol=_COARSE):
        if not np.allclose(values.sum(1), 1, rtol=0, atol=_FINE):
            # Here a zero is a small chance that was rounded away, unless its whole column is zero.
            least = values[values > 0].min() / 2
            values = np.where(values.any(0), values.clip(least), values)
            values = values / values.sum(1, keepdims=True)
        values = np.log(values.clip(np.exp(_LEAST_LOGIT)))
    wrong = labels[~np.isin(labels, np.arange(values.shape[1]))]
    if len(wrong):
        raise InputError(
            f"A label is {wrong[0]:g}, and {name} has the columns 0 to {values.shape[1] - 1}. Give "
            "each class as the number of its column."
        )
    classes = labels.astype(np.int64)
    losses = -special.log_softmax(values, axis=1)[np.arange(len(classes)), classes]
    return Outputs(values, losses, classes)


def _values(name: str, values: np.ndarray, labels: np.ndarray) -> Outputs:
    if values.shape[1] != 1:
        raise InputError(f"{name} has {values.shape[1]} columns, and a regression has one.")
    return Outputs(values[:, 0], (values[:, 0] - labels) ** 2, labels)
