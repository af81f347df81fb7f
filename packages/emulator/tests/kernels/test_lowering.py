"""Each operation gives what the instructions that Triton emits for it give.

For NVIDIA, the operation's own PTX is cut out of the real build and run as inline assembly. For AMD
the expected values are from the manual of the instruction that is looked for.
"""

import itertools
import math
import re
import runpy

import pytest
import torch
import triton

from opstrata.emulator import Kind, emulate

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
i8, u8, i16, i32, i64 = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
CAST = "x.to(out.dtype.element_ty)"

KERNEL = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def kernel(a, b, c, out):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    x, y, z = tl.load(a + at), tl.load(b + at), tl.load(c + at)
    tl.store(out + at, {})
"""
FLOATS = [0.0, 1e-40, 0.1, 1.0, 1.7, 3.3, 87.6, 140.5, 300.9, 4.1e4, 3e9, 1e19, 3e38, math.inf]
INTEGERS = [0, 1, 7, 8, 31, 32, 63, 64, 300, 2**24 + 2**16 + 1, 2**31, 2**32 + 1]


def edge_values(dtype):
    """Three operands, which between them have each pair of values."""
    numbers = FLOATS if dtype.is_floating_point else INTEGERS
    numbers = [*numbers, *(-each for each in numbers), *[math.nan] * dtype.is_floating_point]
    pairs = torch.tensor(list(itertools.product(numbers, repeat=2)), dtype=torch.float64)
    if not dtype.is_floating_point:
        pairs = pairs.long()
    x, y = pairs[torch.arange(1024) % len(pairs)].to(dtype).T
    return x, y, y.roll(7)


@pytest.fixture
def run(tmp_path):
    """Gives the result of an expression in x, y and z, and the compiled kernel."""
    numbers = itertools.count()

    def call(expression, operands, dtype, **options):
        path = tmp_path / f"kernel{next(numbers)}.py"
        path.write_text(KERNEL.format(expression))
        out = torch.empty(len(operands[0]), dtype=dtype, device="cuda")
        on_gpu = [each.contiguous().cuda() for each in operands]
        kernel = runpy.run_path(str(path))["kernel"]
        return kernel[(len(out) // 32,)](*on_gpu, out, num_warps=1, **options), out.cpu()

    return call


def as_inline_assembly(ptx, expression):
    """The statements between the loads and the store that the stored value depends on."""
    loads = re.findall(r"ld\.global\S*\s+\{?\s*(%\w+)", ptx)
    names = [name for name in "xyz" if re.search(rf"\b{name}\b", expression)]
    store = re.search(r"st\.global\S*\.b(\d+)\s+\[.*\], \{?\s*(%\w+)", ptx)
    needed, kept = {store[2]}, []
    for line in reversed(ptx[: store.start()].splitlines()):
        registers = re.findall(r"%\w+", line)
        if registers and registers[0] in needed - set(loads) and ".reg" not in line:
            needed.update(registers[1:])
            kept.insert(0, " ".join(line.split()))
    moves = [f"mov.b64 {register}, ${n};" for n, register in enumerate(loads, 1)]
    text = " ".join([*moves, *kept, f"mov.b{store[1]} $0, {store[2]};"])
    constraints = ",".join(["=r"] + ["r"] * len(names))
    operands = ", ".join(names)
    element = "out.dtype.element_ty"
    return f"tl.inline_asm_elementwise({text!r}, {constraints!r}, [{operands}], {element}, True, 1)"


def assert_same_bits(found, expected, operands):
    is_same = (found == expected) & (found.signbit() == expected.signbit())
    is_same |= (found != found) & (expected != expected)
    first = int(is_same.int().argmin())
    assert is_same.all(), ([each[first] for each in operands], found[first], expected[first])


def slow(*cases):
    return [pytest.param(*each, marks=pytest.mark.exhaustive) for each in cases]


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("name", "expression", "dtype", "out"),
    [
        ("h100", "x % y", f32, f32),
        ("h100", "x / 1234567.0 + y", f32, f32),
        ("h100", "libdevice.mul_rn(x, y)", f32, f32),
        ("h100", "tl.exp(x)", f32, f32),
        ("h100", "tl.exp2(x)", f32, f32),
        ("h100", "tl.rsqrt(x)", f32, f32),
        ("h100", "tl.floor(x)", f32, f32),
        ("h100", "x * y - tl.maximum(x * y, z)", f32, f32),
        ("h100", "x * y + x * z + (x * y) * z", f32, f32),
        ("h100", "tl.clamp(x, -448.0, 448.0)", f32, f32),
        ("h100", "tl.clamp(x, -y, y)", bf16, bf16),
        ("a100", "tl.clamp(x, -y, y)", f32, f32),
        ("h100", "x << y", i64, i64),
        ("h100", CAST, f32, i64),
        ("h100", CAST, f64, i32),
        ("a100", CAST, i32, bf16),
        *slow(
            *itertools.product(
                ["a100", "h100"],
                ["x + y", "x - y", "x * y", "x / y", "x % y", "x * y + z", "z - x * y", "-x"],
                [f16, bf16, f32, f64],
                [None],
            ),
            *itertools.product(
                ["h100"],
                ["tl.abs(x)", "tl.minimum(x, y)", "tl.maximum(x, y, tl.PropagateNan.ALL)"],
                [f16, f32],
                [None],
            ),
            *itertools.product(
                ["a100", "h100", "b200"],
                ["tl.clamp(x, y, z)", "tl.clamp(x, -y, y, tl.PropagateNan.ALL)", "tl.fma(x, y, z)"],
                [f16, f32],
                [None],
            ),
            *itertools.product(
                ["h100"],
                ["tl.sqrt(x)", "tl.sqrt_rn(x)", "tl.div_rn(x, y)", "tl.ceil(x)", "-(x * y) + z"],
                [f32],
                [None],
            ),
            *itertools.product(
                ["h100"],
                ["libdevice.fast_expf(x)", "libdevice.rsqrt(x)", "libdevice.rint(x)"],
                [f32],
                [None],
            ),
            *itertools.product(["h100"], ["x < y", "x != y", "x >= y"], [f32, i32], [i32]),
            *itertools.product(
                ["h100"],
                ["x << y", "x >> y", "x * y + z", "tl.abs(x)", "tl.minimum(x, y)"],
                [i16, i32, i64],
                [None],
            ),
            *itertools.product(["a100", "h100"], [CAST], [f16, bf16, f32, f64], [i8, u8, i32, i64]),
            *itertools.product(["a100", "h100"], [CAST], [i32, i64], [f16, bf16, f32]),
            *itertools.product(["h100"], [CAST], [f64], [f16, bf16, f32]),
        ),
    ],
    ids=str,
)
def test_an_operation_gives_what_its_ptx_gives(run, name, expression, dtype, out):
    operands = edge_values(dtype)
    with emulate(name):
        compiled, found = run(expression, operands, out or dtype)
        assembly = as_inline_assembly(compiled.asm["ptx"], expression)
        _, expected = run(assembly, operands, out or dtype)
    assert_same_bits(found, expected, operands)


def filled(dtype, *numbers):
    return [torch.tensor([number] * 64, dtype=dtype) for number in (*numbers, 0, 0)[:3]]


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    ("name", "expression", "operands", "out", "instruction", "expected"),
    [
        ("h100", CAST, filled(f32, math.nan), i64, "cvt.rzi.s64.f32", -(2**63)),
        ("h100", CAST, filled(f64, math.nan), i32, "cvt.rzi.s32.f64", -(2**31)),
        ("h100", "tl.clamp(x / y, -4.0, 4.0)", filled(f32, 0, 0), f32, "xorsign.abs", 4),
        ("h100", "tl.exp2(x)", filled(f32, -130), f32, "ex2.approx.ftz", 0),
        ("mi300x", "x << y", filled(i32, 3, 33), i32, "v_lshlrev_b32", 6),
        ("mi300x", "x >> y", filled(i16, 64, 17), i16, "v_ashrrev_i16", 32),
        ("mi300x", "x << y", filled(i64, 3, 65), i64, "v_lshlrev_b64", 6),
        ("mi300x", "x % y", filled(f32, 2**40, 3), f32, "v_frexp_mant_f32", 1),
        ("mi300x", "tl.rsqrt(x)", filled(f32, 1e-40), f32, "v_rsq_f32", math.inf),
        ("mi300x", "tl.exp2(x)", filled(f32, -130), f32, "v_exp_f32", 0),
        ("mi300x", "tl.floor(x)", filled(f32, -1e-40), f32, "v_floor_f32", -1),
        ("mi300x", "x * y - z", filled(f32, 4097, 4097, 2**24), f32, "v_fma", 8193),
        ("mi300x", "x * y - z", filled(bf16, 17, 17, 256), bf16, "v_sub_f32", 32),
        ("mi300x", CAST, filled(f32, 70000), i16, "v_cvt_i32_f32", 70000 - 2**16),
        ("mi300x", CAST, filled(f16, 60000), i16, "v_cvt_i16_f16", 32767),
        ("mi300x", CAST, filled(f64, math.nan), i32, "v_cvt_i32_f64", 0),
        ("mi300x", CAST, filled(f32, math.nan), i64, "v_cvt_u32_f32", 0),
        ("mi300x", CAST, filled(f32, -(2**40) - 2**20), i64, "v_cvt_u32_f32", -(2**40) - 2**20),
        ("mi300x", CAST, filled(f64, -(2**40) - 1.5), i64, "v_cvt_i32_f64", -(2**40) - 1),
        ("mi300x", CAST, filled(i32, 2**24 + 2**16 + 1), bf16, "v_cvt_f32_i32", 2**24),
    ],
)
def test_an_edge_is_as_the_manual_has_it(
    run, name, expression, operands, out, instruction, expected
):
    with emulate(name):
        compiled, found = run(expression, operands, out)
        assert instruction in compiled.asm["amdgcn" if name == "mi300x" else "ptx"]
    assert found[0].item() == expected


def test_an_a100_rounds_to_e5m2_as_its_release_of_triton_does(run):
    x = torch.tensor([1.125, 65000] * 32, dtype=f16)
    with emulate("a100"):
        _, found = run(CAST, [x] * 3, torch.float8_e5m2)
    # Before 3.9 the PTX adds 0x80 to the float16's bits, and keeps the top byte.
    assert found[:2].tolist() == ([1, 57344] if triton.__version__ >= "3.9" else [1.25, math.inf])


def test_a_product_is_fused_through_a_broadcast(gpu, run):
    compiled, found = run("tl.load(a) * tl.load(b) - z", filled(f32, 4097, 4097, 2**24), f32)
    assert ("fma.rn.f32" in compiled.asm["ptx"], found[0].item()) == (True, 8193)


def test_a_symmetric_clamp_by_a_scalar_is_as_its_ptx(gpu, run):
    compiled, found = run("tl.clamp(x, -tl.load(b), tl.load(b))", filled(f32, math.nan, 2), f32)
    assert found[0].item() == (2 if "xorsign" in compiled.asm["ptx"] else -2)


def test_a_shift_by_a_constant_that_is_too_large_is_undefined(gpu, run):
    compiled, _ = run("x << 40", filled(i32, 1), i32)
    assert "shl.b32 \t%r" not in compiled.asm["ptx"].partition("ld.global")[2]
    assert [each.kind for each in gpu.hazards] == [Kind.UNDEFINED]
