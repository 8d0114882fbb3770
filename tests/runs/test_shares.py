"""Shares in a run's folder: a leaver whose rows are gone, purges in between, and receipts."""

import numpy as np
import pytest

from fedjax_unlearn._internal import hashing
from fedjax_unlearn.runs import InputError, Run
from fedjax_unlearn.runs.clients import enrolment
from tests import samples

CLIENTS = "abcdefgh"


def save(folder, clients):
    """Client a has its labels shifted. The inputs' scale is fitted to the clients."""
    x, y = samples.rows_of("a")
    changed = {"a": (x, (y + 1) % 3)} if "a" in clients else {}
    return samples.save_clients(folder / "data.npz", clients, changed=changed)


def owners(run):
    """The hashes of the clients that have a share in any file."""
    found = set()
    for path in (run.workdir / "shares").iterdir():
        with np.load(path) as arrays:
            found.update(arrays["cohort"].tolist())
    return found


def kinds(items):
    return [item["kind"] for item in items]


@pytest.mark.slow
def test_two_clients_take_their_rows_away_and_neither_request_retrains(tmp_path):
    run = samples.train(tmp_path / "run", save(tmp_path, CLIENTS), 60)
    x = np.concatenate([samples.rows_of(name)[0] for name in "ab"])
    nothing = run.predict(x)
    for rest in (CLIENTS[1:], CLIENTS[2:]):
        leaver = CLIENTS[-len(rest) - 1]
        data = save(tmp_path, rest)
        entry = run.forget([leaver])
        assert entry["method"] == "secant" and entry["cost"]["rounds"] <= 18
        assert owners(run) == {hashing.hash_of(name) for name in rest}
        assert run.audit().per_client[leaver]["verdict"] == "forgotten"
        assert kinds(run.purge(keep_history=True)["remains"]) == ["model", "history", "shares"]
        assert kinds(run.receipt(leaver)["remains"]) == ["model", "history", "shares"]
        run.train(run.status()["round"] + 2)
    goal = samples.train(tmp_path / "fresh", data, 64).predict(x)
    assert np.linalg.norm(run.predict(x) - goal) < 0.2 * np.linalg.norm(nothing - goal)

    assert run.verify()["verified"]
    assert kinds(run.purge()["remains"]) == ["model"] and not owners(run)
    assert run.forget(["c"])["exact"] and len(owners(run)) == 5


@pytest.mark.slow
def test_a_retraining_that_is_adopted_from_an_audit_brings_its_shares(tmp_path):
    run = samples.train(tmp_path / "run", save(tmp_path, CLIENTS), 30)
    run.forget(["a"], "drop")
    run.audit()
    assert run.forget(method="retrain")["info"]["adopted"]
    assert "shares" not in kinds(run.receipt("a")["remains"])
    run.purge()
    save(tmp_path, CLIENTS[2:])
    assert run.forget(["b"])["method"] == "secant"


def test_a_damaged_share_is_named_and_can_be_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(enrolment, "READING", 2)  # A later reading needs format 3 by itself.
    run = samples.train(tmp_path / "run", save(tmp_path, "abcd"), 6)
    for path in (run.workdir / "shares").iterdir():
        path.write_bytes(b"")
    with pytest.raises(InputError, match="holds the shares of rounds"):
        run.train(7)
    run.train(7, keep_shares=False)
    assert not owners(run) and run.status()["format"] == 2


def test_shares_that_cannot_be_kept_are_refused_before_the_folder_is_made(tmp_path):
    with pytest.raises(InputError, match="--keep_shares goes with --history=replay"):
        Run.create(tmp_path / "run", dataset=save(tmp_path, "ab"), history="none", keep_shares=True)
    assert not (tmp_path / "run").exists()
