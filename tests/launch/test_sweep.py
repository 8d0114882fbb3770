"""What a grid becomes, and what is refused before anything runs."""

import itertools
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import fedjax_unlearn
from fedjax_unlearn.cli import app
from launch import cli


def test_each_combination_runs_once_in_a_folder_of_its_own(bench):
    assert bench.launch("local", '--grid=hidden=5,"5,5"', "--seeds=0-1,7", "--parallel=2") == 0
    flags = [call["flags"] for call in bench.calls()]
    expected = itertools.product(["5", "5,5"], ["0", "1", "7"])
    assert sorted((one["hidden"], one["seed"]) for one in flags) == list(expected)
    assert len({one["workdir"] for one in flags}) == 6


def test_any_value_reaches_the_command_and_stays_inside_the_sweep(bench):
    values = ["../../up", bench.awkward, "x" * 300, "x" * 301]
    assert bench.launch("local", "--grid=dataset=" + ",".join(values)) == 0
    flags = [call["flags"] for call in bench.calls()]
    assert [one["dataset"] for one in flags] == values
    assert {Path(one["workdir"]).resolve().parents[1] for one in flags} == {bench.sweep.resolve()}


def test_flagfiles_are_spelled_out_and_the_grid_overrides_them(bench):
    Path("inner.flags").write_text("--model=cnn\n")
    Path("outer.flags").write_text("# A comment\n--flagfile=inner.flags\n--rounds=3\n--seed=9\n")
    assert bench.launch("local", "--seeds=1", command=("train", "--flagfile=outer.flags")) == 0
    (call,) = bench.calls()
    assert call["argv"][:5] == ["train", "--model=cnn", "--rounds=3", "--seed=9", "--seed=1"]


def test_a_grid_can_grow_and_be_reordered_without_repeating_work(bench):
    assert bench.launch("local", "--grid=a=1", "--grid=b=1") == 0
    assert bench.launch("local", "--grid=b=1,2", "--grid=a=1") == 0
    assert [call["flags"]["b"] for call in bench.calls()] == ["1", "2"]


def test_results_of_two_commands_never_mix(bench):
    assert bench.launch("local", "--seeds=0", command=("train", "--rounds=3")) == 0
    assert bench.launch("local", "--seeds=1", command=("train", "--rounds=4")) == 1
    assert "drops --rounds=3 and adds --rounds=4" in bench.err
    assert bench.launch("local", "--grid=a=1", command=("train", "--rounds=3")) == 1
    assert "(seed), and this grid has (a)" in bench.err
    assert len(bench.calls()) == 1 and bench.states() == ["finished"]


def test_a_command_that_did_no_work_can_be_fixed(bench):
    assert bench.launch("local", command=("train", "--fail=all")) == 1
    assert bench.launch("local") == 0


def test_a_sweep_over_existing_runs_keeps_their_workdirs(bench):
    assert bench.launch("local", "--grid=workdir=one,two", command=("audit",)) == 0
    assert [call["flags"]["workdir"] for call in bench.calls()] == ["one", "two"]


def test_a_dry_run_prints_what_would_run_and_writes_nothing(bench):
    assert bench.launch("local", "--seeds=0,1", "--dry_run") == 0
    printed = [shlex.split(line)[4:] for line in bench.out.splitlines()]
    assert not bench.sweep.exists() and not bench.calls()
    assert bench.launch("local", "--seeds=0,1") == 0
    assert printed == [call["argv"] for call in bench.calls()]


@pytest.mark.parametrize(
    ("flags", "command", "cause"),
    [
        (["--grid=client_lr"], ["train"], "Write FLAG=A,B"),
        (['--grid=hidden="1,2'], ["train"], "quotes do not pair up"),
        (["--grid=hidden=100,100"], ["train"], "repeats a value of 'hidden'"),
        (["--grid=seed=1", "--seeds=2"], ["train"], "'seed' twice"),
        (["--seeds=5-2"], ["train"], "--seeds has '5-2'"),
        (["--seeds=1-99999", "--grid=rounds=1,2"], ["train"], "199,998 points"),
        (["--grid=clent_lr=0.1"], ["train"], "Did you mean: client_lr"),
        (["--grid=client_lr=0.1,-1"], ["train", "--heartbeat_seconds=9"], "--client_lr is -1.0"),
        (["--grid=rounds=many"], ["train"], "--rounds=many"),
        (["--rounds=3"], ["train"], 'go after "--"'),
        (["--parallel=0"], ["train"], "--parallel=0"),
        (["--parallel=2", "--gpus=0,1,2"], ["train"], "cannot share equally"),
        ([], [], 'go after "--"'),
        ([], ["trian"], "'trian' is not a command"),
        ([], ["train", "oops"], "'oops' is not a flag"),
        ([], ["train", "--flagfile=absent"], "absent"),
        ([], ["train", "--workdir=w"], "Leave --workdir out"),
        ([], ["train", "--process_id=0"], "Leave --process_id out"),
        ([], ["audit"], "needs runs"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(bench, flags, command, cause):
    assert bench.launch("local", *flags, command=command, fake=False) == 1
    assert cause in bench.err
    assert not bench.sweep.exists()


@pytest.mark.parametrize("action", cli.ACTIONS)
def test_help_lists_the_flags_of_an_action(action, capsys):
    assert cli.main([action, "--help"]) == 0
    assert "\n  --" in capsys.readouterr().out


@pytest.mark.parametrize("main", [app.main, cli.main])
def test_the_command_and_the_launcher_give_the_version(main, capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"fedjax-unlearn {fedjax_unlearn.__version__}\n"


def test_a_grid_may_vary_the_setting_of_a_plug_in(bench):
    command = ["forget", "--workdir=w", "--method=examples.own_method:subtract_all"]
    flags = ("--grid=subtract_all_share=0.5,1", "--dry_run")
    assert bench.launch("local", *flags, command=command, fake=False) == 0, bench.err
    assert bench.launch("local", *flags, command=command[:2], fake=False) == 1
    assert "subtract_all_share" in bench.err


def test_status_and_help_load_neither_jax_nor_numpy(bench):
    assert bench.launch("local") == 0
    code = f"""
import sys
from launch import cli
assert cli.main(["status", "--sweep=" + sys.argv[1]]) == 0
assert not any(cli.main([action, "--help"]) for action in {list(cli.ACTIONS)})
assert not {{"jax", "numpy"}} & set(sys.modules)
"""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code, bench.sweep], cwd=root, check=True)
