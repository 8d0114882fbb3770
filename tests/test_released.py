"""All that commit b517fbc offered, as `released.json` lists it, is still there.

In a listed signature, `:` marks a keyword-only argument and `=` one with a default.
"""

import importlib
import inspect
import json
import operator
import re
from pathlib import Path

import pytest

from fedjax_unlearn import cli
from tests import samples

RELEASED = json.loads((Path(__file__).parent / "released.json").read_text())


@pytest.mark.parametrize("package", sorted({name.split(".")[0] for name in RELEASED["names"]}))
def test_names_take_the_same_calls(package):
    module = importlib.import_module(f"fedjax_unlearn.{package}")
    for name, listed in RELEASED["names"].items():
        if not name.startswith(f"{package}."):
            continue
        path = name.removeprefix(f"{package}.")
        found = operator.attrgetter(path)(module)
        assert path.split(".")[0] in module.__all__
        if not listed:
            continue
        signature = inspect.signature(found)
        # A Flax module has a `parent` that the list leaves out.
        signature = signature.replace(
            parameters=[p for p in signature.parameters.values() if p.name != "parent"]
        )
        own = ["self"] * ("self" in signature.parameters)
        arguments = [one for one in listed.split() if not one.startswith("*")]
        for given in (arguments, [one for one in arguments if "=" not in one]):
            positional = own + [one.strip("=") for one in given if ":" not in one]
            keywords = [one.strip(":=") for one in given if ":" in one]
            bound = signature.bind(*positional, **{key: key for key in keywords}).arguments
            assert all(bound.get(key) == key for key in positional), name


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_have_their_flags(command, capsys):
    assert cli.main([*command.split(), "--help"]) == 0
    found = re.findall(r"^ +--(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert set(RELEASED["flags"][command].split()) <= set(found)


def paths(value, prefix=""):
    if isinstance(value, list):
        return {path for one in value for path in paths(one, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {path for key, one in items for path in {prefix + key} | paths(one, f"{prefix}{key}.")}


def test_results_have_their_keys(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    samples.save_clients("data.npz", "abcdef")
    samples.save_clients("rest.npz", "bcdef")
    for line, keys in RELEASED["json"].items():
        assert cli.main([*line.split(), "--workdir=w", "--json"]) == 0
        assert set(keys.split()) <= paths(json.loads(capsys.readouterr().out)), line


def test_its_example_method_still_runs(run):
    """`released_method.py` is that commit's example, unchanged."""
    assert (
        run.forget(["a"], "tests.released_method:subtract_all")["info"]["rounds_with_leavers"] == 6
    )
