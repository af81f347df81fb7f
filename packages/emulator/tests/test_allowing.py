"""`allow`: a known fault is listed, and the run goes on."""

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import KernelFault, Kind, emulate


@triton.jit
def racy_copy(x, out, last):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(last, tl.program_id(0) + 1)
    tl.store(out + at, tl.load(x + at))


@triton.jit
def stray(x, out, counts):
    at = tl.arange(0, 32)
    values = tl.load(x + at - 2, at < 30, other=-1.0)
    tl.store(out + at, values)
    tl.store(x + at + 1000, values)
    tl.atomic_add(counts + at, 1)


@triton.jit
def reverse(x, out):
    at = tl.arange(0, 1024)
    tl.store(x + at, at)
    tl.store(out + at, tl.load(x + 1023 - at))


@triton.jit
def wait(flag):
    while tl.atomic_add(flag, 0) == 0:
        pass


def zeros(count):
    return torch.zeros(count, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("race", "KIND:KERNEL"),
        ("race:", "KIND:KERNEL"),
        (":copy", "KIND:KERNEL"),
        ("race:a hang:b", "KIND:KERNEL"),
        (Kind.RACE, "KIND:KERNEL"),
        ("barrier:copy", "matches no kind; known: .*missing_barrier"),
    ],
)
def test_a_malformed_entry_is_refused(entry, words):
    with pytest.raises(ValueError, match=words):
        emulate(allow=[entry])


@pytest.mark.parametrize("strict", [False, True])
def test_a_launch_runs_to_its_end_past_an_allowed_race(strict):
    with emulate(allow="race:racy_*", strict=strict) as gpu:
        x, out = zeros(64) + 7, zeros(64)
        for _ in range(2):
            racy_copy[(8,)](x, out, zeros(1))
        assert out.tolist() == [7] * 64
    assert ([each.kind for each in gpu.allowed_faults], gpu.hazards) == ([Kind.RACE], [])
    assert "this fault is allowed, and the launch went on" in str(gpu.allowed_faults[0])


@pytest.mark.parametrize(
    ("entry", "kind"),
    [("race:*", Kind.OUT_OF_BOUNDS), ("*:racy", Kind.RACE), ("hang:*", Kind.RACE)],
)
def test_any_other_fault_in_the_launch_is_still_raised(entry, kind):
    with pytest.raises(KernelFault) as caught, emulate(allow=[entry]):
        racy_copy[(8,)](zeros(60), zeros(64), zeros(1))
    assert caught.value.kind == kind


def test_lanes_that_are_out_of_bounds_load_zero_and_change_nothing():
    with emulate(allow=["out_of_*:stray"]) as gpu:
        memory, counts = torch.ones(20, device="cuda"), zeros(32)
        out = torch.empty(32, device="cuda")
        stray[(1,)](memory, out, counts[:5])
        assert out.tolist() == [0] * 2 + [1] * 20 + [0] * 8 + [-1] * 2
        assert memory.tolist() == [1] * 20
        assert counts.tolist() == [1] * 5 + [0] * 27
    assert [each.tensor for each in gpu.allowed_faults] == ["x", "x", "counts"]
    assert "without those lanes" in gpu.allowed_faults[0].message


def test_a_missing_barrier_can_be_allowed():
    with emulate(allow=["missing_barrier:reverse"]) as gpu:
        reverse[(1,)](zeros(1024), out := zeros(1024))
        assert out.tolist() == list(range(1023, -1, -1))
    assert [each.kind for each in gpu.allowed_faults] == [Kind.MISSING_BARRIER]


def test_a_launch_that_cannot_go_on_is_said_to_be_cut_short():
    with emulate(allow=["*:wait"]) as gpu:
        wait[(1,)](zeros(1))
        wait[(1, 2**16)](zeros(1))
    assert [each.kind for each in gpu.allowed_faults] == [Kind.HANG, Kind.GRID_LIMIT]
    assert all("cut short" in each.message for each in gpu.allowed_faults)


@pytest.mark.parametrize("strict", [False, True])
def test_a_hazard_is_an_allowed_fault_only_if_it_would_be_a_fault(kernels, strict):
    with emulate(allow=["undefined:total"], strict=strict) as gpu:
        assert kernels.summed(5, masked=True) == 5
    assert (len(gpu.allowed_faults), len(gpu.hazards)) == ((1, 0) if strict else (0, 1))
