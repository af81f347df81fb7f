"""The cases in which all sizes span several of the kernel's own tiles at once.

A masked lane is as much work to the emulator as any other. So as one size grows, the work stays
level until that size needs a second tile, and the cases that have run show each size's tile.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from opstrata.verify._effort import Effort
from opstrata.verify._inputs.case import Case, Check
from opstrata.verify._planning.baseline import Baseline
from opstrata.verify._planning.contents import Contents
from opstrata.verify._planning.sizes import MAX_ELEMENTS

_GROWN = "tiles"
_USUAL_TILE = 128  # Where the emulator has not shown one.
_MORE_WORK = 1.15
_MOST_ELEMENTS = MAX_ELEMENTS // 2
_PAST_A_GROUP = 10  # Tiles. Programs are often reordered in groups of eight.
_PAST_MULTIPROCESSORS = 310  # Tiles, for a launcher that has kept the count of a real GPU's.
_WIDEST = (128, 256, 512)

Run = tuple[Case, Effort]


class Tiling:
    """Lists those cases, for one dtype and format. `runs` are the cases that have passed."""

    def __init__(self, baseline: Baseline, runs: Sequence[Run], is_quick: bool) -> None:
        self._baseline, self._base, self._sizes = baseline, baseline.base, baseline.sizes
        self._has_dots = any(effort.has_dots for _, effort in runs)
        keys = sorted(dict(self._base.sizes), key=lambda key: key != self._sizes.tokens)
        if is_quick or not runs:
            self._tiles = dict.fromkeys(keys, _USUAL_TILE)
        else:
            self._tiles = {key: tile for key in keys if (tile := _tile_of(key, runs))}

    def square(self) -> Iterator[Case]:
        """Three tiles each way, the last one ragged."""
        if self._tiles:
            yield self._spanning([3])

    def others(self) -> Iterator[Case]:
        """Unequal counts, whole tiles, few multiprocessors, and the widest blocks."""
        if not self._tiles:
            return
        square, tall = self._spanning([3]), self._spanning([_PAST_A_GROUP, 3, 2])
        wide = self._spanning([2, 4, _PAST_A_GROUP] if len(self._tiles) > 2 else [2, _PAST_A_GROUP])
        whole = self._aligned(self._spanning([2, 4, 3], is_ragged=False))
        yield from (tall, wide, whole, self._baseline.with_all_options(square))
        yield from Contents(self._baseline).integers(square, is_grown=True)
        yield from (each.but(check=Check.CROWDED) for each in (tall, whole))
        yield from (square.but(check=check) for check in (Check.BACKWARD, Check.IN_PLACE))
        yield from self._past_multiprocessors()
        if self._has_dots:
            yield from self._widest()

    def _spanning(self, counts: Sequence[int], is_ragged: bool = True) -> Case:
        """The sizes take these counts of tiles in turn, as far as the call stays small enough."""
        case = self._base
        for most in (2, 3, max(counts)):
            for number, (key, tile) in enumerate(self._tiles.items()):
                size = min(counts[number % len(counts)], most) * tile
                if is_ragged:
                    size -= tile - min(3 + 2 * number, max(tile - 1, 1))
                if size > case.size(key):
                    case = self._resized(case, key, size)
        return case.but(grown=_GROWN)

    def _resized(self, case: Case, key: str, size: int) -> Case:
        """The case as it is, if at that size it would be too large or not be taken."""
        elements = self._sizes.elements(case) or 0
        if elements * size / max(case.size(key), 1) > 2 * _MOST_ELEMENTS:
            return case
        resized = self._sizes.nearest(case, key, size)
        if resized is None or not self._sizes.is_served(resized):
            return case
        return resized if (self._sizes.elements(resized) or 0) <= _MOST_ELEMENTS else case

    def _aligned(self, case: Case) -> Case:
        """Only sizes that 16 divides let Triton load ahead, into shared memory."""
        for key, size in case.sizes:
            if size > 8 and size % 16:
                case = self._resized(case, key, math.ceil(size / 16) * 16)
        return case

    def _past_multiprocessors(self) -> Iterator[Case]:
        key, case = self._sizes.tokens, self._base
        if key not in self._tiles:
            return
        for other, size in case.sizes:
            if other != key and size > 8:
                case = self._resized(case, other, 8)
        many = self._resized(case, key, _PAST_MULTIPROCESSORS * self._tiles[key] + 1)
        if many != case:
            yield many.but(grown=_GROWN)

    def _widest(self) -> Iterator[Case]:
        """A size that one block covers whole may outgrow shared memory."""
        home = self._aligned(self._spanning([2], is_ragged=False))
        for key, _ in home.sizes:
            if key not in self._tiles:
                yield from self._sizes.ladder(home, key, _WIDEST)


def _tile_of(key: str, runs: Sequence[Run]) -> int | None:
    """None for a size that the blocks grow with, or that changes no work."""
    for is_aligned in (False, True):  # An aligned size may take a path with no masks.
        ladders: dict[object, dict[int, int]] = {}
        for case, effort in runs:
            size = dict(case.sizes).get(key, 0)
            if case.deviations == 0 and size > 1 and (size % 16 == 0) == is_aligned:
                rest = case.resized(**{key: 0}), effort.block_sizes
                ladders.setdefault(rest, {})[size] = effort.work
        if tiles := [tile for ladder in ladders.values() if (tile := _first_step(ladder))]:
            return max(tiles)
    return None


def _first_step(work_by_size: Mapping[int, int]) -> int | None:
    """The power of two past which there is more work."""
    least = work_by_size[min(work_by_size)]
    for size in sorted(work_by_size):
        growth = work_by_size[size] / max(least, 1)
        if growth > _MORE_WORK:
            # If it has grown many times over, the first step lies well before this size.
            most = max(min(size - 1, int(2 * size / (growth - 1))), 1)
            return 1 << (most.bit_length() - 1)
    return None
