"""Walk a kernel's IR, and hand each operation to its rule."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.parser import Block, Operation
from opstrata.emulator._ir.types import POINTER, WIDTHS
from opstrata.emulator._lowering.builder import Builder
from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.target import Target

# A rule gets the operation and then its operands, and returns its results.
Rule = Callable[..., "Value | Sequence[Value] | None"]
RULES: dict[str, Rule] = {}
# The operations that treat each lane alike, and so can be given operands of any shape.
LANEWISE: set[str] = set()

_FORMATS = {"f16": "<e", "f32": "<f", "f64": "<d"}  # MLIR prints some floats as their bits.
_HINTS = {
    "tt.divisibility": "multiple_of",
    "tt.contiguity": "max_contiguous",
    "tt.constancy": "max_constancy",
}


def rule(*names: str, lanewise: bool = False) -> Callable[[Rule], Rule]:
    """Register a function as the lowering of these IR operations."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        if lanewise:
            LANEWISE.update(names)
        return function

    return register


class Translator(Builder):
    """A builder that also knows the value of each name in the IR."""

    def __init__(self, module: Operation, target: Target) -> None:
        super().__init__(module)
        self.target = target
        self.functions = {op.string("sym_name"): op for op in module.regions[0][0].operations}
        self.values: dict[str, Value] = {}
        self.definitions: dict[str, Operation] = {}  # A block's arguments have none.
        self.block = Block("")

    def run_block(
        self, block: Block, arguments: Sequence[Value], shape: tuple[int, ...] | None = None
    ) -> list[Value]:
        """Lower all but the block's last operation, and return the operands of that one.

        With `shape`, a block of lanewise operations on scalars is applied to whole tensors.
        """
        outer_operation, outer_block = self.operation, self.block
        self.block = block
        for name in block.arguments:
            self.definitions.pop(name, None)
        self.values.update(zip(block.arguments, arguments, strict=True))
        for operation in block.operations[:-1]:
            self.operation = operation
            self.definitions.update(dict.fromkeys(operation.results, operation))
            if shape is None:
                self._run(operation, self._operands(operation, shape))
            else:
                types = [type_.shaped(shape) for type_ in operation.result_types]
                self._run(replace(operation, result_types=types), self._operands(operation, shape))
        results = self._operands(block.operations[-1], shape)
        self.operation, self.block = outer_operation, outer_block
        return results

    def number_in(self, name: str) -> float | None:
        """The number in each lane of this value, if it is a constant."""
        definition = self.definitions.get(name)
        if definition is None or definition.name != "arith.constant":
            return None
        text = definition.attributes["value"].removeprefix("dense<").removesuffix(">")
        if text.startswith("0x") and definition.type.element in _FORMATS:
            data = int(text, 16).to_bytes(definition.type.width, "little")
            return float(struct.unpack(_FORMATS[definition.type.element], data)[0])
        try:
            return float(text)
        except ValueError:
            return None

    def _operands(self, operation: Operation, shape: tuple[int, ...] | None) -> list[Value]:
        operands = [self.values[name] for name in operation.operands]
        if shape is None:
            return operands
        return [self.broadcast(operand, shape) for operand in operands]

    def _run(self, operation: Operation, operands: list[Value]) -> None:
        if operation.name not in RULES:
            raise Unsupported(f"the emulator cannot run the operation {operation.name}")
        returned = RULES[operation.name](self, operation, *operands)
        results = [returned] if isinstance(returned, Value) else returned or []
        for name, type_, result in zip(
            operation.results, operation.result_types, results, strict=True
        ):
            self.values[name] = Value(result.register, type_)
        if len(results) == 1 and not operation.regions:
            (name,) = operation.results
            self.values[name] = self.with_hints_checked(self.values[name], operation)

    def with_hints_checked(self, value: Value, operation: Operation, suffix: str = "") -> Value:
        """The value, marked in each lane for which one of the operation's hints is false."""
        for attribute, opcode in _HINTS.items():
            if attribute + suffix not in operation.attributes or value.type.is_float:
                continue
            shape, claims = value.shape or (1,), operation.integers(attribute + suffix)
            if len(claims) == 1:  # MLIR prints a list of equal numbers as one.
                claims *= len(shape)
            if len(claims) != len(shape):
                continue  # The compiler has moved the hint to a value of another rank.
            if value.element == POINTER:
                step, wide = WIDTHS[value.type.pointee or "i8"], value
            else:
                step, wide = 1, self.convert(value, "i64")
            options = [step, len(shape), *shape, *claims]
            value = self.compute(opcode, value.type, value, wide, options=options)
        return value
