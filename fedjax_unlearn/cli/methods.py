"""Removal methods' settings as flags, which come from their factories' signatures.

Looking at a factory loads JAX, which `--help` and the launcher do without. So the built-in methods'
settings are also listed in `methods.json`, which `make flags` writes and a test keeps true.
"""

import functools
import importlib.resources
import json
import re
from typing import Any

from absl import flags

from fedjax_unlearn.cli import options


@functools.cache
def listed() -> dict[str, list[Any]]:
    """For each built-in method, its settings' flags, defaults, types and help."""
    return json.loads((importlib.resources.files(__package__) / "methods.json").read_bytes())


def inspected(*names: str) -> dict[str, list[Any]]:
    """The same from the factories themselves, for these methods or all built-in ones."""
    from fedjax_unlearn.unlearning import methods

    return {
        name: [list(one) for one in methods.settings_of(name).values()]
        for name in names or methods.METHODS
    }


def define_flags(values: flags.FlagValues, args: list[str]) -> None:
    """Defines the settings of the built-in methods, and of the plug-ins that the arguments name."""
    words = " ".join(values.read_flags_from_files(args, force_gnu=True))
    named = ",".join(re.findall(r"(?:^| )--?methods?[= ](\S+)", words)).split(",")
    plug_ins = [name for name in named if ":" in name]
    for settings in (listed() | (inspected(*plug_ins) if plug_ins else {})).values():
        for flag, default, kind, text in settings:
            if flag not in values:
                options.define(values, flag, options.TYPES[kind], default, text)


if __name__ == "__main__":
    entries = [
        f' "{name}": {json.dumps(own, ensure_ascii=False)}' for name, own in inspected().items()
    ]
    print("{", ",\n".join(entries).replace("], [", "],\n  ["), "}", sep="\n")
