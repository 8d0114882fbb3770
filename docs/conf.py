"""Sphinx's settings for `make docs`, and the pages that are generated from the source."""

import importlib
import pkgutil
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

ROOT = Path(__file__).parents[1]
GENERATED = ROOT / "docs" / "generated"
sys.path.insert(0, str(ROOT))

import fedjax_unlearn  # noqa: E402
import launch.cli  # noqa: E402
from fedjax_unlearn import cli  # noqa: E402

project = "fedjax_unlearn"
release = fedjax_unlearn.__version__

# No extension or theme here fetches anything, in building or in viewing.
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
smartquotes = False  # It would turn the two hyphens of a flag into a dash.
highlight_language = "text"

default_role = "literal"  # Docstrings put code in single backticks, as Markdown does.
# scikit-learn adds these methods to the forest, with links into its own manual.
autodoc_default_options = {"exclude-members": "set_fit_request, set_score_request"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
napoleon_attr_annotations = False
add_module_names = False

html_theme = "furo"
html_title = project
html_static_path = ["static"]
html_css_files = ["layout.css"]
html_show_copyright = False
html_copy_source = False


def _write(path: str, *lines: str) -> None:
    page = GENERATED / path
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text("\n".join(lines) + "\n")


def _directive(name: str, member: Any) -> str:
    if isinstance(member, type):
        return f".. autoclass:: {name}\n   :members:\n"
    if callable(member):
        return f".. autofunction:: {name}\n"
    return f".. py:data:: {name}\n   :value: {member!r}\n"


def _write_api() -> None:
    """Writes a page for each public package, with every name in its `__all__`."""
    for found in pkgutil.iter_modules(fedjax_unlearn.__path__):
        if found.name.startswith("_") or not found.ispkg:
            continue
        package = importlib.import_module(f"fedjax_unlearn.{found.name}")
        title = f"``{found.name}``"
        heading = [title, "=" * len(title), "", f".. automodule:: {package.__name__}", ""]
        # automodule's own list of members would miss the names that a package imports lazily.
        members = [_directive(name, getattr(package, name)) for name in package.__all__]
        if found.name == "bridge":
            members.append(f".. automodule:: {package.__name__}.flower\n   :members:\n")
        _write(f"api/{found.name}.rst", *heading, *members)


def _as_markdown(text: str) -> str:
    """Sets the flags in a help text as code, and escapes the rest."""
    parts = re.split(r"(`[^`]+`|--\w+(?:=[\w:]+)?)", text)
    parts[::2] = [re.sub(r"([\\*<>\[\]|])", r"\\\1", part) for part in parts[::2]]
    parts[1::2] = [f"`{part.strip('`')}`" for part in parts[1::2]]
    return "".join(parts)


def _write_commands() -> None:
    """Writes a page for each command, with a table of its flags."""
    for number, command in enumerate(cli.describe_commands()):
        rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
        for flag in command["flags"]:
            default = f"`{flag['default']}`" if flag["default"] else ""
            meaning = _as_markdown(" ".join(flag["help"].split()))
            rows.append(f"| `--{flag['name']}` | {default} | {meaning} |")
        # The number keeps the pages in the order of --help.
        path = f"commands/{number:02}-{command['name'].replace(' ', '-')}.md"
        _write(path, f"# `{command['name']}`", "", _as_markdown(command["doc"]), "", *rows)


def _write_launcher() -> None:
    """Writes one page with the help of each of the launcher's actions."""
    lines = ["# `python -m launch`"]
    for action in launch.cli.ACTIONS:
        arguments = [sys.executable, "-m", "launch", action, "--help"]
        text = subprocess.check_output(arguments, cwd=ROOT, text=True)
        text = text.replace(sys.executable, "this interpreter")
        lines += ["", f"## `{action}`", "", "```text", text.strip(), "```"]
    _write("commands/launch.md", *lines)


def _convert_markdown(
    app: Sphinx, kind: str, name: str, member: Any, options: Any, lines: list[str]
) -> None:
    """Rewrites the two Markdown habits of docstrings that reStructuredText cannot read."""

    def as_literal_block(fence: re.Match[str]) -> str:
        return "::\n\n" + textwrap.indent(fence[1], "    ")

    text = re.sub(r"^```\w*\n(.*?)^```", as_literal_block, "\n".join(lines), flags=re.M | re.S)
    # A plural such as `Method`s needs an escaped space after the closing backtick.
    text = re.sub(r"(?<!\w)(`\w+`)(?=\w)", r"\1\\ ", text)
    lines[:] = text.split("\n")


def _skip_tuple_fields(
    app: Sphinx, kind: str, name: str, member: Any, skip: bool, options: Any
) -> bool | None:
    """Leaves out a NamedTuple's fields, which the class's own docstring explains."""
    return True if str(member.__doc__).startswith("Alias for field number") else None


def setup(app: Sphinx) -> None:
    """Writes the generated pages before Sphinx looks for its sources."""
    shutil.rmtree(GENERATED, ignore_errors=True)
    _write_api()
    _write_commands()
    _write_launcher()
    app.connect("autodoc-process-docstring", _convert_markdown)
    app.connect("autodoc-skip-member", _skip_tuple_fields)
