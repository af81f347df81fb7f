"""Rules for float sums, products and quotients, which LLVM fuses within a basic block.

It fuses a product that has other uses too. Those see it rounded, so with `y = x * scale`,
`y - max(y)` is the product's rounding error where y is largest, and not zero.
"""

from typing import NamedTuple

from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.translator import RULES, Translator, rule

# In a thread these only give registers other names.
_RENAMING = ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans")


class _Product(NamedTuple):
    """`uses` counts those of each lane."""

    a: Value
    b: Value
    uses: int


@rule("arith.mulf", lanewise=True)
def _multiply(to: Translator, operation: Operation, a: Value, b: Value) -> Value:
    return to.apply("mul", a, b)


@rule("arith.divf", lanewise=True)
def _divide(to: Translator, operation: Operation, a: Value, b: Value) -> Value:
    if _is_by_reciprocal(to, operation):
        return to.apply("mul", a, to.apply("div", 1, b))
    return to.apply("div", a, b)


def _is_by_reciprocal(to: Translator, division: Operation) -> bool:
    if to.target.is_amd or to.target.release < (3, 9) or division.type.element != "f32":
        return False
    divisor = to.number_in(division.operands[1])
    return divisor is not None and 2.0**-126 <= abs(divisor) <= 2.0**126


@rule("arith.addf", "arith.subf", lanewise=True)
def _add(to: Translator, operation: Operation, left: Value, right: Value) -> Value:
    subtracts = operation.name == "arith.subf"
    # AMD computes bfloat16 in float32, and rounds after each step.
    if not to.target.fuses_multiply_add or (to.target.is_amd and left.element == "bf16"):
        return to.apply("sub" if subtracts else "add", left, right)
    first, second = (_product(to, name) for name in operation.operands)
    if first is not None and (second is None or first.uses <= second.uses):
        return to.apply("fma", first.a, first.b, to.negate(right) if subtracts else right)
    if second is not None:
        return to.apply("fma", second.a, to.negate(second.b) if subtracts else second.b, left)
    return to.apply("sub" if subtracts else "add", left, right)


def _product(to: Translator, name: str) -> _Product | None:
    """The value as a product, if the current block computes it as one."""
    uses = to.block.use_counts[name]
    if not uses:
        return None
    definition, shape = to.definitions[name], to.values[name].shape
    is_quotient = definition.name == "arith.divf" and _is_by_reciprocal(to, definition)
    if definition.name == "arith.mulf" or is_quotient:
        a, b = (to.broadcast(to.values[each], shape) for each in definition.operands)
        return _Product(a, to.apply("div", 1, b) if is_quotient else b, uses)
    if definition.name not in ("arith.negf", *_RENAMING):
        return None
    inner = _product(to, definition.operands[0])
    if inner is None:
        return None
    if definition.name == "arith.negf":
        return _Product(inner.a, to.negate(inner.b), inner.uses)
    a, b = (_renamed(to, definition, factor) for factor in (inner.a, inner.b))
    copies = a.type.lanes // inner.a.type.lanes
    return _Product(a, b, inner.uses - 1 + uses * copies)


def _renamed(to: Translator, operation: Operation, value: Value) -> Value:
    result = RULES[operation.name](to, operation, value)
    assert isinstance(result, Value)
    return result.reshaped(operation.type.shape)
