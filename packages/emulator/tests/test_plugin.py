"""The pytest plugin: each test's outcome, the summary and the report."""

import json
import re

import pytest

pytestmark = pytest.mark.sampled(1)

PYTEST = ("-m", "pytest", "-p", "opstrata.emulator.pytest_plugin", "--emulate-gpu", "h100", "-v")

# Each test's name starts with the outcome that it must have.
SUITE = """
import contextlib, multiprocessing, subprocess, sys, unittest
import pytest, torch, kernels
from conftest import SEEN_AT_IMPORT
from opstrata.emulator import KernelFault, current_gpu, emulate

def swallow(function, *args):
    with contextlib.suppress(Exception):
        function(*args)

def forked(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join()
    return child.exitcode

@pytest.fixture
def with_a_gap():
    swallow(kernels.unsupported)

def test_passed_plainly():
    assert (SEEN_AT_IMPORT, kernels.summed(8)) == (2, 8)

def test_passed_without_a_launch():
    pass

def test_passed_with_a_hazard():
    assert kernels.summed(5, masked=True) == 5

def test_passed_in_a_block_of_its_own():
    with emulate():
        kernels.summed(8)

def test_passed_with_a_fault_that_it_expects():
    with pytest.raises(KernelFault):
        kernels.summed(5)
    current_gpu().faults.clear()

def test_passed_with_a_launch_in_a_child():
    assert forked(kernels.summed, 8) == 0

def test_failed_for_a_swallowed_fault():
    swallow(kernels.summed, 5)

def test_failed_for_a_fault_that_a_child_swallowed():
    forked(swallow, kernels.summed, 5)

def test_failed_after_a_gap():
    swallow(kernels.unsupported)
    assert 1 == 2

def test_failed_after_a_gap_in_a_fixture(with_a_gap):
    assert 1 == 2

def test_failed_after_a_gap_in_a_child():
    assert forked(swallow, kernels.unsupported) == 1

def test_failed_in_a_fallback():
    try:
        kernels.unsupported()
    except Exception:
        {}["fallback"]

def test_failed_before_a_gap_in_its_clean_up():
    try:
        assert 1 == 2
    finally:
        kernels.unsupported()

def test_failed_for_a_fault_that_its_own_block_turns_into_a_skip():
    with emulate():
        swallow(kernels.summed, 5)
        pytest.skip("the kernel is unavailable")

def test_skipped_for_a_gap_in_a_block_of_its_own():
    with emulate():
        swallow(kernels.unsupported)

def test_skipped_plainly():
    kernels.unsupported()

def test_skipped_for_a_gap_in_a_fixture(with_a_gap):
    pass

def test_skipped_though_it_takes_the_gap_for_its_own_error():
    with pytest.raises(Exception):
        kernels.unsupported()

@pytest.mark.parametrize("keeps_cause", [False, True])
def test_skipped_for_a_wrapped_gap(keeps_cause):
    try:
        kernels.unsupported()
    except Exception as error:
        raise RuntimeError("the backend failed") from (error if keeps_cause else None)

def test_skipped_for_a_spawned_child():
    subprocess.run([sys.executable, "-c", "import kernels; kernels.unsupported()"], check=True)

def test_skipped_for_a_forked_child():
    assert forked(kernels.unsupported) == 0

class Older(unittest.TestCase):
    def test_skipped_under_unittest(self):
        kernels.unsupported()
"""


@pytest.mark.exhaustive
def test_faults_hazards_and_gaps_are_kept_apart_under_xdist(tmp_path, python, write):
    write("conftest.py", "import torch\nSEEN_AT_IMPORT = torch.cuda.device_count()")
    write("test_suite.py", SUITE)
    write("test_at_import.py", "import kernels\nkernels.unsupported()")
    _, output = python(*PYTEST, "-rs", "-n2", "--emulate-devices=2", "--emulate-report=report.json")
    outcomes = re.findall(r"\] ([A-Z]+) test_suite.py::\S*?(test_([a-z]+)\S*)", output)
    assert [name for found, name, meant in outcomes if found.lower() != meant] == [], output
    assert "8 failed, 6 passed, 10 skipped" in output, output
    assert output.count("Unsupported, which was caught") == 5
    assert "not emulated: thread_id" in output
    assert "hazard: undefined value" in output
    assert "1 of 6 passing tests launched nothing" in output
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["launches"], len(report["faults"])) == ({"total": 8}, 1)


def test_the_summary_shows_what_was_allowed_or_expected_to_fail(python, write):
    write("pytest.ini", "[pytest]\nemulate_allow = race:* undefined:total")
    write(
        "test_suite.py",
        """
        import pytest, torch, kernels

        def test_has_an_allowed_hazard():
            kernels.summed(5, masked=True)

        def test_has_a_hazard():
            kernels.total[(1,)](torch.empty(8, device="cuda"), torch.ones(1).cuda(), 8, False)

        @pytest.mark.xfail
        def test_is_expected_to_fail():
            kernels.summed(5)

        def test_needs_a_preset():
            import sgl_kernel
        """,
    )
    _, output = python(*PYTEST, "--emulate-strict", "--emulate-allow", "hang:*")
    summary = output.partition("= emulated ")[2]
    assert "2 failed, 1 passed, 1 xfailed" in summary, output
    assert re.search(r"KernelFault: out of bounds.*\n  first in \S*expected_to_fail", summary)
    assert "allowed fault: undefined value" in summary
    assert "--emulate-preset sglang" in summary


@pytest.mark.parametrize("option", ["--emulate-allow=race:*", "--emulate-devices=0"])
def test_the_other_options_need_a_gpu(python, option):
    status, output = python("-m", "pytest", "-p", "opstrata.emulator.pytest_plugin", option)
    assert (status, "need --emulate-gpu" in output) == (pytest.ExitCode.USAGE_ERROR, True)


@pytest.mark.exhaustive
def test_the_report_is_written_when_a_watchdog_ends_the_run(tmp_path, python, write):
    write("test_suite.py", "import os, kernels\ndef test_hangs(): kernels.summed(8); os._exit(9)")
    status, output = python(*PYTEST, "--emulate-report=report.json")
    assert status == 9, output
    assert json.loads((tmp_path / "report.json").read_text())["launches"] == {"total": 1}
