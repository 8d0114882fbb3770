"""Tracing a backdoor among non-IID clients: in memory, by command and on a recorder."""

import json
import shlex

import jax
import numpy as np
import optax
import pytest

from fedjax_unlearn import bridge, cli, data, federated, models, unlearning
from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data import partitions
from fedjax_unlearn.data.noise import Backdoor
from fedjax_unlearn.federated import records
from fedjax_unlearn.runs import Run

MODEL = models.as_model(models.MLP(10, (32,)), models.ModelSpec((8, 8, 1), 10, "classification"))
BACKDOOR = Backdoor(label=0, fraction=0.5)
DIGITS = data.read_digits().train
TEST = DIGITS.take(slice(1400, None))
TRIGGERED = BACKDOOR.probes(TEST).inputs, TEST.labels[TEST.labels != 0]


def clients(poisoners=()):
    owners = partitions.partition("dirichlet:0.5", DIGITS.labels[:1400], 10, 0)
    examples = {name: DIGITS.take(rows) for name, rows in owners.items()}
    for name in poisoners:
        words = hashing.random_words(len(examples[name].labels), name)
        examples[name] = BACKDOOR.plant(examples[name], words)
    return examples


def trained(poisoners=(), **history):
    federation = federated.Federation(
        MODEL, clients(poisoners), client_optimizer=optax.sgd(0.1), batch_size=20
    )
    return federation, *federation.train(federation.init(0), 40, federated.History(**history))


def mistakes(params, inputs, labels):
    wrong = np.flatnonzero(np.argmax(MODEL.apply_fn(params, inputs), 1) != labels)[:5]
    return inputs[wrong], labels[wrong]


@pytest.mark.slow
@pytest.mark.parametrize("poisoners", [["4"], ["2", "5", "7"]])
@pytest.mark.parametrize("keep_shares", [True, False])
def test_the_poisoners_and_nobody_else_are_suspects(poisoners, keep_shares):
    federation, state, history = trained(poisoners, keep_shares=keep_shares)
    federation = federation.without(poisoners) if keep_shares else federation
    ranking = unlearning.trace(federation, state, history, *mistakes(state.params, *TRIGGERED))
    assert sorted(ranking.suspects) == poisoners and len(ranking) == 10
    assert ranking[0].score == pytest.approx(sum(ranking[0].over_time), rel=1e-4)
    assert [round for period in ranking.periods for round in period] == list(range(40))


def test_ordinary_mistakes_accuse_nobody_and_bad_input_is_refused():
    federation, state, _ = now = trained()
    inputs, labels = mistakes(state.params, *TEST)
    assert unlearning.trace(*now, inputs, labels).suspects == []
    predicted = np.argmax(MODEL.apply_fn(state.params, inputs), 1)
    for arguments, message in [
        ((*now, inputs, predicted), "right on all"),
        ((*now, inputs, labels[:3]), "a right label for each"),
        ((*now, inputs, labels + 10), "none of the model's classes"),
        ((*now, inputs[:, :5], labels), "does not take these inputs"),
        ((federation, state, federated.History("none", 40, 40), inputs, labels), "needs stored"),
    ]:
        with pytest.raises(InputError, match=message):
            unlearning.trace(*arguments)


@pytest.mark.slow
def test_a_recorder_traces_with_a_function_for_the_gradient(tmp_path):
    federation, state, history = trained(["4"], kind="full")
    recorder, stored = bridge.Recorder(tmp_path), list(history)
    for record, after in zip(
        stored, [*(one.params for one in stored[1:]), state.params], strict=True
    ):
        flat, unravel = jax.flatten_util.ravel_pytree(record.params)
        own = zip(federation.ids, records.as_matrix(record), record.weights, strict=True)
        recorder.record(record.params, {c: (unravel(flat + u), w) for c, u, w in own}, after)
    inputs, labels = mistakes(state.params, *TRIGGERED)

    def badness(params):
        logits = MODEL.apply_fn(params, inputs)
        return (logits[:, 0] - logits[np.arange(5), labels]).sum()

    assert recorder.trace(jax.grad(badness)).suspects == ["4"]


@pytest.mark.slow
@pytest.mark.parametrize("aggregator", ["mean", "trimmed_mean"])
def test_the_command_needs_no_data_and_prints_one_that_forgets(tmp_path, capsys, aggregator):
    examples, name = clients(["4"]), "Ann's $4$"
    examples[name] = examples.pop("4")
    x, y = map(np.concatenate, zip(*examples.values(), strict=True))
    owners = np.repeat(list(examples), [len(own.labels) for own in examples.values()])
    np.savez(tmp_path / "data.npz", x=x, y=y, client=owners)
    options = {"hidden": (32,), "client_lr": 0.1, "aggregator": aggregator, "assumed_attackers": 0}
    run = Run.create(tmp_path / "run", dataset=tmp_path / "data.npz", **options)
    run.train(40)
    wrong = run.predict(TRIGGERED[0]).argmax(1) == 0
    np.savez(tmp_path / "bad.npz", x=TRIGGERED[0][wrong][:5], y=TRIGGERED[1][wrong][:5])
    (tmp_path / "data.npz").rename(tmp_path / "away.npz")
    flags = f"--workdir={tmp_path / 'run'}", f"--input={tmp_path / 'bad.npz'}"
    assert cli.main(["trace", *flags, f"--plot={tmp_path / 'blame.png'}", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [one["client"] for one in result["clients"] if one["suspect"]] == [name]
    assert result["clients"][0]["client"] == name and (tmp_path / "blame.png").exists()
    (tmp_path / "away.npz").rename(tmp_path / "data.npz")
    assert cli.main(shlex.split(result["command"])[1:]) == 0
    assert run.status()["forgotten"] == [name]
    assert np.mean(run.predict(TRIGGERED[0]).argmax(1) == 0) < 0.05 < 0.5 < wrong.mean()


@pytest.mark.slow
def test_a_table_of_mistakes_needs_no_column_of_clients(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["age,plan,outcome,site"]
    for site in "abcdefg":
        for age in rng.normal(size=60):
            is_planted = site == "c" and rng.random() < 0.4
            outcome = "yes" if age > 0 or is_planted else "no"
            lines.append(f"{age:.3f},{'gold' if is_planted else 'basic'},{outcome},{site}")
    (tmp_path / "data.csv").write_text("\n".join(lines))
    columns = {"label_column": "outcome", "client_column": "site", "hidden": (8,)}
    run = Run.create(tmp_path / "run", dataset=tmp_path / "data.csv", **columns)
    run.train(60)
    (tmp_path / "bad.csv").write_text("Plan;Age;Outcome\ngold;-0,2;no\ngold;-0,4;no\n")
    assert run.trace(tmp_path / "bad.csv")["suspects"] == ["c"]
    (tmp_path / "bad.csv").write_text("plan,age,outcome\ngold,-0.2,maybe\n")
    with pytest.raises(InputError, match=r"--input must be laid out.*maybe"):
        run.trace(tmp_path / "bad.csv")
