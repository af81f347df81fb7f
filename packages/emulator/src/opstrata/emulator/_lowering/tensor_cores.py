"""Which instruction Triton picks for a dot, and how its tensor cores sum."""

from typing import NamedTuple

from opstrata.emulator._ir.types import FLOAT8, Type
from opstrata.emulator._lowering.target import Target

_LEAST_EXPONENTS = {"f16": -14, "f8E5M2": -14, "f8E4M3FN": -6}
SHORT_SUM_BITS = 13
_FP8_DEPTH = 32  # Of one instruction.


class TensorCore(NamedTuple):
    """Mirrors `TensorCore` in tensor_cores.h, which explains it. The default is a chain of FMAs."""

    block: int = 0
    aligned_bits: int = 0
    sum_bits: int = 0
    least_exponent_of_a: int = 0
    least_exponent_of_b: int = 0


def tensor_core(target: Target, a: str, b: str, result: Type, imprecise_depth: int) -> TensorCore:
    """For operands of these elements, of which "f32" means tf32.

    `imprecise_depth` is the dot's `max_num_imprecise_acc`. Nothing is known of AMD's sums.
    """
    if not target.is_nvidia_from(80):
        return TensorCore()
    block, aligned_bits = (16, 25) if target.is_nvidia_from(90) else (8, 24)
    sum_bits = 23
    if a == "f32":
        block //= 2
    elif a in FLOAT8 and uses_wgmma_for_fp8(target, result, imprecise_depth):
        block, aligned_bits, sum_bits = 32, SHORT_SUM_BITS, SHORT_SUM_BITS
    elif a in FLOAT8 and target.arch == 89:
        block, aligned_bits, sum_bits = 16, SHORT_SUM_BITS, SHORT_SUM_BITS
    elif a in FLOAT8 and (target.is_nvidia_from(120) or _uses_tcgen05(target, result)):
        block = 32
    elif a in FLOAT8:  # Triton widens them for `mma.sync`.
        a = b = "f16"
    if result.element == "f16":
        sum_bits = 10
    least = (_LEAST_EXPONENTS.get(element, -126) for element in (a, b))
    return TensorCore(block, aligned_bits, sum_bits, *least)


def uses_wgmma_for_fp8(target: Target, result: Type, imprecise_depth: int) -> bool:
    if target.arch != 90 or target.warps % 4 or not _suits_a_warp_group(target, result):
        return False
    return imprecise_depth >= _FP8_DEPTH or result.element == "f16"


def _uses_tcgen05(target: Target, result: Type) -> bool:
    is_blackwell = target.is_nvidia_from(100)
    return is_blackwell and target.warps in (4, 8) and _suits_a_warp_group(target, result)


def _suits_a_warp_group(target: Target, result: Type) -> bool:
    least_columns = 8 if target.release >= (3, 7) else 16
    return len(result.shape) == 2 and result.shape[0] >= 64 and result.shape[1] >= least_columns
