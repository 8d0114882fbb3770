"""Nothing that a user typed, and nothing that went wrong, is passed over in silence."""

import json

import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import cli
from fedjax_unlearn._internal import limits

TRAIN = "train --workdir=w --dataset=t.csv --client_column=shop --label_column=y --model=linear"
SHOPS = ["Smith, Jo", "B", "C", "D\x1b[2J", "E"]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command beside `t.csv`, in which `y` is twice `x`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    x = np.arange(100) % 7
    table = {"shop": np.repeat(SHOPS, 20), "x\x1b[8m": x, "y": 2 * x + 0.5, "rare": x * 0}
    table["rare"][[3, 44]] = 1
    pd.DataFrame(table).to_csv("t.csv", index=False)

    def command(line, *more, status=0):
        assert cli.main([*line.split(), *more]) == status
        return capsys.readouterr()

    return command


def test_lists_of_ids_add_up_and_an_id_may_hold_a_comma(command):
    command(f"{TRAIN} --rounds=1")
    done = command("forget --workdir=w --clients=B,C --method=drop --json", "--clients=Smith, Jo")
    assert json.loads(done.out)["clients"] == ["B", "C", "Smith, Jo"]


def test_control_characters_are_shown_as_escapes_and_kept_in_json(command):
    shown = [
        *command(f"{TRAIN} --rounds=1"),
        command("forget --workdir=w --clients=Z", status=1).err,
    ]
    assert not any("\x1b" in text for text in shown)
    assert all("\\x1b[" in text for text in shown)
    assert SHOPS[3] in json.loads(command("status --workdir=w --json").out)["clients"]


def test_flags_without_effect_are_named(command):
    said = command(f"{TRAIN} --rounds=2 --rounds=0 --hidden=3 --server_momentum=0.5").err
    assert "--rounds is given more than once" in said
    assert "--hidden has no effect" in said and "--server_momentum has no effect" in said


def test_a_run_that_blows_up_stops_and_leaves_its_folder_free(command):
    said = command(f"{TRAIN} --rounds=8 --client_lr=3", status=1).err
    assert "diverged" in said and "loss is" in said and "--client_lr" in said
    scores = json.loads(command(f"{TRAIN} --rounds=20 --json").out)["metrics"]["retained"]
    assert scores["trivial_rmse"] == pytest.approx(np.std(2 * (np.arange(100) % 7)))
    assert scores["rmse"] < scores["trivial_rmse"] / 2


def test_an_accuracy_stands_beside_that_of_the_commonest_class(command):
    done = command(TRAIN.replace("=y", "=rare"), "--rounds=10")
    assert "commonest class" in done.out and "98.0%" in done.out
    assert "no better than always predicting the commonest class (98.0%)" in done.err


@pytest.mark.parametrize(
    "flag",
    ["--hidden=100000,100000", "--batch_size=1000000000", "--rounds_per_dispatch=1000000000"],
)
def test_what_cannot_fit_is_refused_before_a_folder_is_made(command, flag, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "memory", lambda: 8 * 10**9)
    said = command(TRAIN.replace("linear", "mlp"), flag, status=1).err
    assert "the limit here is 8.0 GB" in said and flag.partition("=")[0] in said
    assert not (tmp_path / "w").exists()
