"""Follow the tutorial as its reader does: save each file, make each edit, run each command."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "tutorial.md"
PROGRAMS = {"pytest": "pytest", "opstrata": "opstrata.bench"}


def edited(text, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    assert text.count(old) == 1
    return text.replace(old, new)


def without_figures(text):
    """Registers, case counts and column widths vary with Triton's version."""
    return re.sub(r" +", " ", re.sub(r"\d+", "0", text))


def run(session, folder):
    command, *shown = session.splitlines()
    program, *arguments = shlex.split(command.removeprefix("$ "))
    line = [sys.executable, "-m", PROGRAMS[program], *arguments]
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=False)
    for part in re.split(r"\.\.\.|\n", "\n".join(shown)):
        assert without_figures(part).strip() in without_figures(done.stdout), done.stderr
    assert done.returncode == int("failed" in session or "FAILS" in session)


def test_each_command_prints_what_the_tutorial_shows(tmp_path):
    fence = r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```'
    blocks = re.findall(fence, PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    assert {language for language, _, _ in blocks} == {"python", "diff", "console"}
    for language, name, text in blocks:
        if language == "python":
            (tmp_path / name).write_text(text)
        elif language == "diff":
            (tmp_path / name).write_text(edited((tmp_path / name).read_text(), text))
        else:
            run(text, tmp_path)
