"""Lower the text of a kernel's IR."""

from dataclasses import dataclass

from opstrata.emulator._ir.parser import parse_module
from opstrata.emulator._ir.types import Type
from opstrata.emulator._lowering.dataflow import Use, analyse
from opstrata.emulator._lowering.program import Program

# Importing a file of rules registers them.
from opstrata.emulator._lowering.rules import (  # noqa: F401
    arithmetic,
    assembly,
    casts,
    control,
    dots,
    floats,
    fusion,
    libdevice,
    memory,
    reductions,
    shapes,
)
from opstrata.emulator._lowering.target import Target
from opstrata.emulator._lowering.translator import Translator


@dataclass(frozen=True)
class LoweredKernel:
    """`uses` has an entry for each parameter, by number, that the kernel may use as a pointer."""

    program: Program
    parameters: list[Type]
    uses: dict[int, Use]


def lower(text: str, target: Target) -> LoweredKernel:
    """Raises Unsupported if the IR holds anything that the machine cannot run."""
    to = Translator(parse_module(text), target)
    entry = next(
        function
        for function in to.functions.values()
        if function.attributes.get("sym_visibility") != '"private"'
    )
    to.operation = entry
    parameters = list(entry.regions[0][0].arguments.values())
    arguments = [
        to.compute("argument", type_, options=[number]) for number, type_ in enumerate(parameters)
    ]
    control.run_region(to, entry.regions[0], arguments, [])
    to.execute("finish")
    return LoweredKernel(to.program, parameters, analyse(to.program))
