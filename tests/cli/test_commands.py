import json
import pkgutil
import subprocess
import sys

import numpy as np
import pytest

import fedjax_unlearn
from fedjax_unlearn import cli
from fedjax_unlearn.cli import app, methods
from fedjax_unlearn.unlearning.methods import METHODS, settings_of


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder of its own, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        assert cli.main(line.split()) == status
        output = capsys.readouterr()
        assert status == 0 or output.out == ""
        return output.err if status else json.loads(output.out) if "--json" in line else output.out

    return command


@pytest.mark.slow
def test_the_default_study_shows_removal_and_the_papers_effect(command, tmp_path):
    results = command("run --json")["results"]
    found = {(r["method"], r["stage"], r["guard"]): r["metrics"] for r in results}
    assert len(found) == len(results) == 13 and (tmp_path / "stages.png").exists()

    def backdoor(method, stage, guard="none"):
        return found[method, stage, guard]["backdoor_success"]

    assert backdoor("none", "trained") > 0.8 and backdoor("residual", "forgotten") < 0.05
    assert backdoor("drop", "forgotten") > 0.8 and backdoor("noise", "forgotten") > 0.8
    ours, exact = (found[name, "forgotten", "none"]["accuracy"] for name in ("residual", "retrain"))
    assert abs(ours - exact) < 0.02
    start = backdoor("fedrecovery", "forgotten")
    free, guarded = (
        backdoor("fedrecovery", "continued", guard) - start for guard in ("none", "ogd")
    )
    assert free >= 0.1 and guarded <= free / 2


@pytest.mark.slow
def test_the_life_of_a_run(command, run, tmp_path):
    (tmp_path / "flags").write_text("--workdir=run\n# The leavers:\n--clients=a,b\n")
    before = command("compare --flagfile=flags --methods=retrain,drop --continue_rounds=1")
    assert "retrain (the goal)" in before and "drop (control)" in before
    assert "dry run" in command("forget --flagfile=flags --dry_run")
    assert command("forget --flagfile=flags --method=coupled --json")["clients"] == ["a", "b"]
    status = command("train --workdir=run --rounds=7 --json")
    assert (status["round"], status["clients"], status["forgotten"]) == (
        7,
        list("cdef"),
        ["a", "b"],
    )
    assert "Verdict" in command("audit --workdir=run --num_references=2")

    command("export --workdir=run --output=model.npz")
    command("predict --workdir=run --input=data.npz --output=p.npy")
    model, x = np.load("model.npz"), np.load("data.npz")["x"]
    hidden = np.maximum(x @ model["Dense_0/kernel"] + model["Dense_0/bias"], 0)
    odds = np.exp(hidden @ model["Dense_1/kernel"] + model["Dense_1/bias"])
    np.testing.assert_allclose(np.load("p.npy"), odds / odds.sum(1, keepdims=True), atol=1e-5)

    assert "history" in command("purge --workdir=run")
    receipt = command("receipt --workdir=run")
    assert "approximate" in receipt and "history" not in receipt


def test_a_request_is_audited_at_once_and_gets_a_receipt(command, run, tmp_path):
    assert "Verdict: not_forgotten" in command(
        "forget --workdir=run --clients=a --method=drop --audit"
    )
    assert "not forgotten" in command("receipt --workdir=run --client=a --output=a.html")
    assert "not forgotten" in (tmp_path / "a.html").read_text()
    assert "Adopted" in command("forget --workdir=run --method=retrain")


def test_seeds_repeat_a_comparison_and_give_its_spread(command, run):
    line = "compare --workdir=run --clients=a --methods=retrain,drop"
    found = command(f"{line} --seeds=0,1 --json")
    drops = [one["results"][-1]["metrics"] for one in found["studies"]]
    assert drops[0] == command(f"{line} --json")["results"][-1]["metrics"] != drops[1]
    losses, spread = [one["forgotten_loss"] for one in drops], found["spread"][-1]
    assert spread["std"]["forgotten_loss"] == pytest.approx(np.std(losses, ddof=1))
    assert spread["mean"]["distance_ratio"] == 1 and "attack_auc" in spread["mean"]
    assert "±" in command(f"{line} --seeds=0,1")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sing", "no command 'sing'"),
        ("status", "--workdir is required"),
        ("status --workdir=nowhere", "not a run"),
        ("status --rounds=3", "rounds"),
        ("train --workdir=w --rounds=many", "many"),
        ("train --workdir=w --batch_size=0", "--batch_size is 0"),
        ("train --workdir=w --dataset=none.csv", "no file"),
        ("train --workdir=w --num_processes=2", "together"),
        ("train --flagfile=none", "none"),
        ("run --methods=magic", "no method 'magic'"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(command, tmp_path, line, cause):
    assert cause in command(line, status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_train_reports_the_last_rounds_scores(command, tmp_path):
    line = "train --workdir=w --dataset=iris --rounds=3"
    accuracy = command(f"{line} --json")["metrics"]["held_out"]["accuracy"]
    logged = [json.loads(one) for one in (tmp_path / "w/metrics.jsonl").read_text().splitlines()]
    assert accuracy == [one for one in logged if one["group"] == "held_out"][-1]["accuracy"]
    assert f"{accuracy:.1%}" in command(line)
    command("forget --workdir=w --clients=0 --method=noise --noise_scale=1")
    assert command(f"{line} --json")["metrics"] == {}


def test_an_output_never_replaces_what_is_read(command, tmp_path):
    text = "x,y\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(20))
    for name in ("data.csv", "new.csv"):
        (tmp_path / name).write_text(text)
    command("train --workdir=w --dataset=data.csv --label_column=y --num_clients=2 --rounds=0")
    for name in ("data.csv", "new.csv"):
        assert "would replace" in command(f"predict --workdir=w --input=new.csv --output={name}", 1)
        assert (tmp_path / name).read_text() == text


def test_the_flags_read_from_the_source_are_the_factories_arguments():
    assert list(methods.built_in()) == list(METHODS)
    for name, read in methods.built_in().items():
        for flag, setting in zip(read, settings_of(name).values(), strict=True):
            assert (flag.name, flag.default, flag.kind.__name__) == setting[:3]
            assert flag.help.startswith(setting.text)


def test_the_description_of_the_commands_is_plain_data_that_agrees_with_help(command):
    described = json.loads(json.dumps(cli.describe_commands()))
    assert {one["name"].split()[0] for one in described} == set(app.COMMANDS)
    for one in described:
        text = command(f"{one['name']} --help")
        listed = [line.split()[0] for line in text.splitlines() if line.startswith("  --")]
        assert one["doc"] in text and listed == [f"--{flag['name']}" for flag in one["flags"]]
    assert "--coupled_witnesses  (default: '1')" in command("forget --help")


def test_the_top_package_offers_the_main_names_and_every_public_package():
    assert fedjax_unlearn.Federation is fedjax_unlearn.federated.Federation
    assert fedjax_unlearn.Run is fedjax_unlearn.runs.Run
    found = pkgutil.iter_modules(fedjax_unlearn.__path__)
    assert {one.name for one in found if one.name[0] != "_"} == set(fedjax_unlearn._PACKAGES)
    assert {"forget", "ogd"} <= set(dir(fedjax_unlearn)) and not hasattr(fedjax_unlearn, "forgot")


def test_a_plug_ins_settings_are_flags_too(command, run, tmp_path):
    (tmp_path / "flags").write_text("--workdir=run\n--method=examples.own_method:subtract_all\n")
    assert "The part of the residuals" in command("forget --flagfile=flags --help")
    line = "forget --flagfile=flags --clients=a --dry_run --json"
    whole, half = command(line), command(f"{line} --subtract_all_share=0.5")
    assert half["settings"] == {"subtract_all_share": 0.5}
    assert half["info"]["correction_norm"] == pytest.approx(
        whole["info"]["correction_norm"] / 2, rel=1e-4
    )


def test_the_version_is_the_packages(command):
    assert command("--version").split() == ["fedjax-unlearn", fedjax_unlearn.__version__]


@pytest.mark.parametrize("name", app.COMMANDS)
def test_help_shows_a_commands_own_flags(command, name):
    text = command(f"{name} --help")
    assert name in text and ("--client_lr" in text) == (name in ("run", "train"))


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from fedjax_unlearn import cli; cli.main(['receipt', '--workdir=run'])", "jax numpy"),
        ("from fedjax_unlearn import cli; cli.main(['run', '--help'])", "jax numpy"),
        ("from fedjax_unlearn import cli; cli.main(['forget', '--help'])", "jax numpy"),
        ("from fedjax_unlearn import cli; cli.main(['train', '--help'])", "jax numpy"),
        (
            "from fedjax_unlearn.audit import *; judge([1], model=[2], nothing=[1], retrained=[3])",
            "jax",
        ),
        ("import fedjax_unlearn; fedjax_unlearn.Run", "jax numpy"),
        ("import fedjax_unlearn.ogd", "flax orbax pandas sklearn"),
    ],
)
def test_light_imports_stay_light(run, tmp_path, code, absent):
    check = f"{code}; import sys; assert not set({absent.split()}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)
