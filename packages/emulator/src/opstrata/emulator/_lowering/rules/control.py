"""Rules for branches, loops and calls, and for what a kernel asserts and prints."""

from collections.abc import Sequence

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.parser import Block, Operation, Region
from opstrata.emulator._ir.types import POINTER, Type
from opstrata.emulator._lowering.program import Label, Value
from opstrata.emulator._lowering.translator import Translator, rule


def run_region(
    to: Translator, region: Region, arguments: Sequence[Value], result_types: Sequence[Type]
) -> list[Value]:
    """Lower a function's body, whose blocks branch to each other where it returns early."""
    if len(region) == 1:
        return to.run_block(region[0], arguments)
    results, end = [to.variable(type_) for type_ in result_types], Label()
    labels = {block.label: Label() for block in region}
    parameters = {
        block.label: [to.variable(type_) for type_ in block.arguments.values()] for block in region
    }
    parameters[region[0].label] = list(arguments)

    def go_to(successor: str, values: Sequence[Value]) -> None:
        to.assign(parameters[successor], values)
        to.jump(labels[successor])

    for block in _dominators_first(region):
        to.place(labels[block.label])
        operands = to.run_block(block, parameters[block.label])
        to.operation = last = block.operations[-1]
        if last.name == "cf.br":
            go_to(last.successors[0], operands)
        elif last.name == "cf.cond_br":
            taken, otherwise = 1 + len(last.operand_groups()[1]), Label()
            to.branch_unless(operands[0], otherwise, until=None)
            go_to(last.successors[0], operands[1:taken])
            to.place(otherwise)
            go_to(last.successors[1], operands[taken:])
        elif last.successors:
            raise Unsupported(f"the emulator cannot run the operation {last.name}")
        else:
            to.assign(results[: len(operands)], operands)
            to.jump(end)
    to.place(end)
    return results


def _dominators_first(region: Region) -> list[Block]:
    """Reverse postorder, in which each value is defined before it is used."""
    unvisited, order = {block.label: block for block in region}, []

    def visit(label: str) -> None:
        if (block := unvisited.pop(label, None)) is not None:
            for successor in reversed(block.operations[-1].successors):
                visit(successor)
            order.append(block)

    visit(region[0].label)
    return order[::-1]


@rule("tt.call")
def _call(to: Translator, operation: Operation, *arguments: Value) -> list[Value]:
    callers = to.values, to.definitions
    to.values, to.definitions = {}, {}
    body = to.functions[operation.string("callee")].regions[0]
    results = run_region(to, body, arguments, operation.result_types)
    to.values, to.definitions = callers
    return results


@rule("scf.execute_region")
def _execute_region(to: Translator, operation: Operation) -> list[Value]:
    return run_region(to, operation.regions[0], [], operation.result_types)


@rule("scf.if")
def _if(to: Translator, operation: Operation, condition: Value) -> list[Value]:
    results = [to.variable(type_) for type_ in operation.result_types]
    if_true, if_false = operation.regions
    otherwise, end = Label(), Label()
    to.branch_unless(condition, otherwise, until=end)
    to.assign(results, to.run_block(if_true[0], []))
    if if_false:
        to.jump(end)
    to.place(otherwise)
    if if_false:
        to.assign(results, to.run_block(if_false[0], []))
    to.place(end)
    return results


@rule("scf.for")
def _for(
    to: Translator, operation: Operation, start: Value, stop: Value, step: Value, *initial: Value
) -> list[Value]:
    less = "ult" if "unsignedCmp" in operation.attributes else "lt"

    def iterate(state: list[Value]) -> list[Value]:
        arguments = [
            to.with_hints_checked(value, operation, f"_arg{number}")
            for number, value in enumerate(state)
        ]
        carried = to.run_block(operation.regions[0][0], arguments)
        return [to.apply("add", state[0], step), *carried]

    state = to.loop(
        [start, *initial], lambda state: to.apply(less, state[0], stop), iterate, is_counted=True
    )
    return state[1:]


@rule("scf.while")
def _while(to: Translator, operation: Operation, *initial: Value) -> list[Value]:
    (before,), (after,) = operation.regions
    passed_on: list[Value] = []

    def test(state: list[Value]) -> Value:
        condition, *passed_on[:] = to.run_block(before, state)
        return condition

    to.loop(initial, test, lambda state: to.run_block(after, passed_on), is_counted=False)
    return passed_on


@rule("tt.assert", lanewise=True)
def _assert(to: Translator, operation: Operation, condition: Value) -> None:
    to.execute("assert", None, condition)


@rule("llvm.intr.assume", lanewise=True)
def _assume(to: Translator, operation: Operation, condition: Value) -> None:
    to.execute("assume", None, condition)


@rule("tt.print")
def _print(to: Translator, operation: Operation, *values: Value) -> None:
    """Each instruction prints one operand, widened to 64 bits. `printing.py` reads the options."""
    if not values:
        to.execute("print")
    signs = operation.integers("isSigned") if values else []
    for number, (value, is_signed) in enumerate(zip(values, signs, strict=True)):
        is_hex = operation.flag("hex") or value.element == POINTER
        if value.element == POINTER:
            wide = to.compute("address_of", value.type.of("u64"), value)
        elif value.type.is_float and not is_hex:
            wide = to.convert(value, "f64")
        elif is_signed and not is_hex and value.element != "i1":
            wide = to.convert(value, "i64")
        else:
            wide = to.convert(value.read_as(f"u{8 * value.type.width}"), "u64")
        hex_digits = 2 * value.type.width if is_hex else 0
        options = [number, ord(wide.element[0]), hex_digits, *value.shape]
        to.execute("print", None, wide, options=options)


@rule("tt.grid_dependency_wait")
def _wait_for_launch_before(to: Translator, operation: Operation) -> None:
    to.execute("grid_wait")


@rule("tt.grid_dependency_launch_dependents")
def _release_launch_after(to: Translator, operation: Operation) -> None:
    to.execute("grid_launch_dependents")
