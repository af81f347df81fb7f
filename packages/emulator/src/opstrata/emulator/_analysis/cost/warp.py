"""Time one warp's way through a kernel's machine code, in cycles."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from opstrata.emulator._analysis.cost.hardware import ISSUE_SHARE, Hardware
from opstrata.emulator._analysis.cost.sass import Binary, Instruction

_SCHEDULERS = 4  # Of a multiprocessor. Each issues one instruction of a warp in a cycle.
_WARP = 32
_L1_BYTES_PER_CYCLE = 128
_ARITHMETIC_LATENCY = 5
_ON_CHIP_LATENCY = 28  # Of shared memory, a shuffle, a barrier, or a hit in L1.

_PIPES = {
    "fp32": "FADD FMUL FFMA",
    "fp64": "DADD DMUL DFMA DSETP",
    "integer": "IADD3 LOP3 SHF LEA PRMT SEL FSEL ISETP FSETP FMNMX IMNMX VIMNMX IABS F2FP",
    "special": "MUFU F2F F2I I2F FRND POPC FLO BREV",
    "L1": "LDG STG LDS STS LDL STL LDSM STSM LDGSTS SHFL ATOMS ATOMG RED REDG",
}
_PIPE_OF = {opcode: pipe for pipe, opcodes in _PIPES.items() for opcode in opcodes.split()}
# What holds a warp up by itself: a barrier, a fence, and the wait for Hopper's tensor cores.
_OWN_CYCLES: dict[tuple[str, ...], float] = {
    ("BAR", "SYNC"): _ON_CHIP_LATENCY,
    ("MEMBAR", "ALL"): _ON_CHIP_LATENCY,
    ("WARPGROUP", "DEPBAR"): 128,
}
_ON_CHIP = ("LDS", "LDSM", "SHFL", "ATOMS", "REDUX", "MUFU", "F2F", "F2I", "I2F")


@dataclass(frozen=True)
class Latencies:
    """In cycles, of a load from a tensor and of one from a spilt register."""

    load: float
    spill: float


@dataclass(frozen=True)
class WarpTime:
    """What one warp of a mean program takes.

    Attributes:
        issue: The cycles for which it occupies the busiest part of its multiprocessor.
        arithmetic: The same for its floats alone, which as a rule wait for its products.
        serial: Those that it takes by itself, each instruction waiting for its operands, but for:
        stalled: Those in which it waits for memory.
        prefetching: Those that its asynchronous copies need, which go on beside the rest.
        spill_bytes: What it stores to its stack and loads from there.
    """

    issue: float
    arithmetic: float
    serial: float
    stalled: float
    prefetching: float
    spill_bytes: float


def time_of_warp(
    instructions: Sequence[Instruction],
    executions: Sequence[float],
    hardware: Hardware,
    latencies: Latencies,
    binary: Binary,
) -> WarpTime:
    run = [(each, count) for each, count in zip(instructions, executions, strict=True) if count]
    serial, stalled = _waits(run, hardware, latencies, max(binary.warps / _SCHEDULERS, 1))
    spills = (count * each.width for each, count in run if each.opcode in ("LDL", "STL"))
    busy = _busy_cycles(run, hardware)
    return WarpTime(
        issue=max(busy.values(), default=0.0),
        arithmetic=max(busy["fp32"], busy["special"]),
        serial=serial,
        stalled=stalled,
        prefetching=_exposed_copies(run, binary.stages) * latencies.load,
        spill_bytes=_WARP * sum(spills),
    )


def _busy_cycles(run: list[tuple[Instruction, float]], hardware: Hardware) -> dict[str, float]:
    lanes = {"fp32": hardware.fp32_lanes, "fp64": hardware.fp64_lanes, "integer": 64, "special": 16}
    busy: dict[str, float] = defaultdict(float)
    for instruction, count in run:
        busy["schedulers"] += count / _SCHEDULERS / ISSUE_SHARE
        pipe = _PIPE_OF.get(instruction.opcode)
        if pipe == "L1":
            busy[pipe] += count * max(_WARP * _bytes_of(instruction) / _L1_BYTES_PER_CYCLE, 1)
        elif pipe is not None:
            busy[pipe] += count * _WARP / lanes[pipe]
    return busy


def _bytes_of(access: Instruction) -> int:
    if access.opcode in ("LDSM", "STSM"):  # Its last modifier counts matrices of 4 bytes a thread.
        return 4 * int(access.modifiers[-1]) if access.modifiers[-1] in ("2", "4") else 4
    return access.width


def _waits(
    run: list[tuple[Instruction, float]], hardware: Hardware, latencies: Latencies, turn: float
) -> tuple[float, float]:
    """Issue the instructions in order, once each, and weigh each wait by how often it comes.

    The program's warps share the schedulers, so each has its `turn` only every few cycles.
    """
    far = {"LDG": latencies.load, "ATOMG": latencies.load, "LDL": latencies.spill}
    # For each register: when it is ready, how often it is written, and whether that is by memory.
    pending: dict[str, tuple[float, float, bool]] = {}
    now = serial = stalled = 0.0
    for instruction, count in run:
        opcode = instruction.opcode
        waits = (pending[each] for each in instruction.sources if each in pending)
        ready, writes, is_far = max(waits, default=(now, 0.0, False))
        wait = max(ready - now, 0.0)
        if is_far:
            stalled += wait * min(count, writes)
        else:
            serial += wait * min(count, writes)
        own = _OWN_CYCLES.get((opcode, *instruction.modifiers[:1]), turn)
        if opcode == "MEMBAR" and "CTA" not in instruction.modifiers:
            own = hardware.l2_latency  # It waits until L2 has the thread's earlier writes.
        serial += own * count
        now += wait + own
        if instruction.result is not None and "MMA" not in opcode:
            near = _ON_CHIP_LATENCY if opcode in _ON_CHIP else _ARITHMETIC_LATENCY
            for register in _results(instruction, opcode in far):
                pending[register] = now - turn + far.get(opcode, near), count, opcode in far
    return serial, stalled


def _results(instruction: Instruction, is_load: bool) -> list[str]:
    """A wide load fills several registers in a row."""
    first = instruction.result
    assert first is not None
    if not is_load or not first[1:].isdigit():
        return [first]
    return [f"R{int(first[1:]) + step}" for step in range(max(instruction.width // 4, 1))]


def _exposed_copies(run: list[tuple[Instruction, float]], stages: int) -> float:
    """How many times a warp waits out a whole asynchronous copy, given how many are in flight."""
    by_tma = [count for each, count in run if each.opcode in ("UTMALDG", "UBLKCP")]
    exposed = max(by_tma, default=0.0) / max(stages - 1, 1)
    groups = Counter(count for each, count in run if each.opcode == "LDGDEPBAR")
    waits = [(each, count) for each, count in run if each.opcode == "DEPBAR" and count in groups]
    for count in {count for _, count in waits}:
        left = [_groups_left(each) for each, own in waits if own == count]
        exposed += count / (1 + min(left) / groups[count])
    return exposed


def _groups_left(wait: Instruction) -> int:
    """`DEPBAR.LE SB0, 0x2` lets two groups of copies stay in flight."""
    found = re.search(r"0x[0-9a-f]+", wait.operands)
    return int(found[0], 16) if found else 0
