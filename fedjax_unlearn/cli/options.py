"""Flags as plain data, the flags that several commands share, and ways to read their values."""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from fedjax_unlearn._internal import files
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.options import value_type
from fedjax_unlearn.runs.config import Names

_DEFINE: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}
# A list flag whose name ends like this adds up when repeated, so that no id is dropped in silence.
_LISTS_OF_NAMES = ("clients", "rows", "classes", "columns", "freeze")
_INPUT_PATHS = ("dataset", "public_dataset", "data_dir", "init_from", "input", "exported")
_PATHS = (*_INPUT_PATHS, "workdir", "output", "plot", "forest")


class Flag(NamedTuple):
    """The description of one flag.

    Attributes:
        name: The flag's name, without dashes.
        kind: `bool`, `int`, `float`, `str`, or `tuple` for a list with commas.
        default: The value when the flag is not given.
        help: What `--help` and the manual say about the flag.
    """

    name: str
    kind: type
    default: Any
    help: str


WORKDIR = Flag("workdir", str, None, "The run's folder.")
MOVED_DATA = (
    Flag("dataset", str, None, "The run's data file, if that file has moved."),
    Flag("data_dir", str, None, "The folder of the run's named data set, if that has moved."),
)
LEAVERS = Flag("clients", tuple, None, "The ids of the clients that leave.")
ROWS_AND_CLASSES = (
    Flag(
        "rows",
        tuple,
        None,
        "Rows to forget, or ranges such as 10-19, counting from 0 in the data as it is now.",
    ),
    Flag("classes", tuple, None, "Classes to forget, by their labels in the data."),
)
CLUSTER = (
    Flag(
        "coordinator_address",
        str,
        None,
        "HOST:PORT of process 0. Under srun and on TPU VMs, this flag, --num_processes and "
        "--process_id are found automatically.",
    ),
    Flag("num_processes", int, None, "The number of processes in this job."),
    Flag("process_id", int, None, "The number of this process, counting from 0."),
    Flag("heartbeat_seconds", int, 60, "How long a process may be silent before the job fails."),
)


class NamesFlag(flags.Flag[Any]):
    """A list with commas that adds up when repeated, and remembers how each part was written."""

    def parse(self, argument: Any) -> None:
        earlier = self.value.written if isinstance(self.value, Names) else {}
        super().parse(argument)
        self.value = Names({**earlier, argument.strip(): self.value or []})


def define(values: flags.FlagValues, described: Iterable[Flag]) -> None:
    """Defines flags with absl. A flag that takes a path refuses a URL.

    Args:
        values: Where the flags are defined.
        described: The flags, in the order in which `--help` lists them.
    """
    for name, kind, default, text in described:
        if isinstance(default, tuple):
            default = [str(item) for item in default]
        if kind is tuple and name.endswith(_LISTS_OF_NAMES):
            flag = NamesFlag(flags.ListParser(), flags.CsvListSerializer(","), name, default, text)
            flags.DEFINE_flag(flag, values)
        else:
            _DEFINE[kind](name, default, text, flag_values=values)
        if name in _PATHS:
            _refuse_urls(values, name)


def from_configs(*configs: Any) -> list[Flag]:
    """One flag for each field of some dataclasses.

    Args:
        *configs: Subclasses of `Options`, whose fields carry their help and their rules.
    """
    described = []
    for config in configs:
        for field in dataclasses.fields(config):
            text = field.metadata["help"]
            rule = field.metadata["rule"]
            if rule and rule.wording.startswith("one of"):
                text += f" {rule.wording.capitalize()}."
            described.append(Flag(field.name, value_type(field), field.default, text))
    return described


def given(values: flags.FlagValues, but: Collection[str] = ()) -> dict[str, Any]:
    """The flags that the user set, as keywords for `Run`.

    Defaults are left out, so that a preset or the stored run can supply those values.

    Args:
        values: The parsed flags.
        but: Flags to leave out, besides `--json`, `--workdir` and the flags of a cluster.
    """
    skipped = {"json", "workdir", *(flag.name for flag in CLUSTER), *but}
    names = [name for name in values if name not in skipped]
    return {name: values[name].value for name in names if values[name].present}


def required(values: flags.FlagValues, name: str) -> Any:
    """The value of a flag that the command cannot do without.

    Args:
        values: The parsed flags.
        name: The flag's name. If the flag is missing or empty, the error quotes its help.
    """
    if not values[name].value:
        raise InputError(f"--{name} is required: {values[name].help}")
    return values[name].value


def path(values: flags.FlagValues, name: str = "workdir") -> Path:
    """The value of a required flag as a path, with `~` expanded.

    Args:
        values: The parsed flags.
        name: The flag's name.
    """
    return Path(required(values, name)).expanduser()


def _refuse_urls(values: flags.FlagValues, name: str) -> None:
    flags.register_validator(
        name, lambda text: bool(files.local_path(text or "", name)), flag_values=values
    )
