"""`Recording` around Flower's strategies: on a grid in this process, and on a real SuperLink."""

import random
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as strategies
from flwr.supercore.task_identity import TaskIdentity

from examples.flower.cluster import Cluster
from fedjax_unlearn import bridge
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.bridge import flower
from tests.bridge.numpy_app.app import client

GOALS = {"a": 1.0, "b": 2.0, "c": 9.0, "d": 3.0}
START = ArrayRecord([np.zeros(3, np.float32)])


class Grid:
    """Nodes in this process, whose replies come in any order. `trained` lists who got a model."""

    def __init__(self, names=GOALS, app=client.app):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.nodes, self.trained, self._app, self._random = {}, [], app, random.Random(0)
        for name in names:
            self.connect(name)

    def connect(self, name):
        """Gives a node a new id."""
        self.nodes = {node: own for node, own in self.nodes.items() if own != name}
        self.nodes[self._random.getrandbits(60)] = name

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in messages:
            name = self.nodes[message.metadata.dst_node_id]
            self.trained += [name] * ("arrays" in message.content)
            config = {"name": name, "goal": GOALS[name], "size": 10 + ord(name) % 3}
            content = {key: type(own)(dict(own)) for key, own in message.content.items()}
            message.content = RecordDict(content)
            try:
                replies.append(self._app(message, Context(1, 1, config, RecordDict(), {})))
            except KeyError as error:
                replies.append(Message(Error(2, str(error)), reply_to=message))
        return self._random.sample(replies, len(replies))


def train(strategy, grid, rounds):
    result = strategy.start(grid, START, rounds, train_config=ConfigRecord({"lr": 0.1}))
    return result.arrays.to_numpy_ndarrays()[0]


MAKERS = {
    "FedAvg": {},
    "FedProx": {"proximal_mu": 0.1},
    "FedAvgM": {"server_momentum": 0.5, "server_learning_rate": 0.8},
    "FedAdam": {},
    "FedYogi": {"eta": 0.05},
    "FedAdagrad": {"eta": 0.3},
}


@pytest.mark.parametrize(
    "name",
    [name if name == "FedAvg" else pytest.param(name, marks=pytest.mark.slow) for name in MAKERS],
)
def test_a_restart_and_a_removal_leave_a_strategy_where_its_own_retraining_is(tmp_path, name):
    def new(**keywords):
        return getattr(strategies, name)(fraction_evaluate=0, **MAKERS[name], **keywords)

    grid = Grid()
    train(flower.Recording(new(min_available_nodes=4), tmp_path), grid, 15)
    grid.connect("a")
    recording = flower.Recording(new(min_available_nodes=4), tmp_path)
    trained = train(recording, grid, 25)
    np.testing.assert_allclose(trained, train(new(), Grid(), 40), atol=1e-3)

    grid.trained.clear()
    grid.connect("b")
    assert recording.forget(grid, ["c"], rounds=20).paired
    grid.connect("c")
    ours, goal = train(recording, grid, 5), train(new(), Grid("abd"), 45)
    assert set(grid.trained) == set("abd")
    assert np.linalg.norm(ours - goal) < 0.1 * np.linalg.norm(train(new(), Grid(), 45) - goal)


def test_a_request_repeats_the_sampled_cohorts_with_their_own_configuration(tmp_path):
    random.seed(0)
    grid, recording = Grid(), flower.Recording(strategies.FedAvg(0.75, 0), tmp_path)
    train(recording, grid, 6)
    recording.start(grid, START, 4, train_config=ConfigRecord({"lr": 0.5, "token": b"\0"}))
    cohorts, grid.trained = np.reshape(grid.trained, (10, 3)), []
    (found,) = recording.forget(grid, ["c"], "retrain").params.values()
    expected = 0
    for round, cohort in enumerate(cohorts):
        retained = [name for name in cohort if name != "c"]
        goal = np.average([GOALS[c] for c in retained], weights=[10 + ord(c) % 3 for c in retained])
        expected += (0.1 if round < 6 else 0.5) * (goal - expected)
    assert len(grid.trained) == np.sum(cohorts != "c")
    np.testing.assert_allclose(found, expected, atol=0.02)  # The clients' noise.


class Doubling(strategies.FedAvg):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        return ArrayRecord([2 * arrays.to_numpy_ndarrays()[0]]), metrics


@pytest.mark.parametrize(
    ("strategy", "message"),
    [(strategies.FedMedian, "FedMedian cannot be recorded"), (Doubling, "not what FedAvg makes")],
)
def test_a_strategy_that_cannot_be_modelled_is_refused_in_the_first_round(
    tmp_path, strategy, message
):
    recording = flower.Recording(strategy(fraction_evaluate=0), tmp_path)
    with pytest.raises(InputError, match=message):
        train(recording, Grid(), 1)
    assert recording.recorder.rounds == 0


def test_clients_without_the_mod_go_by_their_node_ids(tmp_path, caplog):
    bare = ClientApp()
    bare.train()(client.train)
    grid, recording = Grid(app=bare), flower.Recording(strategies.FedAvg(1, 0), tmp_path)
    np.random.seed(0)  # noqa: NPY002
    recording.start(grid, START, 12, train_config=ConfigRecord({"lr": 0.1, "noise": 1.0}))
    assert "known by its node id" in caplog.text
    leaver = next(node for node, name in grid.nodes.items() if name == "c")
    assert recording.forget(grid, [leaver], rounds=6).paired is False


def test_the_mod_leaves_the_generators_as_it_found_them():
    before = np.random.get_state()[1].copy(), random.getstate()  # noqa: NPY002
    with flower._seeded(1):
        first = np.random.normal(), random.random()  # noqa: NPY002
    with flower._seeded(1):
        assert first == (np.random.normal(), random.random())  # noqa: NPY002
    assert (np.random.get_state()[1] == before[0]).all() and random.getstate() == before[1]  # noqa: NPY002


@pytest.mark.slow
def test_on_a_real_superlink_a_leaver_is_removed_and_never_sampled_again(tmp_path):
    app, calls = Path(__file__).parent / "numpy_app", tmp_path / "calls"
    config = {"folder": tmp_path / "history", "rounds": 8}
    with Cluster(tmp_path) as cluster:
        for name in "abc":
            cluster.start_node(name, goal=GOALS[name], size=10, log=calls)
        log = cluster.run(app, config, timeout=500)
        recorder = bridge.Recorder(tmp_path / "history")
        assert (recorder.rounds, recorder.clients) == (8, ["a", "b", "c"]), log
        calls.unlink()
        cluster.stop("a")  # It comes back under another node id, and the leaver stays online.
        cluster.start_node("a", goal=GOALS["a"], size=10, log=calls)
        log = cluster.run(app, config | {"leaver": "c", "rounds": 9}, timeout=500)
    assert (recorder.rounds, recorder.forgotten) == (9, ["c"]), log
    (request,) = recorder.receipt()["requests"]
    assert (request["method"], request["paired"]) == ("secant", True)
    assert sorted(line.split()[0] for line in calls.read_text().splitlines()) == list("aaaaabbbbb")
    # Retraining gives 1.5 · (1 − 0.9⁹), and doing nothing 2.2.
    np.testing.assert_allclose(recorder.params["0"], 0.919, atol=0.1)
