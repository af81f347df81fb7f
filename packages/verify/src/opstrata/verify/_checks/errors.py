"""Sort what a kernel raises into its own faults and the limits of this machine.

Only an error's class and the code that raised it decide, and never its words or a file's name.
"""

import dis
import traceback
from pathlib import Path
from types import FrameType, TracebackType

import torch

from opstrata.emulator import Hazard, KernelFault, Unsupported
from opstrata.emulator import Kind as EmulatorKind
from opstrata.harness.errors import in_a_line
from opstrata.verify import _triton
from opstrata.verify._emulator import BuildError, HostPointer
from opstrata.verify._findings import Failed, Fault, Kind, NotChecked, NotRun, Raised

# A report's name for each kind of the emulator's faults, where the two differ.
_FAULT_KINDS = {
    EmulatorKind.OFFSET_OVERFLOW: Kind.OUT_OF_BOUNDS,
    EmulatorKind.READ_ONLY: Kind.CHANGED_INPUT,
    EmulatorKind.MISSING_BARRIER: Kind.RACE,
    EmulatorKind.FALSE_HINT: Kind.MISALIGNED,
    EmulatorKind.GRID_LIMIT: Kind.LAUNCH_LIMIT,
    EmulatorKind.ASSERTION: Kind.ERROR,
}
_LIBRARIES = (
    "torch",
    "triton",
    "contextlib",
    "opstrata.core",
    "opstrata.emulator",
    "opstrata.verify",
)
_NEVER_A_REFUSAL = (torch.AcceleratorError, NameError, ZeroDivisionError)
_TORCH_CHECKS = ("_check_with", "_assert")  # With which a launcher asserts in a traceable way.


def explained(error: Exception, has_no_gpu: bool) -> Exception:
    """The Failed or the NotRun to raise for an error from a kernel."""
    if isinstance(error, Failed | NotRun):
        return error
    if isinstance(error, KernelFault):
        return Failed(from_kernel_fault(error))
    if isinstance(error, Unsupported | BuildError):
        return NotChecked(str(error))
    if isinstance(error, ImportError) and has_no_gpu:
        return NotChecked(f"needs a module that is not here ({in_a_line(error):.120})")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return NotRun("ran out of memory")
    if _triton.is_block_too_large(error):
        return NotRun("needs too large a block")
    place = place_of(error)
    message = f"{_triton.compile_error_text(error):.500}" + (f" ({place})" if place else "")
    if _triton.is_out_of_resources(error):
        return Failed(Fault(Kind.LAUNCH_LIMIT, message, place))
    if isinstance(error, HostPointer):
        return Failed(Fault(Kind.WRONG_DEVICE, message, place))
    return Failed(Fault(Kind.ERROR, message, place, raised=_origin(error)))


def from_kernel_fault(fault: KernelFault) -> Fault:
    kind = _FAULT_KINDS.get(fault.kind) or Kind(fault.kind.value)
    if fault.kind == EmulatorKind.RACE and fault.accesses == ("store", "store"):
        kind = Kind.OVERLAPPING_WRITES
    return _at_its_line(kind, fault)


def from_hazard(hazard: Hazard) -> Fault:
    return _at_its_line(Kind(hazard.kind.value), hazard)


def _at_its_line(kind: Kind, finding: Hazard | KernelFault) -> Fault:
    if finding.program is None:
        return Fault(kind, f"{finding.message} ({finding.kernel})", finding.kernel)
    place = spell_place(finding.file, finding.line)
    where = f"{finding.kernel}, {place}, program {list(finding.program)}"
    return Fault(kind, f"{finding.message} ({where})", place)


def spell_place(file: str, line: int) -> str:
    return f"{Path(file).name}:{line}"


def place_of(error: BaseException) -> str:
    """The innermost line of the kernel's own code that the error passed through, if any."""
    own = [each for each in traceback.walk_tb(error.__traceback__) if not _is_library(each[0])]
    if not own:
        return ""
    frame, line = own[-1]
    return spell_place(frame.f_code.co_filename, line)


def _origin(error: Exception) -> Raised | None:
    if isinstance(error, _NEVER_A_REFUSAL):
        return None
    if _triton.is_static_assert(error):
        return Raised.ON_PURPOSE
    if _triton.is_dot_too_small(error):
        return Raised.FOR_A_SMALL_DOT
    if _triton.is_compile_error(error):
        return Raised.BY_THE_COMPILER
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not _is_raise_statement(last):
        return Raised.BY_A_LIBRARY
    if not _is_library(last.tb_frame) or last.tb_frame.f_code.co_name in _TORCH_CHECKS:
        return Raised.ON_PURPOSE
    return Raised.BY_A_LIBRARY


def _is_raise_statement(entry: TracebackType) -> bool:
    """An `assert` is one too."""
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def _is_library(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__", ""))
    return any(module == name or module.startswith(f"{name}.") for name in _LIBRARIES)
