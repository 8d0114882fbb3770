"""Runs sweeps of `fedjax-unlearn` on this machine, under Slurm, or on Cloud TPU VMs.

It is a command, `python -m launch`, and has no public Python API. `docs/launch.md` is its manual.
"""
