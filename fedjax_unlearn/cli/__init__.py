"""The `fedjax-unlearn` command: absl flags in, tables and JSON out. Importing defines no flag."""

from fedjax_unlearn.cli.dispatch import describe_commands, main

__all__ = ["describe_commands", "main"]
