"""A lowered kernel: registers, instructions, and the options that the native machine reads."""

import enum
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import Type


@dataclass(eq=False)
class Register:
    """Room for one tensor. An invariant register is the same in every program of a launch."""

    lanes: int
    width: int
    is_invariant: bool = False


@dataclass(frozen=True)
class Value:
    """A register read as a type. Reshapes and bitcasts are other readings of the same register."""

    register: Register
    type: Type

    @property
    def element(self) -> str:
        return self.type.element

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    def read_as(self, element: str) -> "Value":
        return Value(self.register, self.type.of(element))

    def reshaped(self, shape: Sequence[int]) -> "Value":
        return Value(self.register, self.type.shaped(tuple(shape)))

    def unsigned(self) -> "Value":
        return self.read_as("u" + self.element[1:])


class Rounding(enum.IntEnum):
    NEAREST_EVEN = 0
    TOWARD_ZERO = 1
    DOWN = 2
    UP = 3


# As PTX and libdevice spell them.
ROUNDINGS = {
    "rn": Rounding.NEAREST_EVEN,
    "rz": Rounding.TOWARD_ZERO,
    "rd": Rounding.DOWN,
    "rm": Rounding.DOWN,
    "ru": Rounding.UP,
    "rp": Rounding.UP,
}


class Order(enum.IntEnum):
    """How firmly an access orders the accesses around it. Mirrors `Order` in ordering.h."""

    NONE = 0
    WEAK = 1
    STRONG = 2


class Effect(enum.Enum):
    """What an instruction does to memory."""

    LOAD = "load"
    STORE = "store"
    ATOMIC = "atomic"


@dataclass
class AccessOptions:
    """Mirrors `Options` in memory.cpp."""

    acquires: Order = Order.NONE
    releases: Order = Order.NONE
    follows_signal: bool = False
    is_volatile: bool = False
    is_read_by_all: bool = False
    waits_for_threads: bool = False
    is_float: bool = False
    nan_bits: int = 0


@dataclass(eq=False)
class Label:
    """A place among the instructions, known once it has been reached."""

    before: "Instruction | None" = None


@dataclass
class LoopOptions:
    """Mirrors `LoopOptions` in control.cpp."""

    start: Label
    number: int
    is_counted: bool
    reads_memory: bool = False
    polls: bool = False


@dataclass(eq=False)
class Instruction:
    """One step of the machine, and the IR operation that it comes from."""

    opcode: str
    out: Register | None
    inputs: list[Register | None]
    operation: Operation
    options: Sequence[int | Label] = ()
    rounding: Rounding = Rounding.NEAREST_EVEN
    is_pure: bool = False
    effect: Effect | None = None
    access: AccessOptions | None = None
    element: str = ""  # Of an access: the type of what it loads or stores.
    loop: LoopOptions | None = None
    # Of a branch: where its choice stops mattering. None is the end of the program.
    decides_until: Label | None = None

    @property
    def registers(self) -> list[Register]:
        """The inputs that are there."""
        return [register for register in self.inputs if register is not None]

    @property
    def width(self) -> int:
        """Of an access: the bytes that each lane touches."""
        data = self.out or self.inputs[2]
        assert data is not None
        return data.width

    def all_options(self) -> Sequence[int | Label]:
        if self.access is not None:
            return astuple(self.access)
        if self.loop is not None:
            return list(vars(self.loop).values())
        return self.options


@dataclass
class Loop:
    """The moves in `carries` hand values to the next iteration, and `repeat` starts it."""

    first: Instruction
    repeat: Instruction
    carries: list[Instruction]


@dataclass
class Program:
    """`prologue` fills the invariant registers once; `body` runs for each point of the grid."""

    prologue: list[Instruction] = field(default_factory=list)
    body: list[Instruction] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    has_fence: bool = False

    @property
    def instructions(self) -> list[Instruction]:
        return self.prologue + self.body
