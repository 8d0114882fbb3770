"""The `fedjax-unlearn` command: absl flags in, tables and JSON out.

`app` lists the commands, which live in `training`, `forgetting`, `study`, `serving` and `forest`.
Importing this package defines no global flag, and loads neither JAX nor NumPy.
"""

from fedjax_unlearn.cli.app import describe_commands, main

__all__ = ["describe_commands", "main"]
