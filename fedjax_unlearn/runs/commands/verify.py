"""Checks a run's files against its manifest, and an exact removal against a fresh training."""

from typing import Any

from fedjax_unlearn._internal import hosts, trees
from fedjax_unlearn.federated.federation import Step, first_state, train_until
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints, ledger
from fedjax_unlearn.runs.storage.manifest import Manifest


def verify(run: Session) -> dict[str, Any]:
    """The JSON of the `verify` command. It uses no stored reference, and writes nothing."""
    manifest = run.manifest
    files = list(manifest.files())
    damaged = [file.path for file in files if not run.store.is_sound(file)]
    result = {"files": len(files), "damaged": damaged, "same_bits": None, "model_hash": None}
    if damaged:
        reason = "Some files are missing or have changed. Restore them from a copy."
        return {"verified": False, "reason": reason} | result
    state = run.state
    result["model_hash"] = checkpoints.model_hash(state.params, state.stats)
    obstacle = _why_not_again(manifest)
    if obstacle:
        reason = f"The files are as they were written. Nothing was trained again: {obstacle}."
        return {"verified": True, "reason": reason} | result

    def report(step: Step) -> None:
        run.progress("Training again", int(step.after.round), manifest.round)

    enrolment.require_unaltered(manifest, run.population)
    fresh = run.setup.fit(manifest.roster)
    start = first_state(fresh.federation, run.config.training_seed)
    again = train_until(fresh.federation, start, manifest.round, report)
    is_same = fresh.encoder == run.members.encoder and trees.same_bits(again[:3], state[:3])
    if is_same:
        reason = "A fresh training without the leavers gives this model, bit for bit."
    elif any(one != hosts.describe_machine() for one in manifest.machines):
        theirs = "; ".join(map(hosts.machine_in_words, manifest.machines))
        reason = f"A fresh training here gives other bits. Repeat it as the run was made: {theirs}."
    else:
        reason = "A fresh training without the leavers gives another model."
    return {"verified": is_same, "reason": reason} | result | {"same_bits": is_same}


def _why_not_again(manifest: Manifest) -> str | None:
    if not manifest.ledger:
        return "nobody has been forgotten"
    if ledger.approximate_requests(manifest):
        return 'the last removal is approximate, which "audit" judges'
    if manifest.config.train.noise_multiplier:
        return "private training draws its noise afresh"
    if not ledger.repeats(manifest.ledger[-1]):
        return "the run's devices do not repeat their bits"
    return None
