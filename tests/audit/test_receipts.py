"""One person's receipt, from the request to the day on which nothing is left."""

import json

import pytest

from fedjax_unlearn.audit import receipts
from fedjax_unlearn.runs import InputError
from tests import samples

ANN, BOB = "<b>Ann</b>", "Bobby Tables"


@pytest.mark.slow
def test_it_follows_a_request_to_its_end_and_names_nobody_else(tmp_path, monkeypatch):
    def on(day):
        monkeypatch.setattr(receipts, "now", lambda: f"2026-01-{day:02}T10:00:00+00:00")

    def days():
        found = run.receipt(ANN, page := tmp_path / "ann.html")
        text = page.read_text()
        assert BOB not in text + json.dumps(found) and "<b>" not in text and "&lt;b&gt;Ann" in text
        assert found["verdict"].replace("_", " ") in text
        times = found["requests"][0]["time"], found["exact_since"], found["cleared"]
        assert all(time[:10] in text for time in times if time)
        return found["verdict"], *(time and int(time[8:10]) for time in times)

    run = samples.train(
        tmp_path / "run", samples.save_clients(tmp_path / "d.npz", [*"cdef", ANN, BOB])
    )
    on(1)
    run.forget([ANN, BOB], "drop")
    assert days() == ("not audited", 1, None, None)
    run.audit()
    run.purge()
    assert days() == ("not_forgotten", 1, None, None) and run.receipt(ANN)["audit"]["is_current"]
    assert [one["kind"] for one in run.receipt(ANN)["remains"]] == ["model"]
    on(2)
    run.forget(method="retrain")
    assert days() == ("not_forgotten", 1, 2, None) and not run.receipt(ANN)["audit"]["is_current"]
    on(3)
    run.purge()
    assert days() == ("not_forgotten", 1, 2, 3)

    # An audit that reads the rows again makes files that derive from them. Another's does not.
    run.audit()
    assert days() == ("forgotten", 1, 2, None)
    on(4)
    run.purge()
    samples.save_clients(tmp_path / "d.npz", "cdef")
    on(5)
    run.forget(["c"], "drop", audit=True)
    assert days() == ("forgotten", 1, 2, 4)
    run.purge()
    assert days() == ("forgotten", 1, 2, 4) and not list(run.workdir.glob("re*/*"))


def test_it_covers_a_client_that_lost_some_rows_and_refuses_others(run, tmp_path):
    run.forget(rows=[0, 1], method="drop", audit=True)
    found = run.receipt("a")
    assert not found["requests"][0]["whole"] and found["verdict"] == "not_forgotten"
    for arguments, cause in {
        ("b",): "still in training",
        ("z",): "in no request",
        (None, tmp_path / "r.html"): "--client",
        ("a", tmp_path / "r.pdf"): ".html",
    }.items():
        with pytest.raises(InputError, match=cause):
            run.receipt(*arguments)
