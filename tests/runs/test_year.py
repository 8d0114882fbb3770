import pytest

from tests import samples


@pytest.mark.slow
def test_a_year_of_weekly_requests(tmp_path):
    """Each request is followed by erasing the rows; clients join monthly; quarters end exactly."""
    data, joined = tmp_path / "data.npz", {f"c{i}": 0 for i in range(10)}
    run = samples.train(tmp_path / "run", samples.save_clients(data, joined), 2)
    forgotten = []
    for week in range(1, 53):
        if week % 4 == 0:
            joined |= {f"w{week}-{i}": week + 1 for i in range(4)}
            run.update(samples.save_clients(data, joined))
        run.train(week + 2)
        leaver = sorted(joined)[1 + 7 * week % (len(joined) - 1)]  # One founder stays.
        quarter_ends = week % 13 == 0
        if quarter_ends:
            run.forget([leaver], "retrain")
        elif week % 2:
            run.forget([leaver], "coupled")
        else:
            run.forget([leaver], "residual", guard="ogd", ogd_capacity=2)
        del joined[leaver]
        forgotten.append(leaver)
        samples.save_clients(data, joined)
        if quarter_ends:
            assert run.purge()["remains"] == []

    status, requests = run.status(), run.receipt()["requests"]
    assert status["forgotten"] == forgotten and set(status["clients"]) == set(joined)
    assert all(one["exact"] or one["made_exact_by"] for one in requests)
    assert all(one["remains"] == [] and one["purged"] for one in requests)

    # The same year, had the 52 never come.
    starts = sorted(set(joined.values()))
    assert starts[0] == 0
    founders = [name for name, start in joined.items() if start == 0]
    fresh = samples.train(tmp_path / "fresh", samples.save_clients(data, founders), 0)
    for start in starts[1:]:
        fresh.train(start)
        fresh.update(samples.save_clients(data, [c for c in joined if joined[c] <= start]))
    fresh.train(54)
    samples.assert_same_model(run, fresh)
