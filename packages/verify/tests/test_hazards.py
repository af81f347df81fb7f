"""Each hazard is found in a launcher that has it, and in no other."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from launchers import add, add_reference, randn, row_sums, square_product

from opstrata.emulator import emulate
from opstrata.verify import _triton, verify

PAIR = randn(4, 64), randn(4, 64) + 1
SQUARES = randn(32, 32), randn(32, 32) + 1


def kinds(findings):
    return [finding.kind for finding in findings]


@pytest.mark.parametrize(
    ("variant", "hazards"),
    [
        (None, []),
        ("waits", ["host sync"]),
        ("synchronises", ["host sync"]),
        ("no_device_guard", ["wrong device"]),
    ],
)
def test_host_code_that_waits_or_launches_elsewhere_is_a_hazard(variant, hazards):
    call = partial(verify, partial(add, variant=variant), example=PAIR, reference=add_reference)
    report = call(case="host")
    assert (report.ok, kinds(report.hazards)) == (True, hazards)
    assert kinds(call(case="host", strict=True).failures) == hazards


def test_an_output_that_is_made_on_the_cpu_fails():
    report = verify(partial(add, variant="output_on_cpu"), example=PAIR, case="host")
    assert kinds(report.failures) == ["wrong device"]
    assert "cannot be accessed from Triton" in report.failures[0].message


def test_a_tensor_that_the_function_holds_counts_as_the_gpus_and_stays_where_it_was():
    held = randn(4, 64)
    report = verify(lambda x: add(x, held), example=PAIR[0], case="host")
    assert (report.ok, report.hazards) == (True, [])
    with emulate("h100"):
        assert held.is_cpu


@pytest.mark.parametrize(
    ("variant", "hazards"),
    [(None, []), ("constant_rows", ["recompilation"]), ("block_by_batch", ["batch variance"])],
)
def test_a_binary_for_each_token_count_and_bits_that_depend_on_the_batch(variant, hazards):
    call = partial(verify, partial(row_sums, variant=variant), example=randn(4, 300))
    reports = [
        call(reference=lambda x: x.sum(1), case=f"x_dim0=4 {check}@x_dim0")
        for check in ("binaries", "batch")
    ]
    assert all(reports)
    assert kinds(hazard for report in reports for hazard in report.hazards) == hazards


def test_the_hook_that_a_real_gpu_needs_tells_binaries_apart():
    with emulate("h100"), _triton.launches_on_gpu() as launches:
        for rows in (17, 17, 19):
            row_sums(randn(rows, 8).cuda(), "constant_rows")
    assert launches[0] == launches[1] != launches[2]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("precision", "hazards"), [("tf32", ["tf32"]), ("ieee", [])])
def test_tf32_is_a_hazard_and_no_failure(device, precision, hazards):
    launcher = partial(square_product, precision=precision)
    with emulate("h100"):
        report = verify(launcher, example=SQUARES, reference=torch.mm, device=device, case="plain")
    assert (report.ok, kinds(report.hazards)) == (True, hazards)


def test_tf32_does_not_excuse_a_wrong_product():
    def launcher(a, b):
        return square_product(a, b * 1.03, "tf32")

    with emulate("h100"):
        report = verify(launcher, example=SQUARES, reference=torch.mm, device="cuda", case="plain")
    assert kinds(report.failures) == ["wrong values"]


@triton.jit
def reverse_in_place(x, BARRIER: tl.constexpr):
    at = tl.arange(0, 512)
    values = tl.load(x + at)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + 511 - at, values)


@pytest.mark.parametrize(("barrier", "hazards"), [(False, ["missing barrier"]), (True, [])])
def test_a_missing_barrier_is_a_hazard(barrier, hazards):
    def launcher(x):
        reverse_in_place[(1,)](x, barrier)

    report = verify(
        launcher, example=randn(512), reference=lambda x: x.copy_(x.flip(0)), case="plain"
    )
    assert (report.ok, kinds(report.hazards)) == (True, hazards)
