"""Turns the settings of removal methods into flags, such as `--coupled_witnesses`.

A setting is an argument of a method's factory. Importing a factory loads JAX, which would make
`--help` and the launcher several times slower. So the built-in factories are read from their source
with `ast`, and a test checks the result against `unlearning.methods.settings_of`. A plug-in is
imported, and only when the command line names it.
"""

import ast
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from fedjax_unlearn.cli.options import Flag

_REGISTRY = "fedjax_unlearn.unlearning.methods"
_KINDS = {kind.__name__: kind for kind in (bool, float, int, str)}


def flags_for(args: list[str]) -> list[Flag]:
    """The settings of all built-in methods, and of the plug-ins that a command line names.

    Args:
        args: The unparsed arguments. Any `--flagfile` among them is searched too.
    """
    found = {flag.name: flag for own in built_in().values() for flag in own}
    words = " ".join(flags.FlagValues().read_flags_from_files(args, force_gnu=True))
    for name in ",".join(re.findall(r"(?:^| )--?methods?[= ](\S+)", words)).split(","):
        if ":" in name:
            from fedjax_unlearn.unlearning.methods import settings_of

            for flag, default, kind, text in settings_of(name).values():
                found.setdefault(flag, Flag(flag, _KINDS[kind], default, text))
    return list(found.values())


@functools.cache
def built_in() -> dict[str, list[Flag]]:
    """The flags of each built-in method, by the method's name."""
    registry = _top_level(_REGISTRY)["METHODS"]
    return {
        key.value: list(_settings(key.value, *_definition(_REGISTRY, factory)))
        for key, factory in zip(registry.keys, registry.values, strict=True)
    }


def _settings(method: str, module: str, factory: ast.FunctionDef) -> Iterator[Flag]:
    """A flag for each argument of a factory that defaults to a number, a truth value or text."""
    entries = re.findall(r"^ {4}(\w+): (.+(?:\n {8}.+)*)", ast.get_docstring(factory) or "", re.M)
    texts = {name: " ".join(text.split()) for name, text in entries}
    signature = factory.args
    with_defaults = signature.args[len(signature.args) - len(signature.defaults) :]
    defaults = [*signature.defaults, *signature.kw_defaults]
    for argument, node in zip(with_defaults + signature.kwonlyargs, defaults, strict=True):
        kind = re.search(
            r"\b(bool|float|int|str)\b", ast.unparse(argument.annotation or ast.Pass())
        )
        if kind and node:
            text = texts.get(argument.arg, f"A setting of {method}.")
            yield Flag(f"{method}_{argument.arg}", _KINDS[kind[1]], _value(module, node), text)


def _value(module: str, node: ast.expr) -> Any:
    """Evaluates a default: a literal, a quotient such as `1 / 3`, or the name of a constant."""
    if isinstance(node, ast.Name | ast.Attribute):
        return _value(*_definition(module, node))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return _value(module, node.left) / _value(module, node.right)
    return ast.literal_eval(node)


def _definition(module: str, reference: ast.expr) -> tuple[str, Any]:
    """Follows `name` or `imported.name` to the module and the node that define the name."""
    first, *rest = ast.unparse(reference).split(".")
    found = _top_level(module)[first]
    while isinstance(found, str):
        module, _, name = ".".join([found, *rest]).rpartition(".")
        found = _top_level(module)[name]
        rest = []
    return module, found


@functools.cache
def _top_level(module: str) -> dict[str, Any]:
    """A module's names. Each has its function's or value's node, or the path of its import."""
    path = Path(__file__).parents[2].joinpath(*module.split("."))
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    names: dict[str, Any] = {}
    for node in ast.parse(source.read_bytes()).body:
        match node:
            case ast.FunctionDef(name):
                names[name] = node
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=value):
                names[name] = value
            case ast.ImportFrom(origin, aliases):
                names |= {one.asname or one.name: f"{origin}.{one.name}" for one in aliases}
    return names
