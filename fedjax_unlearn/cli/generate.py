"""Continues a prompt with a language model's likeliest tokens."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.errors import printable
from fedjax_unlearn.cli import options
from fedjax_unlearn.runs import Run


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define(values, "prompt", str, None, "The text to go on from.")
    options.define(values, "max_new_tokens", int, 64, "The most tokens to add.")
    options.define_at(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    options.required(values, "prompt")
    return {"text": Run.open(options.workdir(values)).generate(**options.given(values))}


def show(result: dict[str, Any]) -> None:
    print(printable(result["text"], but="\n\t"))
