"""The native machine's C interface, in exports.cpp."""

import array
import ctypes
import enum
import functools
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from typing import Any

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._engine.build import built_machine


class Status(enum.IntEnum):
    """Why `run_launch` came back."""

    FINISHED = 0
    PAUSED = 1
    PRINTING = 2
    FAULTED = 3
    OUT_OF_MEMORY = 4


class SurveySettings(ctypes.Structure):
    """Which programs a survey runs. launch.h explains the fields."""

    _fields_ = (("stride", c_int64), ("budget", c_int64), ("sectors_in_l1", c_int64))


class Settings(ctypes.Structure):
    """What a launch runs with. launch.h explains the fields."""

    _fields_ = (
        ("grid", c_int64 * 3),
        ("full_grid", c_int64 * 3),
        ("is_sampled", c_int64),
        ("logs_stores", c_int64),
        ("saves_pages", c_int64),
        ("resident_programs", c_int64),
        ("multiprocessors", c_int64),
        ("has_signals", c_int64),
        ("tracks_overflow", c_int64),
        ("counts_bytes", c_int64),
        ("has_exact_dots", c_int64),
        ("has_nan_for_undefined", c_int64),
        ("allowed_codes", c_char_p),
        ("survey", SurveySettings),
    )


class RawFinding(ctypes.Structure):
    """A fault or a hazard in the machine's own terms. A number that does not apply is -1."""

    _fields_ = (
        ("code", c_char_p),
        ("instruction", c_int64),
        ("view", c_int64),
        ("address", c_int64),
        ("other_instruction", c_int64),
        ("other_program", c_int64),
        ("other_access", c_char_p),
        ("program", c_int64),
        ("is_fault", c_int64),
        ("only_spoils_lanes", c_int64),
    )


class Progress(ctypes.Structure):
    """How far a launch has come. Its pointers last until the launch runs on or is destroyed."""

    _fields_ = (
        ("work", c_int64),
        ("programs_started", c_int64),
        ("bytes_requested", c_int64),
        ("bytes_moved", c_int64),
        ("finding_count", c_int64),
        ("findings", POINTER(RawFinding)),
        ("meeting_count", c_int64),
        ("store_count", c_int64),
        ("stores", c_void_p),
        ("program", c_int64),
        ("instruction", c_int64),
        ("printed", c_void_p),
    )


MeetingVisitor = ctypes.CFUNCTYPE(None, *[c_int64] * 5, POINTER(c_int64), c_int64)
PageVisitor = ctypes.CFUNCTYPE(
    None, c_int64, c_int64, c_void_p, c_void_p, POINTER(c_int64), c_int64
)

# Each function's result, and then its parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "find_opcode": (c_int64, c_char_p),
    "create_kernel": (c_void_p, c_char_p, c_int64),
    "destroy_kernel": (None, c_void_p),
    "create_launch": (c_void_p, c_void_p, POINTER(Settings), c_char_p, c_int64, c_char_p),
    "destroy_launch": (None, c_void_p),
    "run_launch": (c_int, c_void_p, c_int64, POINTER(Progress)),
    "read_census": (c_int64, c_void_p, c_void_p, c_void_p),
    "footprint_of": (c_void_p, c_void_p),
    "visit_meetings": (None, c_void_p, MeetingVisitor),
    "visit_saved_pages": (None, c_void_p, PageVisitor),
}


@functools.cache
def machine() -> ctypes.CDLL:
    """The library, which is built first if it has to be."""
    library = ctypes.CDLL(str(built_machine()))
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


@functools.cache
def opcode_of(name: str) -> int:
    opcode: int = machine().find_opcode(name.encode())
    if opcode < 0:
        raise Unsupported(f"the emulator has no instruction {name}")
    return opcode


def packed(numbers: Sequence[int]) -> bytes:
    """An array of int64, as the functions take it."""
    return array.array("q", numbers).tobytes()
