"""Runs one command as several processes on this machine, joined by jax.distributed.

The processes share the cores and --gpus equally. If one fails, the others are ended.
"""

import shlex
from collections.abc import Sequence

from absl import flags

from launch import grid, options, processes, sweep


def define_flags(values: flags.FlagValues) -> None:
    options.define_program(values)
    define_processes(values, default=2)


def define_processes(values: flags.FlagValues, default: int) -> None:
    """Defines `--processes` and `--gpus`, which `local` has too."""
    options.define_count(values, "processes", default, "The processes of one job.")
    text = "GPUs to share out among the processes, such as 0,1,2,3."
    flags.DEFINE_list("gpus", [], text, flag_values=values)


def execute(values: flags.FlagValues, command: Sequence[str]) -> int:
    grid.refuse_reserved(command, ("coordinator_address", "num_processes", "process_id"))
    argv = [*sweep.executable(options.program(values)), *command]
    shares = processes.divide(values.processes, values.gpus)
    if values.dry_run:
        print(shell_lines(argv, shares))
        return 0
    with processes.supervised() as supervisor:
        return supervisor.run(processes.job_commands(argv, len(shares)), shares)


def shell_lines(argv: Sequence[str], shares: Sequence[processes.Share]) -> str:
    """What a person would type to run this job."""
    lines = []
    for command, share in zip(processes.job_commands(argv, len(shares)), shares, strict=True):
        gpus = f"CUDA_VISIBLE_DEVICES={shlex.quote(','.join(share.gpus))} " if share.gpus else ""
        lines.append(gpus + shlex.join(command))
    return lines[0] if len(lines) == 1 else " &\n".join([*lines, "wait"])
