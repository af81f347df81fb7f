"""Estimate one Triton launch.

Each multiprocessor runs several programs at once, so that some compute while others wait. A wave
of them takes as long as one would alone, or as all of them keep the multiprocessor busy. Memory,
L2 and its atomics serve all the multiprocessors, and so limit the launch as a whole.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opstrata.emulator._analysis.cost.executions import Correspondence
from opstrata.emulator._analysis.cost.hardware import LAUNCH_US, SECTOR, Hardware, overlapped
from opstrata.emulator._analysis.cost.sass import Binary, Instruction, parse_listing
from opstrata.emulator._analysis.cost.traffic import AccessTraffic, Sample
from opstrata.emulator._analysis.cost.warp import Latencies, time_of_warp
from opstrata.emulator._base import gpus
from opstrata.emulator._base.cost import Bound, LineCost, Step
from opstrata.emulator._engine.kernel import Kernel
from opstrata.emulator._engine.survey import Surveyor
from opstrata.emulator._lowering.program import Effect

_PORT_BYTES_PER_CYCLE = 64  # Between one multiprocessor and L2.
_CYCLES_TO_START_A_PROGRAM = 1.2  # The GPU starts them one at a time.
_CYCLES_FOR_AN_ATOMIC = 4  # On one sector. L2 works on several at once.
_SLICES_OF_L2 = 64
_L1_LATENCY = 32
# A cause is named as the bound if the launch would take less than this share of its time without.
_TELLING = 0.7
# Against bfloat16, by the name of the instruction.
_TENSOR_RATES = {"QGMMA": 2, "IGMMA": 2, "IMMA": 2, "UTCQMMA": 2, "UTCIMMA": 2, "UTCOMMA": 4}


class BuiltKernel:
    """A kernel's survey and its machine code, for all its launches on one kind of GPU."""

    def __init__(self, kernel: Kernel, binary: Binary) -> None:
        self.kernel, self.binary = kernel, binary
        self.surveyor, self.path_surveyor = Surveyor(kernel), Surveyor(kernel, notes_accesses=False)
        listing = parse_listing(binary.listing)
        self.instructions = listing.instructions
        self.correspondence = Correspondence(
            listing, self.surveyor.survey, kernel.locations, 32 * binary.warps
        )

    def resident(self, hardware: Hardware) -> int:
        """How many of its programs fit on one multiprocessor."""
        binary = self.binary
        needs = binary.warps, binary.registers, binary.shared_bytes
        return max(gpus.programs_per_multiprocessor(hardware.platform, *needs), 1)

    def l1_bytes(self, hardware: Hardware) -> float:
        """What shared memory leaves of L1, for each resident program."""
        return max(hardware.l1_bytes / self.resident(hardware) - self.binary.shared_bytes, 1.0)


@dataclass(frozen=True)
class _Launch:
    """A launch, by the needs of its mean program. Times are in cycles.

    Attributes:
        programs: How many there are.
        resident: How many fit on a multiprocessor.
        heaviest: The work of the longest, over that of the mean.
        issue: For how long one occupies its multiprocessor's schedulers or pipes.
        tensor: And its tensor cores.
        port: And its link to L2.
        alone: What one takes with the multiprocessor to itself.
        shared: What one takes of each thing that the whole GPU shares.
    """

    programs: int
    resident: int
    heaviest: float
    issue: float
    tensor: float
    port: float
    alone: float
    shared: dict[Bound, float]

    def cycles(self, multiprocessors: int) -> float:
        waves, rest = divmod(math.ceil(self.programs / multiprocessors), self.resident)
        on_each = waves * self._wave(self.resident) + (self._wave(rest) if rest else 0)
        on_each = max(on_each, self.heaviest * self.alone)
        return overlapped(on_each, *(self.programs * each for each in self.shared.values()))

    def limits(self, multiprocessors: int) -> dict[Bound, float]:
        on_each = self.programs / multiprocessors
        limits = {bound: self.programs * cycles for bound, cycles in self.shared.items()}
        limits[Bound.ISSUE] = on_each * self.issue
        limits[Bound.TENSOR_CORES] = on_each * self.tensor
        limits[Bound.LATENCY] = on_each / self.resident * max(self.alone - self._busy, 0)
        return limits

    @property
    def _busy(self) -> float:
        return overlapped(self.issue, self.tensor, self.port)

    def _wave(self, programs: int) -> float:
        """While one program waits, the others are served."""
        return self._busy + overlapped(max(self.alone - self._busy, 0), (programs - 1) * self._busy)


def estimate_launch(
    built: BuiltKernel, sample: Sample, traffic: Sequence[AccessTraffic], hardware: Hardware
) -> Step:
    blocks = sample.blocks
    executions = built.correspondence.executions(blocks)
    flops = _flops(built, blocks)
    launch = _launch(built, sample, traffic, hardware, executions, flops)
    cycles = launch.cycles(hardware.multiprocessors)
    limits = launch.limits(hardware.multiprocessors)
    bound = max(limits, key=limits.__getitem__)

    # Two causes show only against the same launch without them.
    many = 64 * hardware.multiprocessors
    filled = (
        replace(launch, programs=many * launch.programs).cycles(hardware.multiprocessors) / many
    )
    limits[Bound.FEW_PROGRAMS] = max(cycles - filled, 0)
    if filled < _TELLING * cycles:
        bound = Bound.FEW_PROGRAMS
    if built.binary.stack_bytes:
        kept = _without_spills(built.instructions, executions)
        lean = _launch(built, sample, traffic, hardware, kept, flops).cycles(
            hardware.multiprocessors
        )
        limits[Bound.SPILLS] = max(cycles - lean, 0)
        if lean < _TELLING * cycles:
            bound = Bound.SPILLS

    limits_us = {each: cycles / hardware.clock_mhz for each, cycles in limits.items() if cycles}
    return Step(
        built.kernel.name,
        LAUNCH_US + cycles / hardware.clock_mhz,
        bound,
        round(sum(each.through_memory for each in traffic)),
        round(flops * sample.programs),
        {**limits_us, Bound.LAUNCH: LAUNCH_US},
        _lines(built.kernel, traffic),
    )


def _launch(
    built: BuiltKernel,
    sample: Sample,
    traffic: Sequence[AccessTraffic],
    hardware: Hardware,
    executions: Sequence[float],
    flops: float,
) -> _Launch:
    binary, programs, resident = built.binary, sample.programs, built.resident(hardware)
    loads = [each for each in traffic if each.access.effect != Effect.STORE]
    missed = sum(each.through_memory for each in loads) / max(
        sum(each.touched for each in loads), 1
    )
    # The stacks of the resident programs live in L1, and what does not fit there in L2.
    stack = max(binary.stack_bytes * 32 * binary.warps, 1)
    past_l1 = max(1 - built.l1_bytes(hardware) / stack, 0.0)
    past_l2 = past_l1 * (1 - hardware.kept_in_l2(stack * sample.concurrent))
    spill_latency = _L1_LATENCY + past_l1 * hardware.latency(past_l2)
    latencies = Latencies(hardware.latency(min(missed, 1.0)), spill_latency)
    warp = time_of_warp(built.instructions, executions, hardware, latencies, binary)

    spilt = warp.spill_bytes * binary.warps
    through_l2 = sum(each.through_l2 for each in traffic) / programs + past_l1 * spilt
    through_memory = sum(each.through_memory for each in traffic) / programs + past_l2 * spilt
    cache_lines = sum(each.cache_lines for each in traffic) / programs
    issue = max(warp.issue * binary.warps, cache_lines)
    tensor = flops * _cycles_per_flop(built.instructions, hardware)
    port = through_l2 / _PORT_BYTES_PER_CYCLE
    computing = max(issue, warp.serial)
    if tensor:
        computing = overlapped(computing, tensor + warp.arithmetic * binary.warps)
    if warp.prefetching:
        alone = warp.stalled + overlapped(computing, port, warp.prefetching)
    else:
        alone = warp.stalled + computing + port
    shared = {
        Bound.MEMORY: hardware.memory_us(through_memory) * hardware.clock_mhz,
        Bound.L2: hardware.l2_us(through_l2) * hardware.clock_mhz,
        Bound.ATOMICS: _atomic_cycles(traffic) / programs,
        Bound.TINY_PROGRAMS: _CYCLES_TO_START_A_PROGRAM,
    }
    return _Launch(programs, resident, _heaviest(built, sample), issue, tensor, port, alone, shared)


def _without_spills(instructions: Sequence[Instruction], executions: list[float]) -> list[float]:
    pairs = zip(instructions, executions, strict=True)
    return [0.0 if each.opcode in ("LDL", "STL") else count for each, count in pairs]


def _heaviest(built: BuiltKernel, sample: Sample) -> float:
    heaviest = max(sample.leading.heaviest_program, sample.paths.heaviest_program)
    return max(heaviest / built.surveyor.mean_lanes(sample.paths), 1.0)


def _flops(built: BuiltKernel, blocks: Sequence[float]) -> float:
    """Of the products of a mean program."""
    flops = 0.0
    for block, count in zip(built.surveyor.survey.blocks, blocks, strict=True):
        for instruction in block.instructions:
            if instruction.opcode.startswith("dot."):
                sizes = [each for each in instruction.options[:4] if isinstance(each, int)]
                flops += 2 * count * math.prod(sizes)
    return flops


def _cycles_per_flop(instructions: Sequence[Instruction], hardware: Hardware) -> float:
    """On one multiprocessor. A product that has no use of the tensor cores counts as issue."""
    product = next((each for each in instructions if each.opcode.endswith("MMA")), None)
    if product is None:
        return 0.0
    is_old = product.opcode in ("HMMA", "IMMA", "QMMA")
    tflops = hardware.old_tensor_tflops if is_old else hardware.tensor_tflops
    tflops *= _TENSOR_RATES.get(product.opcode, 1)
    if "TF32" in product.modifiers:
        tflops /= 2
    if product.opcode == "DMMA":
        return 1 / (4 * hardware.fp64_lanes)
    return hardware.multiprocessors * hardware.clock_mhz / (tflops * 1e6)


def _atomic_cycles(traffic: Sequence[AccessTraffic]) -> float:
    """The atomics on one sector take turns."""
    cycles = 0.0
    for each in traffic:
        if each.access.effect == Effect.ATOMIC and each.touched:
            side_by_side = min(max(each.distinct / SECTOR, 1), _SLICES_OF_L2)
            cycles += each.requests * _CYCLES_FOR_AN_ATOMIC / side_by_side
    return cycles


def _lines(kernel: Kernel, traffic: Sequence[AccessTraffic]) -> tuple[LineCost, ...]:
    groups = defaultdict(list)
    for each in traffic:
        if each.touched and each.access.effect is not None:
            source = kernel.locations.source_line(each.access.operation.location)
            tensor = each.view.name if each.view and each.view.name else "memory"
            groups[source.file, source.line, each.access.effect.value, tensor].append(each)
    return tuple(
        LineCost(
            *place,
            bytes=round(sum(each.asked for each in group)),
            wasted_sectors=round(sum(each.touched - each.asked for each in group) / SECTOR),
            memory_bytes=round(sum(each.through_memory for each in group)),
        )
        for place, group in groups.items()
    )
