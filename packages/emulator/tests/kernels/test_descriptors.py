"""Where a GPU has TMA, a tensor descriptor is held to its rules."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from opstrata.emulator import Kind, emulate


@pytest.fixture(autouse=True)
def allocator():
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


@triton.jit(do_not_specialize=["start", "rows", "stride", "column"])
def copy_tile(x, out, start, rows, stride, column):
    source = tl.make_tensor_descriptor(x + start, [rows, 16], [stride, 1], [2, 8])
    tl.store(out + tl.arange(0, 16), source.load([0, column]).reshape(16))


def copied(start=0, rows=2, stride=16, column=0):
    out = torch.empty(16, device="cuda")
    copy_tile[(1,)](torch.arange(64.0, device="cuda"), out, start, rows, stride, column)
    return out[::8].tolist()


@pytest.mark.parametrize(
    ("broken", "words", "line", "on_ampere"),
    [
        ({"start": 2}, "base", 2, [2, 18]),
        ({"stride": 18}, "stride", 2, [0, 18]),
        ({"start": 16, "stride": -16}, "stride", 2, [16, 0]),
        ({"column": 3}, "offset", 3, [3, 19]),
    ],
)
def test_one_that_is_made_in_a_kernel(fault_of, broken, words, line, on_ampere):
    fault = fault_of(copied, **broken)
    assert (fault.kind, words in fault.message) == (Kind.MISALIGNED, True)
    assert fault.line == copy_tile.fn.__code__.co_firstlineno + line
    with emulate("a100"):
        assert copied(**broken) == on_ampere


def test_multiples_of_16_bytes_will_do_and_one_row_needs_no_stride(gpu):
    assert copied(start=4, stride=20, column=4) == [8, 28]
    assert copied(rows=1, stride=17) == [0, 0]


@triton.jit
def clear(target, row):
    target.store([row, 0], tl.full(target.block_shape, 0, target.dtype))


def test_a_store_cannot_start_before_the_tensor(fault_of):
    descriptor = TensorDescriptor.from_tensor(torch.ones(8, 4, device="cuda"), [4, 4])
    clear[(1,)](descriptor, 6)
    assert "negative offset" in fault_of(clear[(1,)], descriptor, -2).message


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("strides", [6, 1]),
        ("strides", [8, 2]),
        ("strides", [2**40, 1]),
        ("block_shape", [4, 2]),
        ("shape", [0, 4]),
    ],
)
def test_one_of_the_hosts_whose_field_is_set_later(fault_of, field, value):
    descriptor = TensorDescriptor.from_tensor(torch.ones(8, 4, device="cuda"), [4, 4])
    clear[(1,)](descriptor, 0)
    setattr(descriptor, field, value)
    fault = fault_of(clear[(1,)], descriptor, 0)
    assert (fault.kind, fault.tensor, str(value) in fault.message) == (
        Kind.MISALIGNED,
        "target",
        True,
    )
