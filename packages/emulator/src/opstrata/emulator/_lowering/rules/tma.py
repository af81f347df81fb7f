"""The checks that _triton/descriptors.py puts beside each tensor descriptor and its accesses."""

from opstrata.emulator._ir.types import WIDTHS
from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.translator import Translator

_LOW_BITS = 15  # Of a number of bytes.
_STRIDE_BITS = 40


def check_tma(to: Translator, symbol: str, operands: tuple[Value, ...]) -> None:
    if symbol == "tma_descriptor":
        _check_descriptor(to, *operands)
    elif symbol == "tma_corner":
        for offset in operands:
            to.execute("tma_corner", None, to.apply("le", 0, offset))
    else:
        offset = to.apply("mul", *operands, int(symbol.removeprefix("tma_offset_")))
        to.execute("tma_offset", None, _is_aligned(to, offset))


def _check_descriptor(to: Translator, base: Value, *sizes_and_strides: Value) -> None:
    address = to.compute("address_of", base.type.of("i64"), base)
    to.execute("tma_base", None, _is_aligned(to, address))
    rank, width = len(sizes_and_strides) // 2, WIDTHS[base.type.pointee or "i8"]
    sizes, strides = sizes_and_strides[: rank - 1], sizes_and_strides[rank:-1]
    for size, stride in zip(sizes, strides, strict=True):
        step = to.apply("mul", stride, width)
        is_sound = to.apply("and", _is_aligned(to, step), to.apply("ult", step, 2**_STRIDE_BITS))
        to.execute("tma_stride", None, to.apply("or", is_sound, to.apply("le", size, 1)))


def _is_aligned(to: Translator, number_of_bytes: Value) -> Value:
    return to.apply("eq", to.apply("and", number_of_bytes, _LOW_BITS), 0)
