import importlib
import itertools
import os
import subprocess
import sys
import textwrap

import pytest
import torch

from opstrata.core import configure_custom_ops, load_profile

_numbers = itertools.count()


@pytest.fixture
def ns():
    """A namespace that no other test has used, since an op is never unregistered."""
    return f"core_test{next(_numbers)}"


@pytest.fixture(autouse=True)
def _defaults():
    yield
    load_profile(None)
    configure_custom_ops(None)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module and imports it, or reloads it if that name was written before."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = []

    def write(name, source):
        header = "import torch\nfrom torch import Tensor\nfrom opstrata.core import *\n"
        (tmp_path / f"{name}.py").write_text(header + textwrap.dedent(source))
        importlib.invalidate_caches()
        names.append(name)
        if name in sys.modules:
            return importlib.reload(sys.modules[name])
        return importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def run_python(tmp_path):
    """Runs a script in a new process and returns what it printed."""

    def run(source, *args, **env):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        done = subprocess.run(
            [sys.executable, script, *args],
            env={**os.environ, **env},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
