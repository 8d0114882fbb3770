"""The leaderboard's terms: one search, seeds kept apart, one ledger, and a file to resume from."""

import functools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from experiments import recording
from experiments.leaderboard import entries, results, tables
from experiments.leaderboard.federations import SEEDS, SETTINGS, TUNING_SEEDS, Case, Setting
from experiments.leaderboard.search import BUDGET, Knob, ladder, search
from fedjax_unlearn import unlearning
from tests import samples

KNOB = Knob(ladder(1e-6, 1e5), 1)


@pytest.mark.parametrize("goal", [2e-6, 0.05, 1, 30, 5e4])
def test_the_search_tries_both_sides_of_its_best_however_far_that_is(goal):
    tried = []

    def score(settings):
        tried.append(settings)
        return abs(math.log(settings["a"] / goal)) + abs(math.log(settings["b"] / 2))

    found = search({"a": KNOB, "b": KNOB}, score)
    assert found.tries == len(tried) >= BUDGET and not found.edges
    assert found.settings["a"] == goal
    for name, best in found.settings.items():
        assert min(one[name] for one in tried) < best < max(one[name] for one in tried)


def test_the_search_names_a_knob_whose_values_ran_out_unless_nothing_lies_beyond():
    knobs = {"a": Knob((1, 2, 3), 2), "b": Knob((1, 2, 3), 2, (3,))}
    assert search(knobs, lambda one: -one["a"] - one["b"]) == ({"a": 3, "b": 3}, ["a"], 9)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The rows of a small regression, the file that holds them, and a way to go on from a file."""

    def case(folder, seed):
        held_out = samples.rows_of("z", regression=True)
        return Case(federation, [["a"], ["b"]], held_out, held_out)

    federation = samples.line_federation("abcdef")
    rows = {
        entries.RETRAIN: entries.CONTROLS[entries.RETRAIN],
        entries.NOTHING: entries.CONTROLS[entries.NOTHING],
        "half": entries.Entry(entries.retrain_otherwise, {"share": 0.5}),
        "finetune": entries.Entry(unlearning.finetune, {}, {"rounds": Knob((1, 2, 30), 1)}),
        "fedquit": entries.Entry(unlearning.fedquit),
        "brief": entries.Entry(unlearning.fedrecover, {"warmup": 5, "period": 99, "final": 0}),
        "as brief": entries.Entry(
            unlearning.fedrecover,
            {"period": 99, "final": 0},
            {"warmup": Knob((3, 5, 14), 3)},
            math.inf,
            "brief",
        ),
    }
    path = tmp_path_factory.mktemp("leaderboard") / "results.jsonl"
    run = functools.partial(results.standings, "tiny", {"tiny": Setting("Tiny", case, 4)}, Path())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(results, "entries_of", lambda setting: rows)
        patch.setattr(results, "SEEDS", SEEDS[:1])
        yield run(results.Results(path)), path, run


def test_every_row_is_charged_its_share_of_retrainings_gradients(tiny):
    board, *_ = tiny
    # The second request comes ten repair rounds after the first, at round 14.
    first, second = (sum(len(samples.rows_of(c)[1]) for c in ids) for ids in ("bcdef", "cdef"))
    rounds = board["finetune"].tuned.settings["rounds"]
    share = rounds * (first + second) / (4 * first + 14 * second)
    costs = [row.values("cost")[0] for row in list(board.values())[:4]]
    np.testing.assert_allclose(costs, [1, 0, 0.5, share], rtol=1e-3)  # Four digits are recorded.
    assert rounds < 30  # That is over the limit of cost.
    ratios = [board[name].values("distance_ratio") for name in (entries.RETRAIN, entries.NOTHING)]
    assert ratios == [0, 1]
    assert board["fedquit"].failures == 1


def test_a_row_that_is_held_to_anothers_rounds_cannot_choose_to_retrain(tiny):
    board, *_ = tiny
    assert board["as brief"].tuned.settings == {"warmup": 5}
    assert board["as brief"].values("rounds") == board["brief"].values("rounds") < 1


def test_a_reported_seed_meets_only_the_setting_that_the_other_seeds_chose(tiny):
    board, path, _ = tiny
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    tries = [(seed, settings) for _, seed, name, settings, _ in lines if name == "finetune"]
    assert {seed for seed, _ in tries[:-1]} == set(TUNING_SEEDS) - set(SEEDS)
    assert tries[-1] == (SEEDS[0], board["finetune"].tuned.settings)


def test_it_goes_on_from_a_file_that_a_kill_cut_short(tiny, tmp_path):
    board, path, run = tiny
    whole, cut = path.read_text(), tmp_path / "cut.jsonl"
    cut.write_text(whole[: whole.rindex("finetune")])
    assert run(results.Results(cut)) == board
    assert cut.read_text() == whole


def test_the_manual_has_the_recorded_figures_and_no_search_ended_at_an_edge(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "entries_of", entries.entries_of)
    monkeypatch.setattr(results, "SEEDS", SEEDS)
    recorded = results.Results(Path(shutil.copy(recording.RESULTS / "leaderboard.jsonl", tmp_path)))
    # The folder has no data, so a try that is not recorded is an error.
    boards = {name: results.standings(name, SETTINGS, tmp_path, recorded) for name in SETTINGS}
    assert not any(row.tuned.edges for board in boards.values() for row in board.values())
    page = (Path(__file__).parents[2] / "docs" / "leaderboard.md").read_text()
    assert [title for title, table in tables.measures(boards).items() if table not in page] == []
