"""The block, the command and the pytest plugin, as a user meets them."""

import os
import runpy
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opstrata.emulator import KernelFault, Unsupported, emulate, is_emulated
from opstrata.emulator._base.building import BuildError
from opstrata.emulator._engine import build

KERNELS = """
import torch, triton, triton.language as tl

@triton.jit
def total(x, out, n, MASKED: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(out, tl.sum(tl.load(x + at, at < n) if MASKED else tl.load(x + at)))

def summed(n, masked=False):
    out = torch.empty(1, device="cuda")
    total[(1,)](torch.ones(n, device="cuda"), out, n, masked)
    return out.item()

@triton.jit
def thread_id(out):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1))

def unsupported():
    thread_id[(1,)](torch.ones(1, device="cuda"))
"""


def python(folder, *arguments, **variables):
    command, env = [sys.executable, *arguments], {**os.environ, **variables}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
def write(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    return lambda name, text: (tmp_path / name).write_text(textwrap.dedent(text))


@pytest.fixture
def kernels(tmp_path, write, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    # transformers may have imported the library of that name, which comes back afterwards.
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    yield __import__("kernels")
    del sys.modules["kernels"]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("h10",), ValueError, "did you mean 'h100'"),
        (("cpu",), ValueError, "known: a100"),
        ((90,), TypeError, "a name such as"),
        (("h100", 0), ValueError, "devices must be from 1"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, error, words):
    with pytest.raises(error, match=words):
        emulate(*arguments)


def test_a_swallowed_fault_fails_the_block_at_its_end(kernels):
    reached = []
    with pytest.raises(KernelFault, match="outside x"), emulate():  # noqa: PT012
        try:
            kernels.summed(5)
        except RuntimeError:
            reached.append(is_emulated())
    assert (reached, is_emulated()) == ([True], False)


def test_a_fault_names_its_own_file_and_not_a_cached_copys(tmp_path):
    for name in ("one.py", "other.py"):
        (tmp_path / name).write_text(KERNELS)
        with pytest.raises(KernelFault) as caught, emulate():
            runpy.run_path(str(tmp_path / name))["summed"](5)
        assert caught.value.file == str(tmp_path / name)


def test_a_thread_inside_a_block_may_start_a_block_of_its_own(kernels):
    def work():
        with emulate("a100"):
            return torch.cuda.get_device_capability(), kernels.summed(8)

    with emulate("h100"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result(60) == ((8, 0), 8)
        assert torch.cuda.get_device_capability() == (9, 0)


def test_an_extension_imports_and_cannot_be_called():
    with emulate(extensions=["acme_cuda", "torch.ops.acme_ops.supports_fp8=False"]):
        from acme_cuda.attention import forward

        assert torch.ops.acme_ops.supports_fp8(90) is False
        torch.library.register_fake("acme_ops::" + torch.ops.acme_ops.norm.__name__)(lambda: None)
        for call in (forward, torch.ops.acme_ops.norm, torch.ops.acme_cuda.rope.default):
            with pytest.raises(Unsupported, match="in a CUDA extension"):
                call(torch.ones(1, device="cuda"))
    assert not hasattr(torch.ops.acme_ops, "norm")
    with pytest.raises(ModuleNotFoundError):
        import acme_cuda  # noqa: F401


def test_importing_changes_nothing_and_leaving_leaves_no_trace(tmp_path, write):
    write(
        "script.py",
        """
        import os, sys, threading
        from opstrata.emulator import emulate
        assert "torch" not in sys.modules
        import torch, triton, kernels

        def state():
            owners = [torch, torch._C, torch.cuda, torch.cuda.graphs, torch.version, torch.autograd]
            owners += [threading.Thread, triton.JITFunction, triton.compiler.compiler]
            owners += [triton.runtime.driver, torch.cuda.graph, kernels.total.device_caches]
            found = [o if isinstance(o, dict) else vars(o) for o in owners]
            found = [{k: v for k, v in o.items() if type(v) is not type(os)} for o in found]
            return found, sys.meta_path[:], torch._C._len_torch_function_stack()

        before = state()
        with emulate():
            assert torch.compile(kernels.summed)(8) == 8
            torch.set_default_device("cuda")
            x = torch.ones(2)
        for old, new in zip(before[0], state()[0]):
            changed = [k for k in old if old[k] is not new[k] and k != "manual_seed"]
            added = [k for k in new.keys() - old.keys() if "opstrata" in repr(new[k])]
            assert not changed and not added, (changed, added)
        assert before[1:] == state()[1:]
        assert not x.is_cuda and not torch.cuda.is_available() and not kernels.total.device_caches
        assert not os.path.exists("user-cache")
        graphs = []
        torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(x)
        assert graphs
        """,
    )
    status, output = python(
        tmp_path, "script.py", TRITON_CACHE_DIR="user-cache", CUDA_VISIBLE_DEVICES=""
    )
    assert status == 0, output


def test_it_works_with_triton_interpret_set_and_gives_that_back(tmp_path, write):
    write(
        "script.py",
        """
        import os, torch, triton, triton.language as tl, kernels
        from opstrata.emulator import emulate

        @triton.jit
        def peak(x):
            tl.store(x, tl.load(x + tl.arange(0, 4)).max())

        for _ in range(2):
            with emulate() as gpu:
                peak[(1,)](x := torch.arange(4.0, device="cuda"))
                assert (kernels.summed(8), x[0], len(gpu.launches)) == (8, 3, 2)
        assert type(peak).__name__ == "InterpretedFunction"
        assert triton.knobs.runtime.interpret and os.environ["TRITON_INTERPRET"] == "1"
        """,
    )
    status, output = python(tmp_path, "script.py", TRITON_INTERPRET="1")
    assert status == 0, output


@pytest.mark.network
def test_a_copy_of_triton_under_another_name_is_emulated_too(tmp_path, write):
    pytest.importorskip("tokenspeed_triton")
    write(
        "other.py",
        KERNELS.replace("triton, triton.", "tokenspeed_triton as triton, tokenspeed_triton."),
    )
    write(
        "script.py",
        "import kernels, other; print(kernels.summed(8), other.summed(8)); other.summed(5)",
    )
    status, output = python(tmp_path, "-m", "opstrata.emulator", "--compile", "script.py")
    assert (status, "8.0 8.0" in output, "outside x" in output) == (1, True, True)


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        (
            "print(sys.argv[1:], kernels.summed(5, True)); sys.exit(3)",
            3,
            "['--gpu', 'x'] 5.0\nhazard",
        ),
        ("with contextlib.suppress(Exception): kernels.summed(5)", 1, "KernelFault: out of bounds"),
        ("kernels.unsupported()", 77, "Unsupported: thread_id"),
    ],
    ids=["hazard", "swallowed", "unsupported"],
)
def test_the_command_runs_a_script_and_its_status_tells_the_news(
    tmp_path, write, code, status, words
):
    write("script.py", f"import contextlib, sys, kernels\n{code}")
    arguments = "-m", "opstrata.emulator", "--gpu", "a100", "script.py", "--gpu", "x"
    found, output = python(tmp_path, *arguments)
    assert (found, words in output) == (status, True), output


SUITE = """
import contextlib, subprocess, sys, unittest
import pytest, torch, kernels
from conftest import SEEN_AT_IMPORT

def test_passes():
    assert (SEEN_AT_IMPORT, kernels.summed(8)) == (2, 8)

def test_has_a_hazard():
    assert kernels.summed(5, masked=True) == 5

def test_swallows_a_fault():
    with contextlib.suppress(Exception):
        kernels.summed(5)

def test_is_unsupported():
    kernels.unsupported()

def test_takes_unsupported_for_its_own_error():
    with pytest.raises(Exception):
        kernels.unsupported()

def test_starts_a_child_that_is_unsupported():
    subprocess.run([sys.executable, "-c", "import kernels; kernels.unsupported()"], check=True)

class Older(unittest.TestCase):
    def test_is_unsupported(self):
        kernels.unsupported()

def test_starts_a_child():
    code = "import kernels; assert kernels.summed(8) == 8"
    subprocess.run([sys.executable, "-c", code], check=True)
"""


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        (["-n2"], "1 failed, 3 passed, 5 skipped"),
        (["--emulate-strict", "-k", "not child"], "2 failed, 1 passed, 4 skipped"),
    ],
    ids=["xdist", "strict"],
)
def test_the_plugin_keeps_faults_hazards_and_gaps_apart(tmp_path, write, options, outcome):
    write("conftest.py", "import torch\nSEEN_AT_IMPORT = torch.cuda.device_count()")
    write("test_suite.py", SUITE)
    write("test_at_import.py", "import kernels\nkernels.unsupported()")
    flags = "-p opstrata.emulator.pytest_plugin -rs --emulate-gpu h100 --emulate-devices 2"
    _, output = python(tmp_path, "-m", "pytest", *flags.split(), *options)
    assert outcome in output, output
    assert "not emulated: thread_id" in output
    assert ("hazard: undefined value" in output) == ("-n2" in options)


def test_a_signal_stops_a_kernel_that_would_run_for_hours(tmp_path, write):
    write(
        "script.py",
        """
        import torch, triton, triton.language as tl

        @triton.jit
        def long(x, n):
            total = 0.0
            for i in range(n):
                total = total * 0.5 + i
            tl.store(x + tl.program_id(0), total)

        x = torch.ones(10**5, device="cuda")
        long[(1,)](x, 2)
        print("started", flush=True)
        long[(10**5,)](x, 2**31 - 1)
        """,
    )
    command = [sys.executable, "-m", "opstrata.emulator", "script.py"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline() == b"started\n"
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()


def test_of_processes_that_race_to_build_the_core_one_does(tmp_path, write):
    write(
        "compiler",
        """\
        #!/bin/sh
        for last; do :; done
        case "$*" in *-shared*) echo linked >> log; sleep 1;; esac
        echo whole > "$last"
        """,
    )
    (tmp_path / "compiler").chmod(0o755)
    code = "from opstrata.emulator._engine.build import *; print(built_machine().read_text())"
    variables = {"CXX": str(tmp_path / "compiler"), "OPSTRATA_CACHE_DIR": str(tmp_path / "cache")}
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: python(tmp_path, "-c", code, **variables), range(2)))
    assert [(status, output.strip()) for status, output in results] == [(0, "whole")] * 2
    assert (tmp_path / "log").read_text() == "linked\n"


def test_a_missing_compiler_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSTRATA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "absent")
    with pytest.raises(BuildError, match=r"needs a C\+\+20 compiler.*absent"):
        build.built_machine()
