"""A recorder around a plain NumPy loop, against that loop's own retraining."""

import collections
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import bridge, cli, unlearning
from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.bridge import folder as folders
from tests import samples


@pytest.fixture(scope="module")
def _recorded(new_loop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    return folder, new_loop().run(100, bridge.Recorder(folder))


@pytest.fixture
def recorded(_recorded, new_loop, tmp_path):
    """A loop, a recorder of its 100 rounds in `tmp_path/history`, and the trained model."""
    return (
        new_loop(),
        bridge.Recorder(shutil.copytree(_recorded[0], tmp_path / "history")),
        _recorded[1],
    )


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def contents(folder):
    return {k: v for k, v in samples.contents(folder).items() if k.suffix != ".lock"}


def test_a_removal_is_near_retraining_in_few_rounds_and_never_calls_the_leaver(recorded, tmp_path):
    loop, recorder, trained = recorded
    removal = recorder.forget(["C3"], loop.train)
    assert (removal.method.name, removal.paired) == ("secant", True)
    assert removal.cost.rounds == removal.cost["rounds"] == len(loop.calls) / 9 == 21
    assert "C3" not in dict(loop.calls)
    goal = loop.run(100, without=["C3"])
    assert loop.ratio(removal.params, trained, goal) < min(removal.estimated_error, 0.08)
    assert {k: v.dtype for k, v in removal.params.items()} == {k: v.dtype for k, v in goal.items()}
    assert abs(removal.params["steps"] - goal["steps"]) < 0.2 * goal["steps"]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    gone = hashing.hash_of("C3")
    assert str(gone).encode() not in stored and np.uint64(gone).tobytes() not in stored


@pytest.mark.slow
def test_requests_compose_with_training_and_purges_between_them(recorded, tmp_path):
    loop, recorder, trained = recorded
    left = []
    for leaver in ("C3", "C7", "C0"):
        assert recorder.forget(leaver, loop.train).method.name == "secant"
        left.append(leaver)
        recorder.purge(keep_history=True)
        recorder = bridge.Recorder(tmp_path / "history")
        ours = loop.run(recorder.rounds + 7, recorder, left)
    assert loop.ratio(ours, trained, loop.run(121, without=left)) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "rounds", "most"),
    [
        ({"sampled": 6}, 100, 0.25),
        ({"joins": {"C3": 41, "C5": 30}}, 150, 0.1),
        ({"dtype": np.float16}, 100, 0.15),
        ({}, 500, 0.1),
    ],
)
def test_sampled_cohorts_late_joiners_half_precision_and_long_runs(
    new_loop, tmp_path, keywords, rounds, most
):
    loop, recorder = new_loop(**keywords), bridge.Recorder(tmp_path)
    trained = loop.run(rounds, recorder)
    recorded_calls, loop.calls = set(loop.calls), []
    removal = recorder.forget(["C3"], loop.train)
    assert removal.paired and set(loop.calls) <= recorded_calls
    assert removal.cost.rounds <= 0.3 * rounds and removal.params["w"].dtype == trained["w"].dtype
    assert loop.ratio(removal.params, trained, loop.run(rounds, without=["C3"])) < most


def test_clients_that_ignore_the_seed_are_removed_and_the_result_says_so(new_loop, tmp_path):
    loop, recorder = new_loop(seeded=False), bridge.Recorder(tmp_path)
    trained = loop.run(100, recorder)
    removal = recorder.forget(["C3"], loop.train)
    assert (removal.method.name, removal.paired) == ("secant", False)
    assert "could not be paired" in removal.why and removal.cost.rounds <= 30
    ours, nothing, goal = (
        loop.loss(one, "C3") for one in (removal.params, trained, loop.run(100, without=["C3"]))
    )
    assert 0.8 < (ours - nothing) / (goal - nothing) < 1.2


def momentum():
    velocity = collections.defaultdict(float)

    def server(params, mean):
        for key in "wb":
            velocity[key] = 0.7 * velocity[key] + (mean[key] - params[key])
        return mean | {key: params[key] + velocity[key] for key in "wb"}

    server.velocity = velocity
    return server


@pytest.mark.slow
def test_a_server_with_momentum_needs_its_twin_and_gets_its_state_back(new_loop, tmp_path):
    loop = new_loop()
    with pytest.raises(InputError, match="not what FedAvg makes"):
        loop.run(5, bridge.Recorder(tmp_path / "plain"), server=momentum())
    recorder = bridge.Recorder(tmp_path / "twin", optax.sgd(1.0, 0.7))
    trained = loop.run(100, recorder, server=momentum())
    for other in (None, optax.sgd(1.0, 0.9)):
        with pytest.raises(InputError, match="recorded with another"):
            bridge.Recorder(tmp_path / "twin", other)
    removal, server = recorder.forget(["C3"], loop.train), momentum()
    assert removal.method.name == "secant", removal.why
    assert loop.ratio(removal.params, trained, loop.run(100, None, ["C3"], server)) < 0.1
    miss = recorder.opt_state[0].trace["w"] + server.velocity["w"]
    assert np.linalg.norm(miss) < 0.2 * np.linalg.norm(server.velocity["w"])


def test_retraining_is_the_loops_own_and_follows_a_purge(new_loop, tmp_path):
    loop, recorder = new_loop(sampled=6), bridge.Recorder(tmp_path)
    loop.run(30, recorder)
    assert recorder.forget(["C3"], loop.train, rounds=8).cost.rounds == 8
    assert [item["kind"] for item in recorder.purge()["deleted"]] == ["history", "shares"]
    assert [item["kind"] for item in recorder.receipt()["remains"]] == ["model"]
    loop.run(40, recorder, ["C3"])
    removal = recorder.forget(["C4"], loop.train)
    assert removal.method.exact and "purged" in removal.why and removal.cost.rounds == 40
    goal = loop.run(40, without=["C3", "C4"])
    np.testing.assert_allclose(removal.params["w"], goal["w"], atol=1e-5)
    receipt = recorder.receipt("C3")
    assert receipt["exact_since"] and receipt["cleared"] and not receipt["remains"]
    assert recorder.forget(["C5"], loop.train).method.name == "secant"


def test_a_silent_client_is_asked_again_and_named_and_the_request_resumes(recorded, tmp_path):
    loop, recorder, _ = recorded
    other = bridge.Recorder(shutil.copytree(tmp_path / "history", tmp_path / "other"))
    expected, calls = other.forget(["C3"], loop.train), list(loop.calls)
    asked, loop.calls = [], []

    def failing(ids, params, round):
        asked.extend((name, round) for name in ids)
        is_out = round > 50 or asked.count(("C5", round)) == 1
        return loop.train([name for name in ids if name != "C5" or not is_out], params, round)

    with pytest.raises(InputError, match=r"'C5' did not answer round 5\d in 3 tries"):
        recorder.forget(["C3"], failing)
    assert recorder.forgotten == []
    removal = bridge.Recorder(tmp_path / "history").forget(["C3"], loop.train)
    assert sorted(loop.calls) == sorted(calls)
    np.testing.assert_array_equal(removal.params["w"], expected.params["w"])
    assert not (tmp_path / "history" / "replies").exists()


def test_bad_input_gets_a_clear_error_and_loses_nothing(recorded, tmp_path):
    loop, recorder, trained = recorded
    before = contents(tmp_path)
    replies = loop.train(["C1", "C2"], trained, 100)
    after = loop.average(replies)

    def record(reply):
        recorder.record(trained, replies | {"C2": reply}, after)

    def diverging(ids, params, round):
        return {name: (params | {"b": params["b"] * np.nan}, 1) for name in ids}

    for call, message in [
        (lambda: record((trained | {"b": np.zeros(4)}, 1)), r"'C2' has the shape \(4,\) at 'b'"),
        (lambda: record(({"w": trained["w"]}, 1)), "'C2' lacks 'b', 'steps'"),
        (lambda: record((trained | {"b": np.full(5, np.inf)}, 1)), "'C2' is not finite at 'b'"),
        (lambda: record((trained, -1)), "the weight -1"),
        (lambda: record(trained), r"must be \(trained_params"),
        (lambda: record((replies["C2"][0], 1)), "not what FedAvg makes"),
        (lambda: recorder.record(loop.initial, replies, after), "not the model that this folder"),
        (lambda: recorder.record([np.ones(3)], replies, after), "unlike the model"),
        (lambda: recorder.forget(["C33"], loop.train), "'C33' is not in this recording"),
        (lambda: recorder.forget(recorder.clients, loop.train), "leave no client"),
        (lambda: recorder.forget(["C3"], diverging), "'C0' to round 3 is not finite"),
        (lambda: recorder.forget(["C3"], loop.train, "coupled"), "more than ordinary rounds"),
        (lambda: bridge.Recorder(tmp_path), "holds 'history', and no recording"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
        assert contents(tmp_path) == before

    params = recorder.forget(["C2"], loop.train, "drop").params
    with pytest.raises(InputError, match="'C2' has been forgotten"):
        recorder.record(params, replies, after)
    with pytest.raises(InputError, match="already forgotten"):
        recorder.forget(["C2"], loop.train)


@pytest.mark.parametrize("is_flushed", [True, False])
def test_a_kill_keeps_the_round_and_a_power_cut_loses_only_that(
    recorded, tmp_path, monkeypatch, is_flushed
):
    loop, recorder, _ = recorded
    folder = tmp_path / "history"
    with monkeypatch.context() as patch:
        patch.setattr(folders.Folder, "_settle", lambda self: None)
        loop.run(101, recorder)
    if not is_flushed:
        model = json.loads((folder / folders.NEXT).read_text())["model"]["file"]
        (folder / folders.ARRAYS / model).write_bytes(b"")
    recorder = bridge.Recorder(folder)
    assert recorder.rounds == 100 + is_flushed
    assert not folders.Folder(folder).leftovers(folders.Folder(folder).manifest())
    np.testing.assert_array_equal(loop.run(102, recorder)["w"], loop.run(102)["w"])


def test_a_large_round_reaches_the_disk_in_the_background(recorded, tmp_path, monkeypatch):
    loop, recorder, _ = recorded
    monkeypatch.setattr(folders, "_MANY_BYTES", 0)
    loop.run(103, recorder)
    assert bridge.Recorder(tmp_path / "history").rounds == 103
    assert not (tmp_path / "history" / folders.NEXT).exists()


@pytest.mark.slow
def test_its_size_does_not_grow_with_rounds(recorded, tmp_path):
    loop, recorder, _ = recorded
    sizes = [size_of(tmp_path)]
    for rounds in (190, 400, 700):
        loop.run(rounds, recorder)
        sizes.append(size_of(tmp_path))
    assert max(sizes) < 1.05 * sizes[0]


def test_any_structure_and_type_comes_back_as_it_was_given(tmp_path):
    def model(value):
        layers = collections.OrderedDict(z=jnp.full(2, value, jnp.bfloat16), a=np.full((), value))
        return [layers, (np.int64(2**60 + 1), np.array([True, False])), {7: np.float64([1 / 3])}]

    def train(ids, params, round):
        return {name: (model(float(params[0]["a"]) + name), 1) for name in ids}

    recorder = bridge.Recorder(tmp_path)
    recorder.record(model(0.0), train([1, 3], model(0.0), 0) | {5: None}, model(2.0))
    found = bridge.Recorder(tmp_path).forget([3], train).params
    assert repr(found) == repr(bridge.Recorder(tmp_path).params)
    assert list(found[0]) == ["z", "a"] and isinstance(found[0], collections.OrderedDict)
    assert (found[0]["z"].dtype, found[0]["z"].tolist()) == (jnp.bfloat16, [1, 1])
    assert (found[1][0], found[1][1].tolist(), found[2][7][0]) == (2**60 + 1, [True, False], 1 / 3)


def test_fedrecovery_asks_nobody_and_takes_hes_projections(recorded, tmp_path):
    loop, recorder, trained = recorded
    rng = np.random.default_rng(0)
    spared, guard = (
        {"w": rng.normal(size=(12, 5)), "b": np.zeros(5), "steps": 0} for _ in range(2)
    )
    removal = recorder.forget(
        ["C3"], loop.train, unlearning.fedrecovery(5), spared=[spared], guard=[guard]
    )
    assert not loop.calls and loop.loss(removal.params, "C3") > loop.loss(trained, "C3")
    later = loop.run(103, recorder, ["C3"], recorder.guarded)
    for direction, new, old in ((spared, removal.params, trained), (guard, later, removal.params)):
        step = new["w"] - old["w"]
        assert abs(np.sum(direction["w"] * step)) < 1e-3 * np.linalg.norm(step)
    assert "guard" in [item["kind"] for item in recorder.receipt()["remains"]]
    recorder.purge(keep_history=True)
    loop.run(104, recorder, ["C3"])


def test_the_commands_take_a_recorders_folder_and_the_receipt_lists_every_file(
    recorded, tmp_path, capsys
):
    loop, recorder, _ = recorded
    recorder.forget(["C3"], loop.train, rounds=4)
    folder = tmp_path / "history"
    (folder / "notes.txt").write_text("mine")
    listed = {path for item in recorder.receipt()["remains"] for path in item["paths"]}
    unlisted = {path.name.partition("-")[0] for path in contents(folder) if str(path) not in listed}
    assert unlisted == {"recorder.json", "initial", "cohorts"}
    page = f"--output={tmp_path / 'C3.html'}"
    for args in (["receipt"], ["receipt", "--client=C3", page], ["purge"]):
        assert cli.main([*args, f"--workdir={folder}"]) == 0
    assert "secant" in capsys.readouterr().out and "C3" in (tmp_path / "C3.html").read_text()
    assert len(list((folder / "arrays").iterdir())) == 3
    code = (
        f"from fedjax_unlearn import cli; import sys; cli.main(['receipt', '--workdir={folder}'])"
    )
    subprocess.run([sys.executable, "-c", f"{code}; assert 'jax' not in sys.modules"], check=True)


def test_a_stored_recording_of_format_1_opens_and_serves_a_request(new_loop, tmp_path):
    stored = Path(__file__).parent / "fixtures" / "format-1"
    loop, recorder = new_loop(), bridge.Recorder(shutil.copytree(stored, tmp_path / "history"))
    assert (recorder.rounds, recorder.forgotten) == (32, ["C3"])
    trained = loop.run(36, recorder, ["C3"])
    removal = recorder.forget(["C7"], loop.train)
    assert removal.method.name == "secant"
    assert loop.ratio(removal.params, trained, loop.run(36, without=["C3", "C7"])) < 0.15


@pytest.mark.parametrize("method", ["retrain", "secant"])
def test_rounds_in_which_the_leaver_was_alone_are_skipped(new_loop, tmp_path, method):
    loop, recorder = new_loop(), bridge.Recorder(tmp_path)
    loop.cohort = lambda round, without: ["C3"] if round % 4 == 3 or round < 2 else ["C1", "C2"]
    trained = loop.run(12, recorder)
    removal, goal = recorder.forget(["C3"], loop.train, method), loop.initial
    for round in (2, 4, 5, 6, 8, 9, 10):
        goal = loop.average(loop.train(["C1", "C2"], goal, round))
    assert loop.ratio(removal.params, trained, goal) < (1e-4 if method == "retrain" else 0.1)
    assert bridge.Recorder(tmp_path).clients == ["C1", "C2"]
