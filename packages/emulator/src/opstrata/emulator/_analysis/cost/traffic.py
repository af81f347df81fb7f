"""Work out what a launch moves through L2 and memory, from the surveys of its programs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opstrata.emulator._analysis.cost.hardware import SECTOR, Hardware
from opstrata.emulator._engine.address_space import View
from opstrata.emulator._engine.survey import AccessCounts, Census, distance_in
from opstrata.emulator._lowering.program import Effect, Instruction

_EVICT_FIRST = "2"  # In Triton's EvictionPolicy.
_ROUNDS = 6  # What misses decides how long L2 keeps data, and that decides what misses.


@dataclass(frozen=True)
class Sample:
    """Some programs of a launch of `programs`, of which the GPU runs `concurrent` at a time.

    `leading` is of those that start first, which shows what they share. `spread` is of some from
    all over the grid, which shows what a mean one does. If the whole grid ran, the two are one.
    """

    programs: int
    concurrent: int
    leading: Census
    spread: Census

    def mean(self, count: float) -> float:
        """One of the counts of `spread`, for each program."""
        return count / self.spread.programs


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
    """

    access: Instruction
    view: View | None
    asked: float
    touched: float
    distinct: float
    through_l2: float
    through_memory: float
    cache_lines: float


def traffic_of(
    accesses: Sequence[Instruction],
    sample: Sample,
    views: Sequence[View],
    hardware: Hardware,
    left_in_l2: Callable[[int], float],
) -> list[AccessTraffic]:
    """`left_in_l2` gives the share of the tensor at an address that earlier steps have left."""
    counter = _Counter(accesses, sample, views, hardware, left_in_l2)
    missed = 1.0
    for _ in range(_ROUNDS):
        found = [counter.traffic(number, missed) for number in range(len(accesses))]
        touched = sum(each.touched for each in found)
        kept = sum(each.through_memory for each in found if not _is_streamed(each.access))
        missed = (missed + kept / max(touched, 1)) / 2
    return found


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

    def traffic(self, number: int, missed: float) -> AccessTraffic:
        """`missed` is the share of all the launch's sectors that come into L2 to stay."""
        access, sample = self.accesses[number], self.sample
        counts, reuse = sample.spread.accesses[number], sample.leading.accesses[number]
        if not reuse.sectors:
            reuse = counts
        if not counts.sectors:  # It is so rare that only the leading programs came to it.
            counts, scale = reuse, 1.0
        else:
            scale = sample.mean(sample.programs)
        if not counts.sectors:
            return AccessTraffic(access, None, 0, 0, 0, 0, 0, 0)
        view = self.views[reuse.view] if reuse.view >= 0 else None
        touched = scale * counts.sectors * SECTOR
        per_sector = touched / reuse.sectors
        distinct = through_memory = per_sector * reuse.first_touches
        through_l2 = touched - per_sector * reuse.from_l1
        if view is not None:
            size = view.tensor.span + SECTOR
            distinct = min(distinct, size)
            if self._stays_in_l2(size, through_memory):
                through_memory = distinct
            if access.effect == Effect.LOAD:
                through_memory -= distinct * self.left_in_l2(view.address)
                if size <= self.hardware.l1_bytes / 4:  # Each multiprocessor keeps its own copy.
                    through_l2 = min(through_l2, size * self.hardware.multiprocessors)
        through_memory += per_sector * self._evicted(reuse, missed)
        if access.effect == Effect.ATOMIC:
            through_memory *= 2
        asked, cache_lines = scale * counts.bytes, scale * counts.cache_lines
        return AccessTraffic(
            access, view, asked, touched, distinct, through_l2, through_memory, cache_lines
        )

    def _stays_in_l2(self, size: int, first_touched: float) -> bool:
        """Scaled up, the leading programs may come to more than the tensor has. Then the grid goes
        over it several times, for nothing if it is small or if those passes run side by side."""
        programs_in_a_pass = self.sample.programs * size / max(first_touched, 1)
        return size <= self.hardware.l2_bytes / 2 or programs_in_a_pass <= self.sample.concurrent

    def _evicted(self, counts: AccessCounts, missed: float) -> float:
        """How many of the sectors that were touched before have left L2 since."""
        bytes_per_tick = self.sample.concurrent * missed * SECTOR
        return sum(
            count * (1 - self.hardware.kept_in_l2(distance_in(bucket) * bytes_per_tick))
            for bucket, count in enumerate(counts.distances)
            if count
        )
