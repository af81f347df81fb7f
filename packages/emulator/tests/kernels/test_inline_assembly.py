"""Straight-line inline assembly runs, and any other is unsupported."""

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import Kind, Unsupported

pytestmark = pytest.mark.usefixtures("gpu")


@triton.jit
def inline(a, b, out, ASM: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr):
    at = tl.arange(0, 64)
    operands = [tl.load(a + at), tl.load(b + at)]
    result = tl.inline_asm_elementwise(ASM, CONSTRAINTS, operands, out.dtype.element_ty, True, PACK)
    tl.store(out + at, result)


def as_fp8_pair(a, b):
    low, high = (each.to(torch.float8_e4m3fn).view(torch.uint8).short() for each in (b, a))
    return low | high << 8


@pytest.mark.parametrize(
    ("asm", "constraints", "pack", "expected"),
    [
        ("div.rn.f32 $0, $1, $2;", "=f,f,f", 1, torch.div),
        ("rcp.approx.ftz.f32 $0, $1;", "=f,f,f", 1, lambda a, b: 1 / a),
        ("fma.rn.f32 $0, $1, 0f40000000, $2;", "=f,f,f", 1, lambda a, b: 2 * a + b),
        ("cvt.rn.bf16.f32 $0, $1;", "=h,r,r", 1, lambda a, b: a.bfloat16()),
        ("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;", "=h,f,f", 1, as_fp8_pair),
        ("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f,f,f", 2, lambda a, b: a.half()),
        (
            "{ .reg .pred p; setp.gt.f32 p, $1, $2; selp.f32 $0, $1, $2, p; }  // the larger",
            "=f,f,f",
            1,
            torch.maximum,
        ),
        (
            "lop3.b32 $0, $1, $2, 0xFF, 0x6A;",  # (a & b) ^ c
            "=r,r,r",
            1,
            lambda a, b: a.view(torch.int32) & b.view(torch.int32) ^ 0xFF,
        ),
        (
            "{ .reg .pred p; setp.gt.f32 p, $1, $2; @p mov.f32 $0, $1; @!p mul.f32 $0, $2, 0.5; }",
            "=f,f,f",
            1,
            lambda a, b: torch.where(a > b, a, b / 2),
        ),
        (
            "{ .reg .pred p, q; mov.f32 $0, $2; setp.lt.f32 p, $1, 0f00000000;"
            "setp.geu.and.f32 q, $2, 0f00000000, !p; @q neg.f32 $0, $1; }",
            "=f,f,f",
            1,
            lambda a, b: torch.where((a >= 0) & (b >= 0), -a, b),
        ),
        ("fma.rn.f32 $0, $1, 0d4000000000000000, .5;", "=f,f,f", 1, lambda a, b: 2 * a + 0.5),
        (
            "{ .reg .pred p; mov.pred p, -1; mov.f32 $0, $1; @!p mov.f32 $0, $2; }",
            "=f,f,f",
            1,
            lambda a, b: a,
        ),
        (
            "{ .reg .b32 t<1>; mov.b32 t0, $1; { .reg .b32 t0; mov.b32 t0, $2; } mov.b32 $0, t0; }",
            "=f,f,f",
            1,
            lambda a, b: a,
        ),
        ("and.b32 $0, $1, 0b1011;", "=r,r,r", 1, lambda a, b: a.view(torch.int32) & 11),
        ("or.b32 $0, $1, 017;", "=r,r,r", 1, lambda a, b: a.view(torch.int32) | 15),
        (
            "max.NaN.xorsign.abs.f32 $0, $1, $2;",
            "=f,f,f",
            1,
            lambda a, b: torch.maximum(a.abs(), b.abs()).copysign(a * b),
        ),
        (
            "min.abs.f32 $0, $1, $2, 0.5;",
            "=f,f,f",
            1,
            lambda a, b: a.abs().minimum(b.abs()).clamp(max=0.5),
        ),
        ("add.sat.f32 $0, $1, $2;", "=f,f,f", 1, lambda a, b: (a + b).clamp(0, 1)),
        ("cvt.rn.relu.f16.f32 $0, $1;", "=h,f,f", 1, lambda a, b: a.relu().half()),
        ("copysign.f32 $0, $1, $2;", "=f,f,f", 1, lambda a, b: b.copysign(a)),
        ("bfe.u32 $0, $1, 23, 8;", "=r,r,r", 1, lambda a, b: a.abs().log2().floor().int() + 127),
        ("bfe.s32 $0, $1, 31, 1;", "=r,r,r", 1, lambda a, b: -(a < 0).int()),
        ("bfi.b32 $0, $1, $2, 0, 31;", "=r,r,r", 1, lambda a, b: a.copysign(b)),
        (
            "mul.wide.s32 $0, $1, $2;",
            "=l,r,r",
            1,
            lambda a, b: a.view(torch.int32).long() * b.view(torch.int32),
        ),
        (
            "cvt.sat.u16.s32 $0, $1;",
            "=h,r,r",
            1,
            lambda a, b: a.view(torch.int32).clamp(0, 65535).short(),
        ),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_inline_ptx(asm, constraints, pack, expected):
    a, b = torch.randn(2, 64)
    out = torch.empty_like(expected(a, b), device="cuda")
    inline[(1,)](a.cuda(), b.cuda(), out, asm, constraints, pack)
    assert out.tolist() == expected(a, b).tolist()


@pytest.mark.parametrize(
    "asm",
    [
        "shfl.sync.bfly.b32 $0, $1, 16, 31, 0xffffffff;",
        "mov.u32 $0, %tid.x;",
        "@p add.f32 $0, $1, $2;",
        "{ .reg .pred p; again: setp.eq.f32 p, $1, $2; @p bra again; }",
        "atom.global.add.f32 $0, [$1], $2;",
        "add.tf32 $0, $1, $2;",
        "add $0, $1, $2;",
    ],
)
def test_assembly_that_is_not_understood_is_unsupported_and_never_guessed(asm):
    x = torch.ones(64, device="cuda")
    with pytest.raises(Unsupported, match="inline assembly"):
        inline[(1,)](x, x, torch.empty_like(x), asm, "=f,f,f", 1)


@triton.jit
def swap_pairs(x, out, count):
    pair = tl.arange(0, 8)
    tl.inline_asm_elementwise(
        """{ .reg .pred inside; .reg .b32 low, high;
        setp.ne.s32 inside, $3, 0;
        @inside ld.relaxed.sys.global.L1::no_allocate.v2.b32 {low, high}, [$1];
        @inside st.release.gpu.global.b32 [$2 + 4], low;
        @inside st.global.b32 [$2], high; }""",
        "=r,l,l,r",
        [x + 2 * pair, out + 2 * pair, (pair < count).to(tl.int32)],
        tl.int32,
        False,
        1,
    )


def test_a_predicate_masks_loads_and_stores_which_are_checked(fault_of):
    x, out = torch.arange(6.0, device="cuda"), torch.zeros(8, device="cuda")
    swap_pairs[(1,)](x, out, 3)
    assert out.tolist() == [1, 0, 3, 2, 5, 4, 0, 0]
    fault = fault_of(swap_pairs[(1,)], x, out, 4)
    assert (fault.kind, fault.tensor) == (Kind.OUT_OF_BOUNDS, "x")
    assert fault_of(swap_pairs[(1,)], x[1:], out, 2).kind == Kind.MISALIGNED
