"""Lists the points of a sweep, each with its state."""

from collections.abc import Sequence

from absl import flags

from launch import options, squeue, sweep

define_flags = options.define_folder


def execute(values: flags.FlagValues, command: Sequence[str]) -> int:
    folder = options.folder(values)
    points = sweep.load(folder)
    queued, width = squeue.queued(folder), max(len(point.name) for point in points)
    for point in points:
        state = point.state(queued)
        detail = point.last_words() if state in ("failed", "running") else ""
        print(f"{point.name:<{width}}  {state:<11}  {detail}".rstrip())
    return 0
