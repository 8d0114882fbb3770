"""A run knows what trained it, and `selftest` notices a machine that breaks a promise."""

import itertools
import json
import os

import jax
import numpy as np
import optax
import pytest

from fedjax_unlearn import cli, ogd
from fedjax_unlearn._internal import hosts
from fedjax_unlearn.cli import process
from fedjax_unlearn.federated import Federation
from fedjax_unlearn.runs import InputError
from fedjax_unlearn.runs.storage import checkpoints

GPU = {"platform": "gpu", "device_kind": "Some GPU", "repeats": False}


def pretend(monkeypatch, facts):
    found = hosts.describe_machine() | facts
    monkeypatch.setattr(hosts, "describe_machine", lambda: found)


def test_gpus_are_asked_to_repeat_unless_the_user_has_said(monkeypatch):
    gpu = type("Device", (), {"platform": "gpu", "device_kind": "Some GPU"})
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    for own, expected in (("", True), ("--xla_gpu_deterministic_ops=false", False)):
        monkeypatch.setenv("XLA_FLAGS", own)
        assert not hosts.describe_machine()["repeats"]
        process.ask_for_determinism()
        assert hosts.describe_machine()["repeats"] == expected and own in os.environ["XLA_FLAGS"]


def test_a_receipt_says_exact_only_where_bits_repeat(run, monkeypatch, capsys):
    assert [one["versions"]["jax"] for one in run.status()["machines"]] == [jax.__version__]
    pretend(monkeypatch, GPU)
    run.train(7)
    assert [one["platform"] for one in run.status()["machines"]] == ["cpu", "gpu"]
    run.forget(["a"], "retrain")
    assert len(run.status()["machines"]) == 1 and not run.receipt("a")["repeats"]
    for flags in ([], ["--client=a"]):
        cli.main(["receipt", f"--workdir={run.workdir}", *flags])
        text = capsys.readouterr().out
        assert "a retraining" in text and "exact" not in text


def test_replay_on_other_hardware_states_its_error_and_goes_on_if_that_is_small(run, monkeypatch):
    def forget(gain):
        def coarse(*args, **keywords):
            found = usual(*args, **keywords)
            parts = [(sums, own._replace(norms=gain * own.norms)) for sums, own in found.parts]
            return found._replace(parts=parts)

        monkeypatch.setattr(Federation, "start_cohort", coarse)
        return run.forget(["a"], "fedrecovery", guard="none", dry_run=True)["info"]

    usual = Federation.start_cohort
    with pytest.raises(InputError, match="Replay gives"):
        forget(1.05)
    pretend(monkeypatch, GPU)
    assert forget(1.05)["replay_error"] == pytest.approx(0.05, abs=1e-4)
    with pytest.raises(InputError, match="hardware"):
        forget(1.5)


def _drifting(usual):
    calls = itertools.count()

    def init(self, seed):
        state = usual(self, seed)
        drift = 1e-6 * (next(calls) == 1)
        return state._replace(params=jax.tree.map(lambda x: x + drift, state.params))

    return init


def _coarse(usual):
    def project(capacity):
        tx = usual(capacity)

        def update(updates, state):
            narrow = jax.tree.map(lambda x: x.astype("bfloat16").astype("f4"), state.basis)
            return tx.update(updates, state._replace(basis=narrow))

        return optax.GradientTransformation(tx.init, update)

    return project


def _lossy(usual):
    return lambda *args: ({k: np.float16(x) for k, x in usual(*args)[0].items()}, {})


FAULTS = {
    "round_repeats": (Federation, "init", _drifting),
    "retraining_is_exact": (Federation, "without", lambda usual: lambda self, ids: self),
    "replay_matches": (
        Federation,
        "start_cohort",
        lambda usual: (
            lambda self, state, *a, **k: usual(self, state._replace(seed=state.seed + 1), *a, **k)
        ),
    ),
    "ogd_is_orthogonal": (ogd, "project", _coarse),
    "checkpoint_survives": (checkpoints, "load", _lossy),
}


@pytest.mark.parametrize(
    "failing", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in FAULTS)]
)
@pytest.mark.slow
def test_selftest_fails_on_just_the_planted_fault(failing, monkeypatch, capsys, tmp_path):
    if failing:
        owner, name, plant = FAULTS[failing]
        monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    assert cli.main(["selftest", f"--workdir={tmp_path}", "--json"]) == bool(failing)
    found = json.loads(capsys.readouterr().out)
    assert found["checks"] == {name: name != failing for name in FAULTS}
    assert len(found["devices"]) == jax.device_count() and not list(tmp_path.iterdir())
