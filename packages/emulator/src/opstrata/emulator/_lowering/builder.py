"""Arithmetic, conversions and reshaping on values of any type, out of the machine's few."""

import math
import struct
from collections.abc import Sequence

from opstrata.emulator._ir.types import WIDTHS, Type, is_float
from opstrata.emulator._lowering.assembler import Assembler
from opstrata.emulator._lowering.program import Rounding, Value

_NATIVE_FLOATS = ("f32", "f64")
_COMPARISONS = ("eq", "ne", "lt", "le", "ult", "ule", "unordered")
_LOGICAL = ("and", "or", "xor")
# The float instructions that the machine has for float32. The rest it has for float64 alone.
_IN_FLOAT32 = (
    *("add", "sub", "mul", "div", "fma", "fmod", "sqrt", "exp", "exp2", "log", "log2"),
    *("tanh", "nextafter"),
    *("floor", "ceil", "trunc", "rint", "minnum", "maxnum", "minimum", "maximum", *_COMPARISONS),
)


class Builder(Assembler):
    """The operations that lowering rules are written in."""

    def constant(self, type_: Type, number: float) -> Value:
        """This number in every lane."""
        if not type_.is_float:
            return self.bits(type_, int(number))
        (pattern,) = struct.unpack("Q", struct.pack("d", number))
        scalar = self.convert(self.bits(Type("f64"), pattern), type_.element)
        return self.broadcast(scalar, type_.shape)

    def apply(
        self, name: str, *operands: Value | float, rounding: Rounding = Rounding.NEAREST_EVEN
    ) -> Value:
        """The machine's lanewise instruction `name`. A plain number takes the others' type."""
        type_ = next(operand.type for operand in operands if isinstance(operand, Value))
        values = [v if isinstance(v, Value) else self.constant(type_, v) for v in operands]
        if type_.is_float:
            return self._apply_to_floats(name, values, rounding)
        if type_.element == "i1" and name not in _LOGICAL:
            return self._apply_to_booleans(name, values)
        element = "i1" if type_.element == "i1" else f"i{8 * type_.width}"
        result = type_.of("i1") if name in _COMPARISONS else type_
        return self.compute(f"{name}.{element}", result, *values)

    def _apply_to_floats(self, name: str, values: list[Value], rounding: Rounding) -> Value:
        type_ = values[0].type
        # float32 has room to round a narrow sum or product just once, but not a fused one.
        rounds_twice = name == "fma" and type_.element != "f32"
        is_single = type_.element != "f64" and name in _IN_FLOAT32 and not rounds_twice
        working = "f32" if is_single else "f64"
        inputs = [self.convert(value, working) for value in values]
        if name in _COMPARISONS:
            return self.compute(f"{name}.{working}", type_.of("i1"), *inputs)
        result = self.compute(f"{name}.{working}", type_.of(working), *inputs, rounding=rounding)
        return self.convert(result, type_.element)

    def _apply_to_booleans(self, name: str, values: list[Value]) -> Value:
        if not name.startswith("u"):
            values = [self.convert(value, "i8") for value in values]
        result = self.apply(name, *(value.read_as("i8") for value in values))
        return self.convert(result, "i1")

    def negate(self, value: Value) -> Value:
        """Of a float, with the sign of a zero or a NaN flipped too."""
        return self._with_sign_bit("xor", value, 1 << (8 * value.type.width - 1))

    def magnitude(self, value: Value) -> Value:
        if not value.type.is_float:
            return self.apply("abs", value)
        return self._with_sign_bit("and", value, (1 << (8 * value.type.width - 1)) - 1)

    def flushed(self, value: Value) -> Value:
        """With each subnormal float32 as a zero of the same sign. Other types stay."""
        return self.compute("flush.f32", value.type, value) if value.element == "f32" else value

    def with_product_of_signs(self, value: Value, a: Value, b: Value) -> Value:
        """For `.xorsign`. NaN counts as positive, as each that a GPU computes is, and not x86's."""
        is_negative = self.apply("xor", self._is_negative(a), self._is_negative(b))
        return self.select(is_negative, self.negate(value), value)

    def _is_negative(self, value: Value) -> Value:
        has_sign = self.apply("lt", value.read_as(f"i{8 * value.type.width}"), 0)
        return self.apply("and", has_sign, self.apply("eq", value, value))

    def _with_sign_bit(self, name: str, value: Value, mask: int) -> Value:
        pattern = value.read_as(f"i{8 * value.type.width}")
        return self.apply(name, pattern, mask).read_as(value.element)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        condition = self.broadcast(condition, if_true.shape)
        opcode = f"select.i{8 * if_true.type.width}"
        return self.compute(opcode, if_true.type, condition, if_true, if_false)

    def convert(
        self, value: Value, element: str, rounding: Rounding = Rounding.NEAREST_EVEN
    ) -> Value:
        """The same number in another type, as a GPU converts it. "u32" is an unsigned "i32"."""
        if value.element == element:
            return value
        if value.type.is_float and is_float(element):
            return self._between_floats(value, element, rounding)
        if value.type.is_float:
            return self._float_to_integer(value, element)
        if is_float(element):
            return self._integer_to_float(value, element, rounding)
        return self._between_integers(value, element)

    def _step(
        self, value: Value, element: str, rounding: Rounding = Rounding.NEAREST_EVEN
    ) -> Value:
        opcode = f"convert.{value.element}.{element}"
        return self.compute(opcode, value.type.of(element), value, rounding=rounding)

    def _between_floats(self, value: Value, element: str, rounding: Rounding) -> Value:
        if value.element not in _NATIVE_FLOATS:
            return self.convert(self._step(value, "f32"), element, rounding)
        if element in _NATIVE_FLOATS or rounding == Rounding.NEAREST_EVEN:
            return self._step(value, element, rounding)
        direction = "toward_zero" if rounding == Rounding.TOWARD_ZERO else rounding.name.lower()
        opcode = f"convert_{direction}.f64.{element}"
        return self.compute(opcode, value.type.of(element), self.convert(value, "f64"))

    def _float_to_integer(self, value: Value, element: str) -> Value:
        if value.element not in _NATIVE_FLOATS:
            value = self.convert(value, "f32")
        if WIDTHS[element] > 1:
            return self._step(value, element)
        # Triton's PTX saturates at 16 bits and keeps the low byte, so 200.0 becomes the int8 -56.
        return self.convert(self._step(value, element[0] + "16"), element)

    def _integer_to_float(self, value: Value, element: str, rounding: Rounding) -> Value:
        if value.type.width < 4:
            value = self.convert(value, "i32")
        if element in _NATIVE_FLOATS:
            return self._step(value, element, rounding)
        return self.convert(self._step(value, "f64"), element, rounding)

    def _between_integers(self, value: Value, element: str) -> Value:
        if element[1:] == "1":
            return self.apply("and", self.convert(value, "i8"), 1).read_as(element)
        if value.element == "u1":
            value = value.read_as("u8")
        elif value.element == "i1":
            value = self.apply("sub", 0, value.read_as("i8"))
        if WIDTHS[element] < value.type.width:
            value = value.read_as(f"i{8 * value.type.width}")
        if WIDTHS[element] != value.type.width:
            value = self._step(value, f"i{8 * WIDTHS[element]}")
        return value.read_as(element)

    def repack(self, value: Value, type_: Type) -> Value:
        """The same bytes, as lanes that may have another width."""
        if type_.width == value.type.width:
            return Value(value.register, type_)
        return self.compute("move", type_, value)

    def strided(
        self, value: Value, shape: Sequence[int], strides: Sequence[int], start: int = 0
    ) -> Value:
        """A copy of the lanes that `torch.as_strided` would show."""
        axes = _axes(shape, strides, dense_strides(shape))
        type_ = value.type.shaped(tuple(shape))
        if type_.lanes == value.type.lanes and axes[:5] == [1, 0, 0, type_.lanes, 1]:
            return Value(value.register, type_)
        return self.compute("copy", type_, value, options=[False, start, 0, len(axes) // 3, *axes])

    def overwrite(self, variable: Value, part: Value, strides: Sequence[int], start: int) -> None:
        """Write `part` over the lanes of `variable` that these strides pick."""
        axes = _axes(part.shape, dense_strides(part.shape), strides)
        self.execute("copy", variable, part, options=[True, 0, start, len(axes) // 3, *axes])

    def broadcast(self, value: Value, shape: Sequence[int]) -> Value:
        if value.type.lanes == math.prod(shape):
            return value.reshaped(shape)
        own = (1,) * (len(shape) - len(value.shape)) + value.shape
        strides = zip(own, dense_strides(own), strict=True)
        return self.strided(value, shape, [stride if size > 1 else 0 for size, stride in strides])

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        strides = dense_strides(value.shape)
        return self.strided(value, [value.shape[i] for i in order], [strides[i] for i in order])

    def stack(self, parts: Sequence[Value]) -> Value:
        """The parts, along a new last axis."""
        if len(parts) == 1:
            return parts[0].reshaped((*parts[0].shape, 1))
        result = self.blank(parts[0].type.shaped((*parts[0].shape, len(parts))))
        for index, part in enumerate(parts):
            self.overwrite(result, part.reshaped([part.type.lanes]), [len(parts)], index)
        return result

    def unstack(self, value: Value) -> list[Value]:
        """The slices along the last axis."""
        *shape, count = value.shape
        lanes = math.prod(shape)
        return [self.strided(value, [lanes], [count], i).reshaped(shape) for i in range(count)]

    def blank(self, type_: Type) -> Value:
        """A variable of zeros, to be filled in parts."""
        return self.observe("constant", type_, 0)


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _axes(shape: Sequence[int], sources: Sequence[int], targets: Sequence[int]) -> list[int]:
    """Each axis of a copy as its size and two strides: as few as will do, but at least two."""
    axes: list[tuple[int, int, int]] = []
    for size, source, target in zip(shape, sources, targets, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1:] == (source * size, target * size):
            axes[-1] = (axes[-1][0] * size, source, target)
        else:
            axes.append((size, source, target))
    padding = [(1, 0, 0)] * (2 - len(axes))
    return [number for axis in (*padding, *axes) for number in axis]
