"""A run takes arrays, DataFrames, modules and methods where it takes names."""

import numpy as np
import pandas as pd
import pytest

from examples.own_method import subtract_all
from fedjax_unlearn import models, unlearning
from fedjax_unlearn.runs import InputError, Run
from tests import samples

ROWS = {name: samples.rows_of(name) for name in "abcdef"}


def test_arrays_and_a_module_give_the_run_of_a_file_and_a_name(run, tmp_path, caplog):
    module = models.MLP(3, (16,))
    own = samples.train(tmp_path / "own", ROWS, 3, model=module)
    reopened = Run.open(own.workdir)
    assert "pass Run.open dataset= again" in caplog.text and reopened.status()["round"] == 3
    with pytest.raises(InputError, match=r"Run\.open\(workdir, dataset=\.\.\.\)"):
        reopened.train(6)
    with pytest.raises(InputError, match=r"Run\.open\(workdir, model=\.\.\.\)"):
        reopened.export()
    again = Run.open(own.workdir, dataset=dict(np.load(tmp_path / "data.npz")), model=module)
    again.train(6)
    samples.assert_same_model(again, run)


@pytest.mark.slow
def test_a_data_frame_is_read_as_its_file_is(tmp_path):
    x, y = samples.rows_of("a")
    frame = pd.DataFrame({"x": x[:, 0], "kind": np.where(x[:, 1] > 0, "big", None), "y": y})
    frame["who"] = np.resize(["007", "7"], len(y))
    frame.to_csv(tmp_path / "t.csv", index=False)
    columns = {"label_column": "y", "client_column": "who"}
    own, read = (
        samples.train(tmp_path / n, d, 2, **columns)
        for n, d in (("own", frame), ("read", tmp_path / "t.csv"))
    )
    assert own.status()["clients"] == ["7", "007"]
    np.testing.assert_array_equal(own.predict(frame), read.predict(tmp_path / "t.csv"))
    assert own.update(pd.concat([frame, frame.assign(who="new")]))["joined"] == ["new"]
    assert own.train(3)["round"] == 3


def test_a_method_is_its_name_with_its_flags(run):
    named = run.forget("a", "fedrecovery", fedrecovery_scale=2.0, dry_run=True)
    given = run.forget("a", unlearning.fedrecovery(scale=np.float32(2)), dry_run=True)
    assert type(given["settings"]["fedrecovery_scale"]) is float  # The ledger is JSON.
    assert all(named[key] == given[key] for key in ("method", "settings", "hash_after"))
    assert run.compare("a", [subtract_all()])["results"][1]["method"] == "custom"
    assert run.forget("a", subtract_all())["info"]["rounds_with_leavers"] == 6
    with pytest.raises(InputError, match=r"Run\.open\(workdir, method=\.\.\.\)"):
        Run.open(run.workdir).audit(strong=True, num_references=2)


def test_a_run_on_disk_is_the_federation_in_memory(run):
    model = models.as_model(models.MLP(3, (16,)), models.ModelSpec((6,), 3, "classification"))
    now = samples.trained(samples.line_federation(ROWS, model, batch_size=8), 6)
    for leaver in "ab":
        removal = unlearning.forget(*now, leaver, "coupled")
        now = removal.federation, removal.state, removal.history
        run.forget(leaver, "coupled")
    np.testing.assert_array_equal(
        run.export()["Dense_1/kernel"], now[1].params["Dense_1"]["kernel"]
    )
