"""The types of Triton's IR: scalars, pointers, and tensors of either."""

import functools
import math
import re
from dataclasses import dataclass, replace

from opstrata.emulator._base.findings import Unsupported

POINTER = "ptr"
FLOAT8 = ("f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "f8E5M2FNUZ")

# In bytes. The IR's integers have no sign; the lowering writes "u" where it reads one as unsigned.
WIDTHS = {
    **dict.fromkeys(("i1", "u1", "i8", "u8", *FLOAT8, "f4E2M1FN"), 1),
    **dict.fromkeys(("i16", "u16", "f16", "bf16"), 2),
    **dict.fromkeys(("i32", "u32", "f32"), 4),
    **dict.fromkeys(("i64", "u64", "f64", POINTER), 8),
}

_TENSOR = re.compile(r"tensor<((?:\d+x)*)(.*)>")
_POINTER = re.compile(r"!tt\.ptr<(.*?)(?:, [^<>]*)?>")


@dataclass(frozen=True)
class Type:
    """A scalar has the shape (). `pointee` is the element that a pointer points to."""

    element: str
    shape: tuple[int, ...] = ()
    pointee: str | None = None

    @property
    def lanes(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return WIDTHS[self.element]

    @property
    def is_float(self) -> bool:
        return is_float(self.element)

    def of(self, element: str) -> "Type":
        """The same shape with another element."""
        return Type(element, self.shape)

    def shaped(self, shape: tuple[int, ...]) -> "Type":
        """The same element in another shape."""
        return replace(self, shape=shape)


def is_float(element: str) -> bool:
    return element.startswith(("f", "bf"))


@functools.cache
def parse_type(text: str) -> Type:
    """The type that is printed as `tensor<16x32xf16>`, `!tt.ptr<i8>` or `f32`."""
    if tensor := _TENSOR.fullmatch(text):
        shape = tuple(int(size) for size in tensor[1].split("x")[:-1])
        return parse_type(tensor[2]).shaped(shape)
    if pointer := _POINTER.fullmatch(text):
        return Type(POINTER, pointee=parse_type(pointer[1]).element)
    if text == "index":
        return Type("i64")
    if text not in WIDTHS:
        raise Unsupported(f"the emulator has no type {text}")
    return Type(text)
