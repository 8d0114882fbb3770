"""Files change and leavers take their data away, and every request can still be shown served."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import cli
from fedjax_unlearn.runs import InputError, Run
from tests import samples


def save(folder, clients, **kept):
    rows = {name: tuple(part[own] for part in samples.rows_of(name)) for name, own in kept.items()}
    return samples.save_clients(folder / "data.npz", clients, changed=rows)


def test_lost_rows_are_a_request_that_ends_as_a_fresh_run_would(run, tmp_path):
    data = save(tmp_path, "abcdeg", b=slice(1, None), c=slice(None, None, -1))
    for action in (lambda: run.train(7), run.update, lambda: run.forget(["f"])):
        with pytest.raises(InputError, match="update --accept_changes"):
            action()

    done = run.update(accept_changes=True)

    assert [done[key] for key in ("changed", "left", "joined")] == [["b", "c"], ["f"], ["g"]]
    assert not run.receipt("b")["requests"][0]["whole"] and run.receipt("f")["exact_since"]
    run.train(8)
    assert run.verify()["same_bits"] and run.audit().verdict == "forgotten"
    save(tmp_path, "abcde", b=slice(1, None), c=slice(None, None, -1))
    fresh = samples.train(tmp_path / "fresh", data)
    fresh.update(save(tmp_path, "abcdeg", b=slice(1, None), c=slice(None, None, -1)))
    fresh.train(8)
    samples.assert_same_model(run, fresh)


def test_an_old_copy_brings_no_forgotten_row_back(run, tmp_path):
    size = len(samples.rows_of("a")[1])
    run.forget(rows=[3], method="drop")
    run.forget(rows=[size - 1], method="drop")
    run.update(save(tmp_path, "abcdef", a=np.delete(np.arange(size), [3, size - 1])))
    run.purge()
    before = samples.contents(run.workdir)
    with pytest.raises(InputError, match="request 1 forgot"):
        run.update(save(tmp_path, "abcdef"), accept_changes=True)
    # A row at the end may be a new one, which only the user can tell.
    with pytest.raises(InputError, match=r"has had rows forgotten.*--accept_changes"):
        run.update(save(tmp_path, "abcdef", a=np.delete(np.arange(size), 3)))
    assert samples.contents(run.workdir) == before


def test_a_synthetic_client_loses_rows_too(tmp_path):
    x, y = samples.rows_of("a")
    run = samples.train(tmp_path / "run", {"x": x, "y": y}, 1, num_clients=2)
    run.forget(rows=[0])
    run.update({"x": x[1:], "y": y[1:]})
    assert len(run.update({"x": x[2:], "y": y[2:]}, accept_changes=True)["changed"]) == 1
    assert run.purge()["remains"] == []
    assert run.verify(dataset={"x": x, "y": y})["same_bits"]


@pytest.mark.parametrize(
    "request_",
    [
        {"clients": {"b": [0, 1]}},
        {"clients": pd.DataFrame({"b": [0]})},
        {"clients": ["b"], "rows": [0]},
        {"clients": ["b"], "classes": [0]},
        {"rows": [0], "classes": [1]},
        {"rows": {0: "b"}},
        {"rows": np.arange(sum(len(samples.rows_of(c)[1]) for c in "abcdef")) % 2},
        {"rows": np.array([True, False])},
    ],
)
def test_a_request_that_could_be_read_in_two_ways_is_refused(run, request_):
    with pytest.raises(InputError, match=r"could|mask"):
        run.forget(**request_)
    assert run.status()["requests"] == 0


def test_an_id_that_is_also_a_list_of_ids_must_be_quoted(tmp_path, capsys):
    run = samples.train(tmp_path / "run", samples.save_clients(tmp_path / "d.npz", [*"abc", "a,b"]))
    command = ["forget", f"--workdir={run.workdir}", "--method=drop"]
    assert cli.main([*command, "--clients=a,b"]) == 1 and "also a list" in capsys.readouterr().err
    assert cli.main([*command, '--clients="a,b"']) == 0 and run.status()["forgotten"] == ["a,b"]


def test_a_leaver_without_rows_gets_a_reason_a_verdict_and_a_hash(run, tmp_path):
    run.train(7, keep_shares=False)
    save(tmp_path, "bcdef")
    entry = run.forget(["a"])
    assert entry["why"].endswith("are missing or have changed.")
    run.purge()
    audit = run.audit()
    assert (audit.verdict, audit.measured_on) == ("forgotten", "retained")
    assert "cannot show" in audit.reason and "nothing" not in audit.metrics
    receipt = run.receipt("a", tmp_path / "a.html")
    assert (receipt["verdict"], receipt["remains"]) == ("forgotten", [])
    assert receipt["model_hash"] == entry["hash_after"] == run.verify()["model_hash"]
    assert entry["hash_after"] in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("method", "is_purged", "verdict"),
    [
        ("drop", True, "not_forgotten"),
        ("fedrecovery", False, "not_forgotten"),
        ("residual", False, "forgotten"),
        ("residual", True, "inconclusive"),
    ],
)
@pytest.mark.slow
def test_an_approximation_is_judged_on_the_rows_that_remain(
    run, tmp_path, method, is_purged, verdict
):
    run.forget(["a"], method)
    save(tmp_path, "bcdef")
    if is_purged:
        run.purge()
    assert run.audit().verdict == verdict


def test_verify_finds_a_damaged_file_and_a_model_that_is_not_the_retraining(run, monkeypatch):
    assert run.verify()["verified"] and run.verify()["same_bits"] is None
    with monkeypatch.context() as patch:
        patch.setattr("fedjax_unlearn.unlearning.methods.baselines._shared_start", lambda *_: None)
        patch.setattr(
            "fedjax_unlearn.unlearning.methods.baselines.train_until",
            lambda federation, state, until, *_: state._replace(round=np.int32(until)),
        )
        run.forget(["a"], "retrain")
    before = samples.contents(run.workdir)
    assert cli.main(["verify", f"--workdir={run.workdir}"]) == 1
    assert run.verify()["same_bits"] is False and samples.contents(run.workdir) == before
    run.forget(method="retrain")
    assert run.verify()["verified"]
    (chunk,) = (run.workdir / "history").iterdir()
    chunk.write_bytes(chunk.read_bytes()[:-1])
    assert not run.verify()["verified"] and run.verify()["damaged"] == [f"history/{chunk.name}"]


@pytest.mark.slow
def test_neighbouring_private_runs_export_the_same_encoder(tmp_path):
    people = pd.DataFrame({"id": list("abcd"), "age": [20, 30, 40, 50.5], "ill": [0, 1] * 2})
    people["job"], public = "cook", people.drop(columns="id").assign(job=["cook", "clerk"] * 2)
    options = {"label_column": "ill", "client_column": "id", "clip_norm": 1, "noise_multiplier": 4}
    with pytest.raises(InputError, match="--public_dataset"):
        Run.create(tmp_path / "none", dataset=people, **options)
    options["public_dataset"], encoders = public, []
    with pytest.raises(InputError, match=r"does not fit --public_dataset.*'2'"):
        Run.create(tmp_path / "none", dataset=people.assign(ill=2), **options)
    for name, table in (("one", people), ("other", people.replace({50.5: 99, "cook": "pope"}))):
        Run.create(tmp_path / name, dataset=table, **options).train(1)
        run = Run.open(tmp_path / name, dataset=table)
        run.forget(["a"])
        run.export(tmp_path / f"{name}-served")
        about = json.loads((tmp_path / f"{name}-served" / "model.json").read_text())
        encoders.append(about["encoder"])
        assert run.status()["privacy"]["epsilon"] > 0 and run.verify()["same_bits"] is None
    assert encoders[0] == encoders[1]


def test_a_private_run_of_format_2_states_only_what_holds(tmp_path):
    fixture = Path(__file__).parent / "fixtures" / "format-2-private"
    run = Run.open(shutil.copytree(fixture / "run", tmp_path / "run"))
    before = run.status()["privacy"]
    assert before["epsilon"] is None and "without noise" in before["unbounded_by"][0]
    assert 1e-5 < before["delta"] < 1e-2
    run.train(3, dataset=fixture / "data.npz")
    assert run.status()["privacy"] == before
