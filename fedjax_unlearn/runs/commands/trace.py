"""Traces some mistakes of a run's model to the clients that are to blame."""

import dataclasses
import os
import shlex
from typing import Any

import jax
import numpy as np

from fedjax_unlearn import kinds, unlearning
from fedjax_unlearn._internal import outputs
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.config import IN_MEMORY
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.unlearning import tracing


def trace(run: Session, given: Any, plot: Any) -> dict[str, Any]:
    """Reads inputs with their right labels, as training would, and ranks the clients.

    Args:
        run: The opened run.
        given: A file, or any object that `dataset` may be.
        plot: The file for a plot, or `None`.
    """
    if plot:
        outputs.require_suffix(plot, ".png", ".pdf", ".svg", flag="plot")
    encoder = run.members.encoder
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else IN_MEMORY
    task = encoder.task if "task" in encoder.own_options else None
    data = dataclasses.replace(run.config.data, dataset=name, data_dir=None, task=task)
    try:
        dataset = enrolment.load_unowned(
            run.config._replace(data=data), given, run.manifest.reading
        )
        if not isinstance(encoder, kinds.named(dataset.kind)):
            raise InputError(f"It is read as {dataset.kind}, and the run's data as {encoder.kind}.")
        encoder.require_fit(dataset, np.arange(len(dataset.train.labels)))
        inputs, labels = encoder.encode(dataset.train, dataset)
    except InputError as error:
        raise InputError(
            f"--input must be laid out like the training data, with the right labels. {error}"
        ) from error
    found = ranking(run, jax.tree.map(lambda leaf: leaf[:], inputs), labels)
    if plot:
        from fedjax_unlearn.audit import plots

        with outputs.replacing(plot) as stream:
            plots.blame(found).savefig(stream, format=plot.suffix[1:], dpi=110)
    return found


def ranking(run: Session, inputs: Any, labels: np.ndarray) -> dict[str, Any]:
    """The JSON of the `trace` command.

    Args:
        run: The opened run.
        inputs: Encoded inputs on which the model is wrong.
        labels: Their right labels.
    """
    if not tracing.has_shares(run.history) and run.manifest.history:
        enrolment.require_unaltered(run.manifest, run.population)
    found = unlearning.trace(run.federation, run.state, run.history, inputs, labels)
    words = "fedjax-unlearn", "forget", f"--workdir={run.store.folder}"
    return {
        "clients": [one._asdict() for one in found],
        "suspects": found.suspects,
        "periods": [[rounds.start + 1, rounds.stop] for rounds in found.periods],
        "command": shlex.join([*words, f"--clients={','.join(found.suspects)}"])
        if found.suspects
        else None,
    }
