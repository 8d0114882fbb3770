"""Runs the manual: each page's `python` and `console` blocks, in order, in an empty folder."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fedjax_unlearn import cli

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(
        r"^```(python|console)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    )


def marked(page):
    is_quick = page.name == "README.md"
    return pytest.param(page, id=page.name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if blocks(page)])
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    namespace = {}
    for kind, code in blocks(page):
        if kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in re.findall(r"^\$ (.*)", code.replace("\\\n", " "), re.MULTILINE):
            if line.startswith("fedjax-unlearn ") and not set(line) & set("|>$"):
                assert cli.main(shlex.split(line, comments=True)[1:]) == 0, line
            else:
                subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
