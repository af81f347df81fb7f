"""What child processes launch and find reaches their parent."""

import contextlib
import json
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import pytest

from opstrata.emulator import KernelFault, Kind, Launch, current_gpu, emulate
from opstrata.emulator._session import journal

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
FORKING = multiprocessing.get_context("fork")


def in_child(work):
    child = FORKING.Process(target=work)
    child.start()
    child.join()
    return child.exitcode


def swallow_a_fault(kernels):
    with contextlib.suppress(KernelFault):
        kernels.summed(5)


def test_a_block_fails_for_a_grandchild_that_was_killed(kernels):
    def grandchild():
        kernels.summed(5, masked=True)
        swallow_a_fault(kernels)
        os.kill(os.getpid(), signal.SIGKILL)

    def child():
        kernels.summed(8)
        in_child(grandchild)
        os._exit(len(current_gpu().launches))

    with pytest.raises(KernelFault, match="outside x"), emulate() as gpu:  # noqa: PT012
        kernels.summed(8)
        status = in_child(child)
    assert (status, gpu.launches) == (4, [Launch("total", (1, 1, 1), 0)] * 4)
    assert [hazard.kind for hazard in gpu.hazards] == [Kind.UNDEFINED]


@pytest.mark.parametrize(
    "clear",
    [
        lambda gpu: gpu.faults.clear(),
        lambda gpu: gpu.faults.pop(),
        lambda gpu: setattr(gpu, "faults", []),
    ],
    ids=["clear", "pop", "assign"],
)
def test_a_fault_that_a_child_clears_leaves_its_parents_list(kernels, clear):
    ours, theirs = FORKING.Pipe()

    def work():
        swallow_a_fault(kernels)
        theirs.send("faulted")
        theirs.recv()
        kernels.summed(8)
        clear(current_gpu())

    with emulate() as gpu:
        kernels.summed(8)
        child = FORKING.Process(target=work, daemon=True)
        child.start()
        theirs.close()
        ours.recv()
        meanwhile = len(gpu.faults), len(gpu.launches)
        ours.send("go on")
        child.join()
        assert (meanwhile, gpu.faults, len(gpu.launches)) == ((1, 2), [], 3)


def test_a_journal_does_not_grow_with_the_number_of_launches(tmp_path):
    writer, launch = journal.Writer(tmp_path, ["parent"]), Launch("norm", (8, 1, 1), 0)
    writer.count(launch)
    sizes = {file: file.stat().st_size for file in tmp_path.iterdir()}
    for _ in range(999):
        writer.count(launch)
    assert {file: file.stat().st_size for file in tmp_path.iterdir()} == sizes
    (file,) = tmp_path.glob("*.jsonl")
    assert journal.Reader(file, "parent").read()[1] == {launch: 1000}
    assert journal.Reader(file, "sibling").read() == ([], {})


@pytest.mark.exhaustive
def test_the_command_hears_from_every_descendant_and_each_has_the_preset(tmp_path, python, write):
    write(
        "acme.py",
        """
        from opstrata.emulator import Preset

        preset = Preset(extensions=["acme_cuda"], allow=["undefined:total"])

        @preset.op("acme_cuda", "(Tensor x) -> Tensor")
        def twice(x):
            return x * 2
        """,
    )
    write(
        "script.py",
        """
        import contextlib, multiprocessing, os, signal, sys, torch, kernels

        def spawned():
            import acme_cuda
            assert torch.ops.acme_cuda.twice(torch.ones(1, device="cuda")).item() == 2
            kernels.summed(5, masked=True)
            if os.fork() == 0:
                with contextlib.suppress(Exception):
                    kernels.summed(5)
                with contextlib.suppress(Exception):
                    acme_cuda.rope()
                os._exit(0)
            os.wait()
            os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            if os.fork() == 0:
                kernels.summed(8)
                sys.exit()
            os.wait()
            os.chdir(os.environ["TMPDIR"])
            child = multiprocessing.get_context("forkserver").Process(target=spawned)
            child.start()
            child.join()
        """,
    )
    options = ["--strict", "--preset", "acme.py", "--report", "report.json"]
    script = tmp_path / "script.py"
    # Not under tmp_path, which can be too long for the fork server's socket.
    with tempfile.TemporaryDirectory() as temporary:
        status, output = python("-m", "opstrata.emulator", *options, script, TMPDIR=temporary)
        assert not list(Path(temporary).glob("opstrata*"))
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, report["launches"]) == (1, {"total": 3}), output
    for words in ("KernelFault: out of", "allowed fault: undefined", "Unsupported: acme_cuda.rope"):
        assert output.count(words) == 1, output
    assert [len(report[name]) for name in ("faults", "allowed_faults", "unsupported")] == [1, 1, 1]
    assert "Traceback" not in output


@pytest.mark.exhaustive
def test_the_report_has_what_a_child_did_in_a_block_of_its_own(tmp_path, python, write):
    write(
        "child.py",
        """
        import kernels
        from opstrata.emulator import emulate

        with emulate():
            kernels.summed(5, masked=True)
        """,
    )
    write("script.py", "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])")
    _, output = python("-m", "opstrata.emulator", "--report", "report.json", "script.py")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["launches"], len(report["hazards"])) == ({"total": 1}, 1), output
