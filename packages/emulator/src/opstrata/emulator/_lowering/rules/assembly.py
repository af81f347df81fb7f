"""The rule for inline assembly: straight-line code in which each thread keeps to itself.

This file hands a kernel's tensors to the assembly's numbered registers and takes the results back.
`ptx/` says what each instruction does.
"""

import re

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import POINTER, Type
from opstrata.emulator._lowering.program import Value

# Importing a file of meanings registers them.
from opstrata.emulator._lowering.rules.ptx import accesses, arithmetic, bits, conversions  # noqa: F401
from opstrata.emulator._lowering.rules.ptx.registers import Registers
from opstrata.emulator._lowering.rules.ptx.statements import run_statement
from opstrata.emulator._lowering.translator import Translator, rule

_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
_DECLARATION = re.compile(r"\.reg(?: ?\.\w+)+ (.*)")


@rule("tt.elementwise_inline_asm")
def _inline_assembly(to: Translator, operation: Operation, *operands: Value) -> list[Value]:
    pack = operation.integer("packed_element")
    lanes = operation.type.lanes if operation.results else operands[0].type.lanes
    threads = -(-lanes // pack)
    registers = Registers(to, threads)
    constraints = [each.strip() for each in operation.string("constraints").split(",")]
    output_count = sum(constraint.startswith("=") for constraint in constraints)
    inputs = [word for operand in operands for word in _words(to, operand, threads, pack)]
    for number, word in enumerate(inputs, output_count):
        registers.write(f"${number}", word)
        if number < len(constraints) and constraints[number].isdigit():  # Tied to that output.
            registers.write(f"${constraints[number]}", word)

    text = _COMMENT.sub("", operation.string("asm_string"))
    for statement in text.split(";"):
        _run(registers, " ".join(statement.split()))

    results, numbers = [], iter(range(output_count))
    for type_ in operation.result_types:
        element, count = _word_of(type_, pack)
        words = [registers.read(f"${next(numbers)}", element) for _ in range(count)]
        padded = to.repack(to.stack(words), type_.shaped((threads * pack,)))
        results.append(to.strided(padded, [lanes], [1]))
    return results


def _run(registers: Registers, statement: str) -> None:
    """One statement, after any braces that open or close scopes."""
    bare = statement.lstrip("{} ")
    for brace in statement.removesuffix(bare).replace(" ", ""):
        if brace == "{":
            registers.open_scope()
        else:
            registers.close_scope()
    if declaration := _DECLARATION.fullmatch(bare):
        registers.declare(declaration[1])
    elif bare and not run_statement(registers, bare):
        raise Unsupported(f"the emulator cannot run the inline assembly `{bare}`")


def _word_of(type_: Type, pack: int) -> tuple[str, int]:
    """The type and the number of the registers that hold `pack` elements. Narrow ones share."""
    together = min(max(4 // type_.width, 1), pack)
    return f"u{8 * together * type_.width}", pack // together


def _words(to: Translator, operand: Value, threads: int, pack: int) -> list[Value]:
    lanes = operand.type.lanes
    padded = to.strided(operand, [threads * pack // lanes, lanes], [0, 1])
    word, count = _word_of(operand.type, pack)
    if operand.element == POINTER:
        return to.unstack(padded.reshaped([threads, count]))
    return to.unstack(to.repack(padded, Type(word, (threads, count))))
