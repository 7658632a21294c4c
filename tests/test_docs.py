"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest
from support import BIN, ROOT

from spmd.cli import run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("spmd ")]


def scripts():
    """Each page's examples as one script. Those that import torch make a second one."""
    for page in PAGES:
        for torch in (False, True):
            if examples := [code for code in blocks(page, "python") if ("import torch" in code) == torch]:
                marks = [pytest.mark.torch] * torch
                yield pytest.param("\n".join(examples), marks=marks, id=page.name + "-torch" * torch)


@pytest.mark.parametrize("code", list(scripts()))
def test_python_examples_run(code, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(code)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in commands(page)}))
def test_commands_run(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = shlex.split(line, comments=True)[1:]
    # These start MPI, register ops, or make too many plans to validate each.
    if {"-n", "tune"} & set(words) or any(word.endswith(".py") for word in words):
        assert subprocess.run([BIN / "spmd", *words], capture_output=True).returncode == 0
    else:
        assert run(words) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
