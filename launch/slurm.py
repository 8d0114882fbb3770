"""Submits a sweep as a Slurm job array, with a task for each unfinished point.

A point that is preempted, or that nears its time limit, saves and returns to the queue. The same
command submits only the points that are neither finished nor in the queue.
"""

import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from launch import options, point, pool, squeue, tools
from launch.sweep import Point

_LOGS = "slurm"
_POLL_SECONDS = 1, 30

_SCRIPT = """\
#!/bin/bash
{setup}points=(
{points}
)
task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
# Some versions of srun do not inherit this from the job.
[[ -z $SLURM_CPUS_PER_TASK ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# Stay until the point has saved.
trap : TERM
{run_point} --srun --folder="${{points[$SLURM_ARRAY_TASK_ID]}}"
status=$?
# If the point was told to stop and the job was not, its time is nearly up.
if ((status == 143 && ${{SLURM_RESTART_COUNT:-0}} < {max_requeues})) &&
    [[ $(squeue --noheader --jobs="$task" --format=%T) == RUNNING ]]; then
    scontrol requeue "$task"
fi
exit $status
"""


def define_flags(values: flags.FlagValues) -> None:
    options.define_sweep(values)
    text = "An option for sbatch, such as --sbatch=--partition=gpu or --sbatch=--time=4:00:00."
    flags.DEFINE_multi_string("sbatch", [], text, flag_values=values)
    options.define_count(values, "nodes", 1, "The number of nodes for one point.")
    options.define_count(values, "processes", 1, "A point's processes on each node; one per GPU.")
    options.define_count(values, "parallel", None, "The most points that run at once.")
    options.define_count(values, "limit", 1000, "The most points to submit in this call.")
    options.define_count(values, "save_seconds", 120, "Save this long before the time limit.")
    options.define_count(values, "max_requeues", 20, "Requeue a point this often at most.", 0)
    text = "A line of shell that each job runs first, such as 'module load cuda'."
    options.define_setup(values, text, python=sys.executable)
    flags.DEFINE_bool("wait", False, "Return when the points have ended.", flag_values=values)


def execute(values: flags.FlagValues, command: Sequence[str]) -> int:
    for option in values.sbatch:
        if not option.startswith("--") or option.partition("=")[0] in ("--array", "--wrap"):
            raise InputError(
                f"--sbatch is '{option}'. Give one long option, such as --sbatch=--mem=8G; "
                "--array and --wrap are the launcher's."
            )
    if not values.dry_run:
        tools.require("sbatch", "Run this on a login node")
    points, todo = options.plan(values, command)
    logs = options.folder(values) / _LOGS
    if len(todo) > values.limit:
        options.note(f"--limit is {values.limit:,}. Repeat the command to submit more.")
        todo = todo[: values.limit]
    if todo:
        sbatch, script = _sbatch(values, len(todo), logs), _script(values, todo)
        if values.dry_run:
            print(f"{shlex.join(sbatch)} <<'END_OF_JOB'\n{script}END_OF_JOB")
        else:
            _submit(sbatch, script, todo, logs)
    if values.dry_run or not values.wait:
        return 0
    pause, longest = _POLL_SECONDS
    while squeue.queued(logs.parent) & {one.folder for one in points}:
        time.sleep(pause)
        pause = min(pause + 1, longest)
    return pool.report(points)


def _submit(sbatch: Sequence[str], script: str, points: Sequence[Point], logs: Path) -> None:
    logs.mkdir(parents=True, exist_ok=True)
    for one in points:
        one.save()
    number = tools.call(sbatch, stdin=script).strip().splitlines()[-1].partition(";")[0]
    squeue.remember([one.folder for one in points], number)
    print(f"Submitted job {number}.")


def _sbatch(values: flags.FlagValues, count: int, logs: Path) -> list[str]:
    """The options go on the command line: `#SBATCH` lines have quoting rules of their own."""
    throttle = f"%{values.parallel}" if values.parallel else ""
    return [
        "sbatch",
        "--parsable",
        f"--job-name={logs.parent.name}",
        f"--array=0-{count - 1}{throttle}",
        f"--nodes={values.nodes}",
        f"--ntasks-per-node={values.processes}",
        f"--output={str(logs).replace('%', '%%')}/%A_%a.log",
        "--open-mode=append",
        "--requeue",
        f"--signal=TERM@{values.save_seconds}",
        *values.sbatch,
    ]


def _script(values: flags.FlagValues, points: Sequence[Point]) -> str:
    return _SCRIPT.format(
        setup="\n".join(["set -e", *values.setup, "set +e", ""]) if values.setup else "",
        points="\n".join(f"    {shlex.quote(str(one.folder))}" for one in points),
        run_point=point.shell_command(values.python),
        max_requeues=values.max_requeues,
    )
