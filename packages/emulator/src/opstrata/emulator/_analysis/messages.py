"""Put the machine's findings into words."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from opstrata.emulator._base.findings import Hazard, Kind
from opstrata.emulator._engine.address_space import AddressSpace, View
from opstrata.emulator._engine.binding import RawFinding
from opstrata.emulator._engine.kernel import Kernel, program_ids
from opstrata.emulator._lowering.program import Instruction

_ANY_ORDER = "on a GPU programs run in any order"
_PAST_TENSE = {"load": "loaded", "store": "stored", "atomic": "updated atomically"}
_OUTSIDE = "the {access} at offset {offset} is outside {tensor}, which has {layout}"
_ADD_BARRIER = "put tl.debug_barrier() between them"

# For each code, its kind and its message. `Context.describe` gives the fields.
_MESSAGES = {
    "out_of_bounds": (Kind.OUT_OF_BOUNDS, _OUTSIDE),
    "overwrites_neighbour": (Kind.OUT_OF_BOUNDS, _OUTSIDE + ", and hits other data in its storage"),
    "load_from_padding": (Kind.OUT_OF_BOUNDS, _OUTSIDE + ", though inside its storage"),
    "store_to_padding": (
        Kind.OUT_OF_BOUNDS,
        _OUTSIDE + ", in a part of its storage that seems unused",
    ),
    "aligned_in_assembly": (
        Kind.MISALIGNED,
        "inline assembly makes an access at an address that is not a multiple of its whole size",
    ),
    "tma_corner": (Kind.OUT_OF_BOUNDS, "TMA cannot store a block that starts at a negative offset"),
    "tma_base": (Kind.MISALIGNED, "TMA needs the base of a tensor descriptor aligned to 16 bytes"),
    "tma_stride": (
        Kind.MISALIGNED,
        "TMA needs each stride of a tensor descriptor but the last to be a multiple of 16 bytes, "
        "and from 0 to 2^40",
    ),
    "tma_offset": (
        Kind.MISALIGNED,
        "TMA needs a block's offset in the last dimension to be a multiple of 16 bytes",
    ),
    "overflow": (
        Kind.OFFSET_OVERFLOW,
        "the {access} goes to offset {offset} of {tensor}, which has {layout}, because a 32-bit "
        "offset overflowed; widen the index with .to(tl.int64)",
    ),
    "wild_pointer": (Kind.OUT_OF_BOUNDS, "the {access} is at an address in none of the tensors"),
    "misaligned": (
        Kind.MISALIGNED,
        "the {access} of {tensor} is at an address that is not a multiple of its {width} bytes",
    ),
    "read_only": (Kind.READ_ONLY, "the {access} writes to {tensor}, which must not change"),
    "race": (
        Kind.RACE,
        "the {access} is at offset {offset} of {tensor}, which {other_program} {other_access}; "
        + _ANY_ORDER,
    ),
    "lanes_collide": (
        Kind.RACE,
        "two lanes of one store write different values to offset {offset} of {tensor}",
    ),
    "repeated_store": (
        Kind.REPEATED_STORE,
        "it stores to offset {offset} of {tensor} the value that {other_program} stores there too",
    ),
    "weak_ordering": (
        Kind.WEAK_ORDERING,
        "the {access} is at offset {offset} of {tensor}, which {other_program} {other_access}, and "
        "only a relaxed atomic or a volatile flag orders the two; signal with sem='release' and "
        "wait with sem='acquire'",
    ),
    "missing_barrier": (
        Kind.MISSING_BARRIER,
        "the {access} at offset {offset} of {tensor} follows another thread's {other} with no "
        "barrier; " + _ADD_BARRIER,
    ),
    "lucky_barrier": (
        Kind.MISSING_BARRIER,
        "the {access} at offset {offset} of {tensor} follows another lane's {other}, and only the "
        "compiler's choice of layout orders the two; " + _ADD_BARRIER,
    ),
    "early_signal": (
        Kind.MISSING_BARRIER,
        "one thread signals through {tensor} while others may not have finished the {other}; "
        + _ADD_BARRIER,
    ),
    "uninitialised": (
        Kind.UNINITIALISED,
        "the load reads a part of {tensor} that was never written, and that reaches the {other}",
    ),
    "uninitialised_atomic": (
        Kind.UNINITIALISED,
        "the atomic updates a part of {tensor} that was never written; make it with torch.zeros",
    ),
    "no_other": (
        Kind.UNDEFINED,
        "the masked load of {tensor} has no other=, and a lane that is off reaches the {other}",
    ),
    "gather_index": (
        Kind.UNDEFINED,
        "an index of tl.gather is out of range, and its lane reaches the {other}",
    ),
    "some_undefined_value": (Kind.UNDEFINED, "an undefined value reaches the {other}"),
    "division_by_zero": (
        Kind.DIVISION_BY_ZERO,
        "an integer is divided by zero, and the result reaches the {other}",
    ),
    **{
        hint: (Kind.FALSE_HINT, f"tl.{hint} is false of a value that reaches the {{other}}")
        for hint in ("multiple_of", "max_contiguous", "max_constancy")
    },
    "assume": (Kind.FALSE_HINT, "the condition of tl.assume is false"),
    "assert": (Kind.ASSERTION, "device-side assert triggered: {assertion}"),
    "endless_loop": (Kind.HANG, "the loop never ends: nothing that its condition reads changes"),
    "long_loop": (Kind.HANG, "the loop has not ended after 2^26 turns"),
    "deadlock": (Kind.HANG, "the loop waits for a change in memory that no program will make"),
    "deadlock_when_full": (
        Kind.HANG,
        "the loop waits for a program that cannot start, because programs that wait fill the GPU",
    ),
}


def codes_of(kinds: Collection[Kind]) -> bytes | None:
    """The machine's codes for these kinds, as `Settings.allowed_codes` takes them."""
    if not kinds:
        return None
    codes = [code for code, (kind, _) in _MESSAGES.items() if kind in kinds]
    return f" {' '.join(codes)} ".encode()


@dataclass(frozen=True)
class Context:
    """The launch that findings come from."""

    kernel: Kernel
    grid: tuple[int, int, int]
    memory: AddressSpace

    def describe(self, raw: RawFinding) -> Hazard:
        kind, template = _MESSAGES[raw.code.decode()]
        instruction = self.kernel.instructions[raw.instruction]
        view = self.memory.views[raw.view] if raw.view >= 0 else None
        other_access = (raw.other_access or b"").decode()
        fields: dict[str, object] = {
            "access": _noun(instruction),
            "tensor": view.name if view and view.name else "a tensor",
            "other_program": "another program",
            "other_access": _PAST_TENSE.get(other_access),
        }
        if view is not None:
            fields.update(_place_in(view, raw.address))
        if instruction.effect is not None:
            fields["width"] = instruction.width
        if raw.other_program >= 0:
            fields["other_program"] = f"program {program_ids(raw.other_program, self.grid)}"
        if raw.other_instruction >= 0:
            other = self.kernel.source_line(raw.other_instruction)
            noun = _noun(self.kernel.instructions[raw.other_instruction])
            fields["other"] = f"{noun} at {Path(other.file).name}:{other.line}"
        if kind == Kind.ASSERTION:
            fields["assertion"] = instruction.operation.string("message")
        source = self.kernel.source_line(raw.instruction)
        return Hazard(
            kind,
            template.format(**fields),
            self.kernel.name,
            source.file,
            source.line,
            program_ids(raw.program, self.grid),
            view.name if view else None,
            (other_access, _noun(instruction)) if other_access else (),
        )


def _noun(instruction: Instruction) -> str:
    return "branch" if instruction.effect is None else instruction.effect.value


def _place_in(view: View, address: int) -> dict[str, object]:
    tensor = view.tensor
    layout = f"shape {list(tensor.shape)} and strides {list(tensor.strides)}"
    return {"offset": (address - tensor.address) // tensor.itemsize, "layout": layout}
