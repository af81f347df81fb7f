"""The block as a user meets it, and what it leaves behind in a process."""

import runpy
import unittest
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opstrata.emulator import KernelFault, current_gpu, emulate, is_emulated
from opstrata.emulator._base.building import BuildError
from opstrata.emulator._engine import build
from opstrata.emulator._session.probing import reporting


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


def test_a_fault_names_its_own_file_and_not_a_cached_copys(tmp_path, write):
    for name in ("one.py", "other.py"):
        write(name, (tmp_path / "kernels.py").read_text())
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


def test_the_current_gpu_is_the_innermost_one_that_a_user_started(kernels):
    before = current_gpu()
    with emulate("h100") as outer:
        with emulate("a100") as inner:
            assert current_gpu() is inner
        with reporting():
            assert current_gpu() is outer
            kernels.summed(8)
        kernels.summed(8)
    assert current_gpu() is before
    assert len(outer.launches) == 2
    assert outer.launches[0] is outer.launches[1]


@pytest.mark.exhaustive
def test_importing_changes_nothing_and_leaving_leaves_no_trace(python, write):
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
        assert x.is_cuda and not torch.cuda.is_available() and not kernels.total.device_caches
        assert not os.path.exists("user-cache")
        graphs = []
        torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(x.cpu())
        assert graphs
        """,
    )
    status, output = python("script.py", TRITON_CACHE_DIR="user-cache", CUDA_VISIBLE_DEVICES="")
    assert status == 0, output


@pytest.mark.exhaustive
def test_it_works_with_triton_interpret_set_and_gives_that_back(python, write):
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
    status, output = python("script.py", TRITON_INTERPRET="1")
    assert status == 0, output


@pytest.mark.network
def test_a_copy_of_triton_under_another_name_is_emulated_too(tmp_path, python, write):
    pytest.importorskip("tokenspeed_triton")
    source = (tmp_path / "kernels.py").read_text()
    write(
        "other.py",
        source.replace("triton, triton.", "tokenspeed_triton as triton, tokenspeed_triton."),
    )
    write(
        "script.py",
        "import kernels, other; print(kernels.summed(8), other.summed(8)); other.summed(5)",
    )
    status, output = python("-m", "opstrata.emulator", "--compile", "script.py")
    assert (status, "8.0 8.0" in output, "outside x" in output) == (1, True, True)


@pytest.mark.exhaustive
def test_of_processes_that_race_to_build_the_core_one_does(tmp_path, python, write):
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
    code = "from opstrata.emulator._engine.build import *; print(built_machine().read_bytes()[:5])"
    variables = {"CXX": str(tmp_path / "compiler"), "OPSTRATA_CACHE_DIR": str(tmp_path / "cache")}
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: python("-c", code, **variables), range(2)))
    assert [(status, output.strip()) for status, output in results] == [(0, "b'whole'")] * 2
    assert (tmp_path / "log").read_text() == "linked\n"


def test_a_missing_compiler_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSTRATA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "absent")
    with pytest.raises(BuildError, match=r"needs a C\+\+20 compiler.*absent"):
        build.built_machine()


@pytest.mark.parametrize("ending", [SystemExit(0), unittest.SkipTest(), pytest.skip.Exception()])
def test_a_swallowed_fault_fails_a_block_that_ends_in_an_exit_or_a_skip(kernels, ending):
    def swallow_and_end():
        with emulate():
            with pytest.raises(KernelFault):
                kernels.summed(5)
            raise ending

    with pytest.raises((KernelFault, type(ending))) as caught:
        swallow_and_end()
    assert caught.type is KernelFault
