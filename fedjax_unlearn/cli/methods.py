"""The removal methods' settings, read from their source so that `--help` loads no JAX."""

import ast
import functools
import importlib.resources
import re
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """An argument of a method's factory, as a flag."""

    flag: str
    default: Any
    text: str


@functools.cache
def settings() -> dict[str, list[Setting]]:
    """The settings of each method in `unlearning.registry.METHODS`."""
    table = _definition("registry", "METHODS").value
    return {
        name.value: _settings(name.value, _definition(factory.value.id, factory.attr))
        for name, factory in zip(table.keys, table.values, strict=True)
    }


def _definition(module: str, name: str) -> Any:
    """The function or annotated assignment with this name in a module of `unlearning`."""
    source = importlib.resources.files("fedjax_unlearn") / "unlearning" / f"{module}.py"
    return next(
        node
        for node in ast.parse(source.read_bytes()).body
        if (isinstance(node, ast.FunctionDef) and node.name == name)
        or (isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == name)
    )


def _settings(method: str, factory: ast.FunctionDef) -> list[Setting]:
    texts = dict(re.findall(r"^ {4}(\w+): (.+)$", ast.get_docstring(factory) or "", re.MULTILINE))
    return [
        Setting(f"{method}_{argument.arg}", ast.literal_eval(default), texts[argument.arg])
        for argument, default in zip(factory.args.args, factory.args.defaults, strict=True)
    ]
