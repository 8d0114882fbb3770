"""Flags that several commands share. Those of a config come from its dataclass."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from absl import flags

from fedjax_unlearn._internal import files
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.options import value_type
from fedjax_unlearn.runs.config import Names

CLUSTER_FLAGS = ("coordinator_address", "num_processes", "process_id", "heartbeat_seconds")

_DEFINE: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}
TYPES = {kind.__name__: kind for kind in _DEFINE}
# Lists of these add up when a flag is repeated: none of them may be dropped in silence.
_NAMED = ("clients", "rows", "classes", "columns", "freeze")
_READ = ("dataset", "public_dataset", "data_dir", "init_from", "input", "exported")
_PATHS = (*_READ, "workdir", "output", "plot", "forest")


class NamesFlag(flags.Flag[Any]):
    """A list with commas that may be repeated."""

    def parse(self, argument: Any) -> None:
        earlier = self.value.written if isinstance(self.value, Names) else {}
        super().parse(argument)
        self.value = Names({**earlier, argument.strip(): self.value or []})


def define(values: flags.FlagValues, name: str, kind: type, default: Any, text: str) -> None:
    """Defines one flag; `tuple` means a list with commas."""
    if isinstance(default, tuple):
        default = [str(one) for one in default]
    if kind is tuple and name.endswith(_NAMED):
        flag = NamesFlag(flags.ListParser(), flags.CsvListSerializer(","), name, default, text)
        flags.DEFINE_flag(flag, values)
    else:
        _DEFINE[kind](name, default, text, flag_values=values)
    if name in _PATHS:
        flags.register_validator(
            name, lambda path: bool(files.local_path(path or "", name)), flag_values=values
        )


def define_workdir(values: flags.FlagValues) -> None:
    """Defines `--workdir`."""
    define(values, "workdir", str, None, "The run's folder.")


def define_locations(values: flags.FlagValues) -> None:
    """Defines the flags that point to a moved copy of a run's data."""
    define(values, "dataset", str, None, "The run's data file, if it has moved.")
    define(
        values, "data_dir", str, None, "The folder of the run's named data set, if it has moved."
    )


def define_parts(values: flags.FlagValues) -> None:
    """Defines the flags that name less than whole clients."""
    define(values, "rows", tuple, None, "Rows to forget, counting from 0 in the data as it is now.")
    define(values, "classes", tuple, None, "Classes to forget, by their labels in the data.")


def define_at(values: flags.FlagValues) -> None:
    """Defines `--at`."""
    text = "An earlier model: a round, or before:N for the moment before request N."
    define(values, "at", str, None, text)


def define_exported(values: flags.FlagValues) -> None:
    """Defines `--exported`."""
    define(values, "exported", str, None, 'A folder from "export", in place of --workdir.')


def exported(values: flags.FlagValues) -> Any:
    """The model that `--exported` names, or `None` without that flag."""
    if values.exported is None:
        return None
    if others := [
        name for name in ("workdir", "at", "dataset", "data_dir") if values[name].present
    ]:
        raise InputError(f"--{others[0]} is for a run, and --exported stands in place of one.")
    from fedjax_unlearn.serving import Exported

    return Exported(values.exported)


def define_config(values: flags.FlagValues, *parts: Any) -> None:
    """Defines a flag for each field of these dataclasses."""
    for field in (field for part in parts for field in dataclasses.fields(part)):
        text, rule = field.metadata["help"], field.metadata["rule"]
        if rule and rule.wording.startswith("one of"):
            text += f" {rule.wording.capitalize()}."
        define(values, field.name, value_type(field), field.default, text)


def given(values: flags.FlagValues, but: Collection[str] = ()) -> dict[str, Any]:
    """The flags that the user set, so that the rest can come from a preset or the stored run."""
    names = [name for name in values if name not in {"json", "workdir", *CLUSTER_FLAGS, *but}]
    return {name: values[name].value for name in names if values[name].present}


def required(values: flags.FlagValues, name: str) -> Any:
    """The value of a flag that the command cannot do without."""
    if not values[name].value:
        raise InputError(f"--{name} is required: {values[name].help}")
    return values[name].value


def workdir(values: flags.FlagValues) -> Path:
    """The value of `--workdir`."""
    return Path(required(values, "workdir")).expanduser()
