"""The hard cases for one kernel in one dtype and format."""

import itertools
import random
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from opstrata.harness.nesting import tensors_of
from opstrata.verify._assumptions import Premise
from opstrata.verify._inputs.case import ALL, Case, Check
from opstrata.verify._inputs.layouts import suits
from opstrata.verify._oracle.accidents import asks_for_rank
from opstrata.verify._planning.baseline import Baseline
from opstrata.verify._planning.contents import Contents
from opstrata.verify._planning.sizes import MAX_ELEMENTS, SMALL

_TOKENS = (0, 1, 2, 3, 8, 17, 33, 65, 129, 257, 1025)
# Primes, powers of two and the sizes just past them, and multiples of 16 that are no power of two.
_WIDTHS = (1, 2, 3, 7, 16, 17, 33, 48, 64, 65, 127, 128, 129, 257, 513, 768, 1024, 1025, 2049)
_WIDE = (4096, 4099, 5120, 8193, 16385, 32769, 65537, 131101)
_OTHERS = (1, 2, 3, 7, 16, 17, 33, 64, 65, 129, 257, 1025, 4099)
_PAST_GRID_LIMIT = 65537

_LAYOUTS = ("padded", "ragged", "strided", "transposed", "unmergeable", "sliced", "misaligned")
_WIDE_VALUES = ("negative", "large", "outliers", "offset", "ramp", "tiny", "shifted")
_OPTION_VALUES = ("tiny", "moderate", "large", "offset")
_QUICK_VALUES = ("zeros", "tiny", "large", "negative")
_MIXTURES = 16
_PLAIN_DTYPES = 3


class Planner:
    """Lists the cases of one dtype and format.

    Args:
        baseline: The small cases to start from.
        turn: How many of the kernel's dtypes and formats came before this one. The first, with 0,
            gets every case, and each later one a different sample of them.
    """

    def __init__(self, baseline: Baseline, turn: int) -> None:
        self._baseline, self._turn = baseline, turn
        self._maker, self._sizes, self._base = baseline.maker, baseline.sizes, baseline.base
        self._subject = baseline.maker.subject
        self._tensors = tensors_of(baseline.arguments)
        self._contents = Contents(baseline)
        self._signed = self._contents.signed

    def full(self) -> list[Case]:
        base, contents = self._base, self._contents
        first = [base.but(check=check) for check in (Check.STATE, Check.RANDOM)]
        if not self._turn:
            moved = self._baseline.with_all_options(base)
            first += [moved.but(is_worth_preparing=True), moved.but(check=Check.STATE)]
        values = [*contents.floats(), *contents.nonfinite(base), *contents.stale()]
        values += [*contents.integers(base), *contents.numbers(base), *contents.draws()]
        values += contents.low_scores(base)
        others = [*self._options(), *self._layouts(), *self._ranks(), *self._size_sweep()]
        others += [*self._grown(), *self._mixtures(), *self._sizes_apart()]
        # Values meet each dtype's own limits. The rest is much alike from one dtype to the next.
        if self._turn >= _PLAIN_DTYPES:
            values, others = values[self._turn % 3 :: 3], others[self._turn % 6 :: 6]
        elif self._turn:
            others = others[self._turn % 3 :: 3]
        return _small_first([*first, *values, *others]) + list(self._checks())

    def quick(self) -> list[Case]:
        """A few of each kind, which need few builds of the kernel."""
        base, sizes, contents = self._base, self._sizes, self._contents
        if self._turn:  # The kernel is much the same as in its first format.
            return [base.holding(path, kind) for path in self._signed[:1] for kind in _QUICK_VALUES]
        cases = [base.but(check=Check.STATE), base.but(check=Check.RANDOM)]
        cases += [self._baseline.with_all_options(base), *contents.numbers(base)]
        for path in self._signed[:1]:
            cases += [base.holding(path, kind) for kind in _QUICK_VALUES]
        cases += [*list(contents.nonfinite(base))[:6], *contents.stale(), *contents.integers(base)]
        for path, tensor in self._tensors.items():
            cases += [base.laid_out(path, s) for s in ("padded", "strided") if suits(s, tensor)]
        for key, _ in base.sizes:
            rungs = [0, 1, 33] if key == sizes.tokens else [33]
            if key == sizes.width:
                rungs += [1025, 17001]
            cases += sizes.ladder(base, key, rungs, MAX_ELEMENTS // 4)
        cases += [base.but(check=Check.HOST), base.but(check=Check.BACKWARD)]
        return _small_first(cases) + list(self._overflows([base]))

    def _options(self) -> Iterator[Case]:
        options = self._baseline.options
        for name, pairs in options.items():
            yield from (home.opting(**{name: value}) for home, value in pairs)
            for home, value in pairs[:2]:  # An epsilon, a cap or another formula shows at extremes.
                for path, kind in itertools.product(self._signed[:1], _OPTION_VALUES):
                    yield home.opting(**{name: value}).holding(path, kind)
                if len(self._signed) > 1:
                    yield home.opting(**{name: value}).holding(ALL, "large")
        pairings = [
            self._base.opting(**{a: first, b: second})
            for a, b in itertools.combinations(options, 2)
            for (_, first), (_, second) in itertools.product(options[a][:3], options[b][:3])
        ]
        yield from pairings[:: len(pairings) // 16 + 1]
        yield self._baseline.with_all_options(self._base)
        yield self._baseline.with_all_options(self._baseline.aligned, 0)

    def _layouts(self) -> Iterator[Case]:
        base, aligned = self._base, self._baseline.aligned
        for path, tensor in self._tensors.items():
            layouts = list(_LAYOUTS)
            if not tensor.is_contiguous():
                layouts.append("contiguous")
            if path in self._signed and not self._subject.writes(path):
                layouts.append("broadcast")
            if self._can_be_huge(path, tensor):
                layouts.append("far")
            yield from (base.laid_out(path, each) for each in layouts if suits(each, tensor))
        for layout in ("ragged", "strided", "transposed", "misaligned", "padded"):
            is_worth_preparing = layout == "ragged" and not self._turn
            yield aligned.laid_out(ALL, layout).but(is_worth_preparing=is_worth_preparing)
        for layout in ("strided", "ragged"):
            yield self._baseline.with_all_options(aligned).laid_out(ALL, layout)
        yield self._baseline.with_tokens(base, 1).laid_out(ALL, "strided")

    def _can_be_huge(self, path: str, tensor: Tensor) -> bool:
        """Activations and caches grow past 2^31 elements. Tables, scales and weights do not."""
        floats = [each for each in self._tensors.values() if each.is_floating_point()]
        first = floats[0] if floats else tensor
        is_like_first = tensor.dtype == first.dtype and tensor.shape[:1] == first.shape[:1]
        is_large_output = self._subject.writes(path) and 16 * tensor.numel() > first.numel()
        is_cache = tensor.is_floating_point() and (tensor.ndim > 2 or is_large_output)
        return (is_like_first and tensor.shape[-1:] != (1,)) or is_cache

    def _ranks(self) -> Iterator[Case]:
        """An op promises all that its reference does, and so does a function whose reference asks.

        Any other function that is right at a higher rank must be so in each layout too.
        """
        subject, stacked = self._subject, self._base.but(rank="3d")
        arguments = self._baseline.arguments
        is_meant = subject.reference is not None and asks_for_rank(subject, arguments)
        if is_meant:
            yield self._baseline.aligned.but(rank="split")
        if subject.op is None and not is_meant:
            if self._maker.assumptions.conditions:  # They may be written for this rank alone.
                return
            stacked = stacked.but(is_tentative=True)
        if not self._is_rowwise(stacked):
            return
        yield stacked
        for path, tensor in self._tensors.items():
            if tensor.ndim == 2:
                for layout in ("unmergeable", "sliced", "transposed"):
                    yield stacked.laid_out(path, layout)
        if not stacked.is_tentative:
            yield stacked.but(rank="1d")

    def _is_rowwise(self, stacked: Case) -> bool:
        """Whether leading dimensions are a batch, and not taken by an accident of broadcasting."""
        flat, split = self._sizes.results(self._base), self._sizes.results(stacked)
        if not flat or not split:
            return False
        for rows, stack in zip(flat.values(), split.values(), strict=False):
            if not isinstance(rows, Tensor):
                return False
            # One that is summed over the rows keeps its shape.
            merged = (stack.flatten(0, 1) if stack.ndim > max(rows.ndim, 1) else stack).double()
            if merged.shape != rows.shape:
                return False
            if not torch.allclose(merged, rows.double(), 0.02, 0.02, equal_nan=True):
                return False
        return True

    def _sizes_apart(self) -> Iterator[Case]:
        """Sizes that are equal in the example and need not be, as q's and k's heads."""
        if self._subject.reference is None or self._maker.assumptions.conditions:
            return
        for key, size in self._base.sizes:
            others = self._maker.dimensions_of(key)[1:]
            groups = [others[start:] for start in range(len(others))] + [[each] for each in others]
            for group, other_size in itertools.product(groups[:8], (size // 2, 2 * size)):
                apart = self._base.resized(**dict.fromkeys(group, other_size))
                if other_size > 1 and self._sizes.is_served(apart):
                    yield apart.but(is_tentative=True)

    def _size_sweep(self) -> Iterator[Case]:
        sizes, with_tokens, seen = self._sizes, self._baseline.with_tokens, set()
        for home in (self._base, *self._baseline.small):
            for key in [key for key, _ in home.sizes if key not in seen]:
                seen.add(key)
                if key == sizes.tokens:
                    yield from sizes.ladder(home, key, _TOKENS)
                if key == sizes.width:
                    yield from sizes.ladder(with_tokens(home, 3), key, _WIDTHS)
                    yield from sizes.ladder(with_tokens(home, 2), key, _WIDE)
                elif key != sizes.tokens:
                    yield from sizes.ladder(with_tokens(home, 3), key, _OTHERS)
        if sizes.tokens and sizes.width and sizes.tokens != sizes.width and not self._turn:
            narrow = sizes.nearest(self._base, sizes.width, 2) or self._base
            for case in sizes.ladder(narrow, sizes.tokens, (65, _PAST_GRID_LIMIT)):
                yield case.but(grown="grid")

    def _grown(self) -> Iterator[Case]:
        """A long row or a long sequence often takes another path, which must be right too."""
        home, sizes = self._baseline.with_tokens(self._base, 3), self._sizes
        for key, _ in home.sizes:
            if (medium := sizes.largest(home, key, (33, 131), SMALL)) is not None:
                for name, pairs in self._baseline.options.items():
                    yield medium.opting(**{name: pairs[0][1]})
            if key == sizes.width:
                ladders = [[203, 1100, 4201], [4201, 17001, 66001]]
            elif key == sizes.tokens:
                ladders = [[17, 70, 300] if self._contents.has_segments else [17, 70]]
            else:
                ladders = [[33, 300, 1100]]
            for rungs in ladders:
                if (case := sizes.largest(home, key, rungs, MAX_ELEMENTS // 2)) is not None:
                    yield case.but(is_worth_preparing=rungs[0] == 203 and not self._turn)
                    yield from self._around(case, is_wide=key == sizes.width)

    def _around(self, case: Case, is_wide: bool) -> Iterator[Case]:
        yield self._baseline.with_all_options(case)
        yield case.laid_out(ALL, "strided")
        if self._signed:
            yield case.laid_out(ALL, "ragged").holding(ALL, "shifted")
        for path in self._signed[:1]:
            kinds = _WIDE_VALUES if is_wide else ("moderate", "shifted")
            yield from (case.holding(path, kind) for kind in kinds)
        if is_wide:
            yield from self._contents.nonfinite(case, patterns=("-prefix", "-suffix", "nan-row"))
            yield from self._contents.numbers(case)
        yield from self._contents.integers(case, is_grown=True)

    def _mixtures(self) -> Iterator[Case]:
        rng, sizes = random.Random(self._maker.seed + self._turn), self._sizes
        for draw in range(10, 10 + _MIXTURES):
            case = rng.choice([self._base, *self._baseline.small])
            for key, size in case.sizes:
                is_rows = key == sizes.tokens and key != sizes.width
                choices = (1, 2, 3, 5, 9) if is_rows else (size, size, *_OTHERS[:9])
                moved = sizes.nearest(case, key, rng.choice(choices))
                if moved is not None and (sizes.elements(moved) or 0) < SMALL:
                    case = moved
            for name, pairs in self._baseline.options.items():
                if rng.random() < 0.5:
                    case = case.opting(**{name: rng.choice(pairs)[1]})
            kind = rng.choice(("varied", "moderate", "negative", "outliers", "uneven-rows"))
            for path in self._signed[:1]:
                case = case.holding(path, kind)
            for path, tensor in self._tensors.items():
                if rng.random() < 0.5:
                    layout = rng.choice(_LAYOUTS)
                    if suits(layout, tensor):
                        case = case.laid_out(path, layout)
            yield case.but(draw=draw, grown="mixture")

    def _checks(self) -> Iterator[Case]:
        """The cases that take several calls. Most do not depend on the dtype."""
        base, sizes, homes = self._base, self._sizes, [self._base]
        if sizes.width is not None and sizes.width != sizes.tokens:
            few = self._baseline.with_tokens(base, 3)
            for rungs in [(1100, 4201), (4201, 17001, 66001)]:
                if wide := sizes.largest(few, sizes.width, rungs, MAX_ELEMENTS // 2):
                    homes.append(wide.but(grown=None))
        if self._turn < _PLAIN_DTYPES:
            yield from (home.but(check=Check.BACKWARD) for home in homes[:2])
            if sizes.tokens is not None and sizes.tokens != sizes.width:
                yield from (home.but(check=Check.BATCH, along=sizes.tokens) for home in homes[:2])
        if self._turn:
            yield from self._overflows([base])
            return
        moved = self._baseline.with_all_options(base)
        many_rows = self._baseline.with_tokens(base, 257)
        yield from (home.but(check=Check.BACKWARD) for home in (moved, many_rows))
        yield from (base.laid_out(ALL, s).but(check=Check.BACKWARD) for s in ("padded", "strided"))
        yield from self._contents.low_scores(moved)
        yield from (home.but(check=Check.IN_PLACE) for home in (*homes, many_rows))
        yield from (home.but(check=Check.RANDOM) for home in homes[1:2])
        yield from (home.but(check=Check.FLOAT64) for home in (*homes, moved))
        yield base.but(check=Check.HOST)
        if sizes.tokens is not None:
            yield base.but(check=Check.BINARIES, along=sizes.tokens)
            if sizes.tokens not in self._maker.generator.size_limits():
                yield base.but(check=Check.GRID, along=sizes.tokens)
        yield from self._overflows([*homes, moved])
        yield from (base.but(check=check) for check in (Check.STREAM, Check.GRAPH, Check.COMPILED))

    def _overflows(self, homes: list[Case]) -> Iterator[Case]:
        """Along the tokens, and along any other size that is not limited and counts rows."""
        if self._maker.assumptions.hold(Premise.INT32_OFFSETS):
            return
        limits = self._maker.generator.size_limits()
        for key, _ in self._base.sizes:
            if key in limits:
                continue
            if key == self._sizes.tokens:
                yield from (home.but(check=Check.OVERFLOW, along=key) for home in homes)
            elif self._counts_rows_of_a_table(key):
                yield homes[0].but(check=Check.OVERFLOW, along=key)

    def _counts_rows_of_a_table(self, key: str) -> bool:
        """Whether it is the first dimension of a cache, of experts, or of what an index picks."""
        doubled = self._sizes.nearest(self._base, key, 2 * self._base.size(key))
        if doubled is None:
            return False
        return any(
            after.is_floating_point()
            and after.ndim >= (2 if self._contents.has_indices else 3)
            and len(after) > len(self._tensors[path])
            and after.shape[1:] == self._tensors[path].shape[1:]
            for path, after in tensors_of(self._maker.make(doubled)).items()
        )


def contract_cases(base: Case, tensors: dict[str, Tensor]) -> list[Case]:
    """For a bare overload with no reference, whose valid sizes and values nothing here can tell."""
    layouts = [
        base.laid_out(path, layout)
        for path, tensor in tensors.items()
        for layout in _LAYOUTS
        if suits(layout, tensor)
    ]
    checks = [Check.EXAMPLE, Check.STATE, Check.RANDOM, Check.HOST]
    checks += [Check.STREAM, Check.GRAPH, Check.COMPILED]
    return [base, *(base.but(check=check) for check in checks), *layouts]


def _small_first(cases: Iterable[Case]) -> list[Case]:
    """Each case once, and the costly ones last, so that the first failure is a simple one."""
    unique: dict[str, Case] = {}
    for case in sorted(cases, key=lambda case: case.grown is not None):
        unique.setdefault(str(case), case)
    return list(unique.values())
