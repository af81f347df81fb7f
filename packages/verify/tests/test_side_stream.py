"""A launcher that assumes the default stream fails in the `stream` case."""

from functools import partial

import pytest
import torch
from launchers import add, add_reference, randn

from opstrata.emulator import emulate
from opstrata.verify import verify

PAIR = randn(4, 64), randn(4, 64) + 1


def add_on_default_stream(x, y, waits_before, waits_after):
    current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
    if waits_before:
        default.wait_stream(current)
    with torch.cuda.stream(default):
        out = add(x, y)
    if waits_after:
        current.wait_stream(default)
    return out


def verify_waits(before, after, **options):
    launcher = partial(add_on_default_stream, waits_before=before, waits_after=after)
    return verify(launcher, example=PAIR, reference=add_reference, **options)


def test_a_launcher_that_waits_both_ways_is_right():
    report = verify_waits(True, True, case="stream")
    assert report.ok, report
    assert report.results[0].passed == 1


@pytest.mark.parametrize(("before", "after"), [(False, True), (True, False)])
def test_each_missing_wait_is_found(before, after):
    assert verify_waits(before, after, case="plain").ok
    (failure,) = verify_waits(before, after, case="stream").failures
    assert failure.kind == "missing wait"
    assert failure.message.startswith("called on a side stream")
    assert "add_kernel" in failure.message


def test_a_default_run_has_the_case():
    (failure,) = verify_waits(False, False, dtype="float32").failures
    assert (failure.case.split()[-1], failure.kind) == ("stream", "missing wait")


def test_it_is_found_on_the_users_own_gpu():
    with emulate("a100"):
        (failure,) = verify_waits(False, False, case="stream", device="cuda").failures
    assert failure.kind == "missing wait"
