"""Parse a module that is printed in MLIR's generic form.

Every operation has one form there, on one line, whatever its dialect or Triton's version:

    %3:2 = "tt.split"(%2)[^successors] <{properties}> ({regions}) {attributes} : (ins) -> (outs)

A region opens at the end of a line, and the rest of its operation follows where it closes.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.locations import unescaped
from opstrata.emulator._ir.types import Type, parse_type

_STRING = r'"(?:[^"\\]|\\.)*"'
_HEAD = re.compile(r'(?:(%.*?) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_BLOCK = re.compile(r"(\^\w+)(?:\((.*)\))?:(?:\s*//.*)?")
_ARGUMENT = re.compile(r"(%[^\s:]+): (\S+?)(?: loc\(.*?\))?(?=, %|$)")
_ATTRIBUTE = re.compile(rf"([\w.]+) = (@?{_STRING}|\w+<[^>]*>|[^\s,{{}}]+)")
_LOCATION = re.compile(r"(.*) loc\((#loc\d*|unknown)\)")
_TOP_LEVEL_COMMA = re.compile(r", (?![^<]*>)")


@dataclass
class Block:
    label: str
    arguments: dict[str, Type] = field(default_factory=dict)
    operations: list["Operation"] = field(default_factory=list)

    @functools.cached_property
    def use_counts(self) -> Counter[str]:
        """How many operands, at any depth, are each value that the block's operations define."""
        own = {name for operation in self.operations for name in operation.results}
        nested = (each for operation in self.operations for each in operation.walk())
        return Counter(name for each in nested for name in each.operands if name in own)


Region = list[Block]


@dataclass(eq=False)
class Operation:
    """Values are known by their printed names. `line` is its line in the printed module."""

    name: str
    results: list[str]
    operands: list[str]
    successors: list[str]
    line: int
    regions: list[Region] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    result_types: list[Type] = field(default_factory=list)
    location: str = ""

    @property
    def type(self) -> Type:
        """The type of its first result."""
        return self.result_types[0]

    def integer(self, name: str, default: int = 0) -> int:
        return int(self.attributes.get(name, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return self.attributes[name] == "true" if name in self.attributes else default

    def string(self, name: str) -> str:
        """A string or a symbol, without its quotes."""
        text = self.attributes[name].removeprefix("@")
        return unescaped(text[1:-1]) if text.startswith('"') else text

    def integers(self, name: str) -> list[int]:
        """The numbers in `array<i32: 1, 0>`, `dense<[1, 16]>` or `dense<16>`."""
        inside = self.attributes[name].partition("<")[2].rpartition(":")[2]
        return [int(number) for number in re.findall(r"-?\d+", inside)]

    def operand_groups(self) -> list[list[str]]:
        """The operands of an operation that has optional ones, in one list for each parameter."""
        rest = iter(self.operands)
        return [[next(rest) for _ in range(size)] for size in self.integers("operandSegmentSizes")]

    def walk(self) -> Iterator["Operation"]:
        """This operation and all that it contains."""
        yield self
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield from operation.walk()


@functools.lru_cache(maxsize=8)
def parse_module(text: str) -> Operation:
    """The `builtin.module` operation. Raises Unsupported for text in any other form."""
    outermost = Operation("", [], [], [], 0, regions=[[]])
    enclosing = [outermost]
    for number, raw in enumerate(text.splitlines(), 1):
        line = raw.strip()
        region = enclosing[-1].regions[-1]
        if not line or line.startswith(("#", "//")):
            continue
        if line == "}, {":
            enclosing[-1].regions.append([])
        elif line.startswith("})"):
            _read_tail(enclosing.pop(), line[2:])
        elif block := _BLOCK.fullmatch(line):
            arguments = _ARGUMENT.findall(block[2] or "")
            region.append(Block(block[1], {name: parse_type(type_) for name, type_ in arguments}))
        else:
            operation, rest = _read_head(line, number)
            if not region:
                region.append(Block("^bb0"))
            region[-1].operations.append(operation)
            if rest.endswith("({"):
                operation.attributes.update(_ATTRIBUTE.findall(rest))
                operation.regions.append([])
                enclosing.append(operation)
            else:
                _read_tail(operation, rest)
    return outermost.regions[0][0].operations[0]


def _read_head(line: str, number: int) -> tuple[Operation, str]:
    match = _HEAD.fullmatch(line)
    if match is None:
        raise Unsupported(f"the emulator cannot read this Triton's IR: {line:.200}")
    results = []
    for result in _listed(match[1]):
        name, _, count = result.partition(":")
        results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return Operation(match[2], results, _listed(match[3]), _listed(match[4]), number), match[5]


def _read_tail(operation: Operation, text: str) -> None:
    if located := _LOCATION.fullmatch(text):
        text, operation.location = located.groups()
    attributes, _, signature = text.rpartition(" : (")
    operation.attributes.update(_ATTRIBUTE.findall(attributes))
    results = signature.rpartition(" -> ")[2].removeprefix("(").removesuffix(")")
    if results:
        operation.result_types = [parse_type(each) for each in _TOP_LEVEL_COMMA.split(results)]


def _listed(text: str | None) -> list[str]:
    return text.split(", ") if text else []
