"""Runs a sweep on this machine.

Ctrl-C or SIGTERM makes the running points save. The same command resumes them, and skips those
that are finished.
"""

from collections.abc import Iterator, Sequence

from absl import flags

from launch import job, options, point, pool, processes
from launch.sweep import Busy, Point


def define_flags(values: flags.FlagValues) -> None:
    options.define_sweep(values)
    options.define_count(values, "parallel", 1, "Points that run at once.")
    job.define_processes(values, default=1)


def execute(values: flags.FlagValues, command: Sequence[str]) -> int:
    _, todo = options.plan(values, command)
    # A point's share does not depend on how many remain, so it resumes on as many devices.
    size = values.processes
    shares = processes.divide(values.parallel * size, values.gpus)
    slots = [shares[start : start + size] for start in range(0, len(shares), size)]
    if values.dry_run:
        for index, one in enumerate(todo):
            print(job.shell_lines(one.argv(), slots[index % len(slots)]))
        return 0
    return pool.drain(todo, slots, _work)


def _work(
    slot: Sequence[processes.Share], points: Iterator[Point], supervisor: processes.Supervisor
) -> None:
    for one in points:
        try:
            options.note(point.describe(one, point.run(one, supervisor, slot)))
        except Busy as busy:
            options.note(str(busy))
