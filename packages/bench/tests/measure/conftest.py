from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from opstrata.bench._timing import contention, interleaved, measure
from opstrata.core import load_profile
from opstrata.harness.command import main
from opstrata.harness.loading import load_modules

HERE = Path(__file__).parent


@dataclass
class Run:
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def idle_machine(monkeypatch):
    """No test depends on what else the machine is doing."""
    monkeypatch.setattr(contention, "_waits", dict)


@pytest.fixture
def samples():
    return HERE / "samples"


@pytest.fixture
def acme():
    load_modules([str(HERE / "acme_ops.py")])
    return str(HERE / "acme_ops.py")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, acme):
    """Runs the command in this process, with short timings and a compiler that needs no C++."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(interleaved, "_BATCH_SECONDS", 1e-5)
    monkeypatch.setattr(interleaved, "_MAX_ROUNDS", 5)
    monkeypatch.setattr(measure, "_compiled", lambda op: op.reference)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)

    def run(line, *more):
        if line.startswith("tune"):  # Its child processes know only what the command loads.
            line = line.replace("tune", f"tune --load {acme}", 1)
        with pytest.raises(SystemExit) as caught:
            main([*line.split(), *map(str, more)])
        return Run(caught.value.code, *capsys.readouterr())

    yield run
    load_profile(None)
