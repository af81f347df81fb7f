"""The manual's examples run, its commands parse, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from opstrata.harness.command import build_app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("packages/*/*.md"))]


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


def pretend_that_the_machine_is_idle(folder, monkeypatch):
    """In child processes. `tune` refuses a busy machine, and other tests run beside this one."""
    folder.mkdir()
    source = "from opstrata.bench._timing import contention\ncontention._waits = dict\n"
    (folder / "sitecustomize.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.mark.sampled("run.README|/ops.md|/emulator.md")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    source = "\n\n".join(blocks(page, "python"))
    if "opstrata.bench" in source:
        pretend_that_the_machine_is_idle(tmp_path / "idle", monkeypatch)
    (tmp_path / "page.py").write_text(source, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


def commands():
    lines = [
        line for page in PAGES for block in blocks(page, "console") for line in block.split("\n")
    ]
    found = [
        re.search(r"(?:^\$? ?|&& )opstrata (.*)|-m opstrata\.(?:bench|verify) (.*)", line)
        for line in lines
    ]
    return sorted({match[1] or match[2] for match in found if match})


@pytest.mark.parametrize("line", commands())
def test_the_commands_have_only_flags_that_exist(line):
    command, *arguments = shlex.split(line, comments=True)
    assert (
        typer.main.get_command(build_app())
        .commands[command]
        .make_context(command, arguments)
        .params
    )


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    # A launch, such as `kernel[grid](x)`, looks like a link.
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))
    prose = re.sub(r"`[^`\n]*`", "", prose)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page_and_ci_runs_its_test_command():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
    assert (ROOT / ".ci" / "run").read_text().splitlines()[-1] in readme
