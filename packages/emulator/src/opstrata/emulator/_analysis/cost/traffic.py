"""Work out what a launch moves through L2 and memory, from the surveys of its programs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opstrata.emulator._analysis.cost.hardware import SECTOR, Hardware
from opstrata.emulator._engine.address_space import View
from opstrata.emulator._engine.survey import AccessCounts, Census, distance_in
from opstrata.emulator._lowering.program import Effect, Instruction
from opstrata.emulator._lowering.survey import Survey

_EVICT_FIRST = "2"  # In Triton's EvictionPolicy.
_CACHE_LINE = 128
_ROUNDS = 6  # What misses decides how long L2 keeps data, and that decides what misses.


@dataclass(frozen=True)
class Sample:
    """Some programs of a launch of `programs`, of which the GPU runs `concurrent` at a time.

    `leading` is of those that start first, which shows what they share. `spread` is of some from
    all over the grid, which shows what an access touches. `paths` counts only blocks, and so is as
    a rule of the whole grid. If all the programs could be surveyed in full, the three are one.
    """

    programs: int
    concurrent: int
    leading: Census
    spread: Census
    paths: Census

    @property
    def blocks(self) -> list[float]:
        """How often each runs in a mean program."""
        return [count / self.paths.programs for count in self.paths.blocks]


@dataclass(frozen=True)
class AccessTraffic:
    """The bytes of one load, store or atomic in the whole launch.

    Attributes:
        access: The instruction.
        view: What it reaches, or None if it reaches nothing.
        asked: Those of its lanes.
        touched: Those of the sectors that they lie in.
        distinct: The same with each sector counted once.
        through_l2: What L1 does not serve.
        through_memory: What L2 does not serve either.
        cache_lines: How many it touches, which L1 looks up one at a time.
        requests: How many L2 works through, if it is an atomic.
    """

    access: Instruction
    view: View | None
    asked: float
    touched: float
    distinct: float
    through_l2: float
    through_memory: float
    cache_lines: float
    requests: float


def traffic_of(
    survey: Survey,
    sample: Sample,
    views: Sequence[View],
    hardware: Hardware,
    left_in_l2: Callable[[int], float],
) -> list[AccessTraffic]:
    """`left_in_l2` gives the share of the tensor at an address that earlier steps have left."""
    counter = _Counter(survey.accesses, sample, views, hardware, left_in_l2)
    block_of = {each: n for n, block in enumerate(survey.blocks) for each in block.instructions}
    blocks = [block_of[access] for access in survey.accesses]
    missed = 1.0
    for _ in range(_ROUNDS):
        found = [counter.traffic(number, block, missed) for number, block in enumerate(blocks)]
        touched = sum(each.touched for each in found)
        kept = sum(each.through_memory for each in found if not _is_streamed(each.access))
        missed = (missed + kept / max(touched, 1)) / 2
    return found


def _in_a_row(access: Instruction, size: float) -> AccessTraffic:
    """So many bytes with no gaps, none of which any cache has."""
    return AccessTraffic(
        access, None, size, size, size, size, size, size / _CACHE_LINE, size / SECTOR
    )


def _is_streamed(access: Instruction) -> bool:
    """Whether it tells L2 to drop its data first, so that they push nothing else out."""
    attributes = access.operation.attributes
    if "cachePolicy" in attributes:  # Since Triton 3.9.
        return attributes.get("eviction_policy", "").startswith("evict_first")
    return attributes.get("evict") == _EVICT_FIRST


@dataclass(frozen=True)
class _Counter:
    accesses: Sequence[Instruction]
    sample: Sample
    views: Sequence[View]
    hardware: Hardware
    left_in_l2: Callable[[int], float]

    def traffic(self, number: int, block: int, missed: float) -> AccessTraffic:
        """`missed` is the share of all the launch's sectors that come into L2 to stay."""
        access, sample = self.accesses[number], self.sample
        runs = sample.programs * sample.paths.blocks[block] / sample.paths.programs
        seen = sample.spread if sample.spread.blocks[block] else sample.leading
        if not seen.blocks[block]:  # It is rare, so its lanes are taken to be all on and in a row.
            return _in_a_row(access, runs * access.registers[0].lanes * access.width)
        counts, reuse = seen.accesses[number], sample.leading.accesses[number]
        if not counts.sectors:
            return _in_a_row(access, 0)
        if not reuse.sectors:
            reuse = counts
        scale = runs / seen.blocks[block]
        view = self.views[reuse.view] if reuse.view >= 0 else None
        touched = scale * counts.sectors * SECTOR
        per_sector = touched / reuse.sectors
        distinct = first = per_sector * reuse.first_touches
        again = per_sector * self._evicted(reuse, missed)
        through_l2 = touched - per_sector * reuse.from_l1
        if view is not None:
            size = view.tensor.span + SECTOR
            # Scaled up, the leading programs may come to more than the tensor has. Then the grid
            # goes over it several times, for nothing if it is small or if those run side by side.
            distinct, passes = min(first, size), max(first / size, 1)
            if sample.programs / passes <= sample.concurrent:
                first, again = distinct, again / passes
            elif size <= self.hardware.l2_bytes / 2:
                first = distinct
            if access.effect == Effect.LOAD:
                first -= distinct * self.left_in_l2(view.address)
                if size <= self.hardware.l1_bytes / 4:  # Each multiprocessor keeps its own copy.
                    through_l2 = min(through_l2, size * self.hardware.multiprocessors)
        return AccessTraffic(
            access,
            view,
            asked=scale * counts.bytes,
            touched=touched,
            distinct=distinct,
            through_l2=through_l2,
            through_memory=(first + again) * (2 if access.effect == Effect.ATOMIC else 1),
            cache_lines=scale * counts.cache_lines,
            requests=scale * counts.requests,
        )

    def _evicted(self, counts: AccessCounts, missed: float) -> float:
        """How many of the sectors that were touched before have left L2 since."""
        bytes_per_tick = self.sample.concurrent * missed * SECTOR
        return sum(
            count * (1 - self.hardware.kept_in_l2(distance_in(bucket) * bytes_per_tick))
            for bucket, count in enumerate(counts.distances)
            if count
        )
