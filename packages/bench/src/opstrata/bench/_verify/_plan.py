"""The hard cases for one op in one dtype and format, derived from its generator."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._verify import _options
from opstrata.bench._verify._case import ALL, Case
from opstrata.bench._verify._inputs import Inputs
from opstrata.bench._verify._layouts import suits
from opstrata.bench._verify._sizes import MAX_ELEMENTS, SMALL, Sizes
from opstrata.bench._verify._tensors import bits, parameter_of, tensors_of
from opstrata.bench._verify._values import NONFINITE

_TOKENS = (0, 1, 2, 3, 8, 17, 33, 65, 129, 257, 1025)
# Primes, powers of two and the sizes just past them, and multiples of 16 that are no power of two.
_WIDTHS = (1, 2, 3, 7, 16, 17, 33, 48, 64, 65, 127, 128, 129, 257, 513, 768, 1024, 1025, 2049)
_WIDE = (4096, 4099, 5120, 8193, 16385, 32769, 65537, 131101)
_OTHERS = (1, 2, 3, 7, 16, 17, 33, 64, 65, 129, 257, 1025, 4099)
_PAST_GRID_LIMIT = 65537

_LAYOUTS = ("padded", "ragged", "strided", "transposed", "unmergeable", "sliced", "misaligned")
_FIRST_VALUES = """zeros zero-rows constant small tiny minute moderate large huge positive negative
    very-negative outliers shifted offset ramp uneven-rows uneven-columns"""
_OTHER_VALUES = ("zeros", "tiny", "large", "outliers", "shifted", "negative")
_WIDE_VALUES = ("negative", "large", "outliers", "offset", "ramp", "tiny", "shifted")
_MIXTURES = 16


class Refused(Exception):
    """The generator or the reference raises even at the standard shapes."""


class Plan:
    """`turn` numbers a kernel's dtypes and formats. Those after the third get a third of the cases."""

    def __init__(self, inputs: Inputs, turn: int) -> None:
        self._inputs, self._turn = inputs, turn
        self._sizes = sizes = Sizes(inputs)
        shapes = map(inputs.standard, range(len(inputs.shapes)))
        standard = [sizes.shrunk(case, MAX_ELEMENTS) for case in shapes]
        self._standard = [case for case in standard if sizes.elements(case) is not None]
        if not self._standard:
            raise Refused(sizes.error)
        self._small = [self._few_tokens(sizes.shrunk(case, SMALL), 6) for case in self._standard]
        # The shape that gives the most tensors; among those, one with no trivial size.
        self._aligned = max(self._small, key=self._richness)
        self.base = self._aligned
        if sizes.width is not None:
            width = dict(self._aligned.sizes)[sizes.width]
            uneven = sizes.nearest(
                self._aligned, sizes.width, 203 if width > 128 else max(width, 32) + 11
            )
            if uneven is not None and (sizes.elements(uneven) or 0) < 2 * SMALL:
                self.base = uneven
        self.arguments = inputs.make(self.base)
        self._tensors = tensors_of(self.arguments)
        self._signed = inputs.signed(self.arguments)
        self._options = self._valid_options()

    def cases(self) -> list[Case]:
        base = self.base.but(prepare=True)
        first = [base, base.but(check="state"), *self._standard]
        first += [base.but(check=check) for check in ("graph", "compiled") if not self._turn]
        groups = (
            self._option_cases(),
            self._layout_cases(),
            self._value_cases(),
            self._size_cases(),
            self._grown_cases(),
            self._mixtures(),
        )
        rest = list(itertools.chain(*groups))
        if self._turn >= 3:
            rest = rest[self._turn % 3 :: 3]
        return list({str(case): case for case in reversed([*first, *rest])}.values())[::-1]

    def _richness(self, case: Case) -> tuple[int, int, int]:
        tensors = len(tensors_of(self._inputs.make(case)))
        return tensors, sum(size > 1 for _, size in case.sizes), -(self._sizes.elements(case) or 0)

    def _few_tokens(self, case: Case, count: int) -> Case:
        key = self._sizes.tokens
        if key is None or key == self._sizes.width:
            return case
        return self._sizes.nearest(case, key, count) or case

    def _valid_options(self) -> dict[str, list[tuple[Case, Any]]]:
        """For each option, its values, each with a small case at which the reference takes it."""
        inputs, found = self._inputs, {}
        for name, values in _options.candidates(
            inputs.subject, inputs.hooks, self.arguments
        ).items():
            if _options.is_free_text(inputs.subject, inputs.hooks, name):
                junk = self._sizes.results(self.base.but(options=((name, _options.NONSENSE),)))
                values = [v for v in values if not self._same(junk, name, v)]  # noqa: PLW2901
            homes = [self.base, self._aligned, *self._small]
            valid = [
                next(
                    ((c, v) for c in homes if self._sizes.elements(c.but(options=((name, v),)))),
                    None,
                )
                for v in values
            ]
            found[name] = [pair for pair in valid if pair is not None]
        return {name: pairs for name, pairs in found.items() if pairs}

    def _same(self, junk: dict[str, Any] | None, name: str, value: Any) -> bool:
        results = junk and self._sizes.results(self.base.but(options=((name, value),)))
        return bool(junk and results) and all(
            isinstance(a, Tensor) and torch.equal(bits(a), bits(b))
            for a, b in zip((junk or {}).values(), (results or {}).values(), strict=False)
        )

    def _all_options(self, case: Case, pick: int = -1) -> Case:
        """Each option moved, as far as the reference takes them together."""
        for name, pairs in self._options.items():
            moved = case.but(options=(*case.options, (name, pairs[pick % len(pairs)][1])))
            case = moved if self._sizes.elements(moved) else case
        return case

    def _option_cases(self) -> Iterator[Case]:
        for name, pairs in self._options.items():
            for home, value in pairs:
                yield home.but(options=((name, value),))
                if isinstance(value, float) and self._signed:  # An epsilon, a cap or a threshold.
                    kinds = ("tiny",) if abs(value) < 1e-2 else ("moderate",)
                    yield home.but(options=((name, value),), values=((self._signed[0], kinds[0]),))
        for (a, firsts), (b, seconds) in itertools.islice(
            itertools.combinations(self._options.items(), 2), 10
        ):
            yield self.base.but(options=((a, firsts[-1][1]), (b, seconds[-1][1])))
        yield self._all_options(self.base).but(prepare=not self._turn)
        yield self._all_options(self._aligned, 0)

    def _layout_cases(self) -> Iterator[Case]:
        base, mutated = self.base, self._inputs.subject.mutated
        leader = next((t for t in self._tensors.values() if t.is_floating_point()), None)
        for path, tensor in self._tensors.items():
            layouts = [*_LAYOUTS, *["contiguous"] * (not tensor.is_contiguous())]
            if path in self._signed and parameter_of(path) not in mutated:
                layouts.append("broadcast")
            # Activations and caches grow past 2^31 elements. Tables, scales and weights do not.
            like = leader is not None and (tensor.dtype, tensor.shape[:1]) == (
                leader.dtype,
                leader.shape[:1],
            )
            if (like and tensor.shape[-1:] != (1,)) or (
                tensor.is_floating_point() and tensor.ndim > 2
            ):
                layouts.append("far")
            for layout in layouts:
                if suits(layout, tensor):
                    yield base.but(layouts=((path, layout),))
        for layout in ("ragged", "strided", "transposed", "misaligned", "padded"):
            home = self._all_options(self._aligned) if layout == "strided" else self._aligned
            yield home.but(layouts=((ALL, layout),), prepare=layout == "ragged" and not self._turn)
        yield self._few_tokens(base, 1).but(layouts=((ALL, "strided"),))
        matrices = [path for path, tensor in self._tensors.items() if tensor.ndim == 2]
        if self._sizes.elements(stacked := base.but(rank="3d")) and self._is_rowwise(stacked):
            yield stacked
            for path, layout in itertools.product(
                matrices, ("unmergeable", "sliced", "transposed")
            ):
                yield stacked.but(layouts=((path, layout),))
            yield base.but(rank="1d")

    def _is_rowwise(self, stacked: Case) -> bool:
        """Whether leading dimensions are only a batch, and not taken by an accident of broadcasting."""
        flat, split = self._sizes.results(self.base) or {}, self._sizes.results(stacked) or {}
        return all(
            isinstance(a, Tensor)
            and b.ndim == a.ndim + 1
            and b.flatten(0, 1).shape == a.shape
            and torch.allclose(b.flatten(0, 1).double(), a.double(), 0.02, 0.02, equal_nan=True)
            for a, b in zip(flat.values(), split.values(), strict=False)
        )

    def _value_cases(self) -> Iterator[Case]:
        for index, path in enumerate(self._inputs.changeable(self.arguments)):
            if path not in self._signed:
                kinds = ["varied", "lower", "higher"]
            else:
                kinds = ["varied", *(_OTHER_VALUES if index else _FIRST_VALUES.split())]
            if self._tensors[path].dtype not in (torch.bfloat16, torch.float32, torch.float64):
                kinds = [kind for kind in kinds if kind not in ("minute", "huge")]
            yield from (self.base.but(values=((path, kind),)) for kind in kinds)
        if len(self._signed) > 1:
            for kind in ("zeros", "tiny", "moderate", "large", "outliers"):
                yield self.base.but(values=((ALL, kind),))
        yield from (self.base.but(values=(pair,)) for pair in self._nonfinite())
        yield from (self.base.but(draw=draw) for draw in (2, 3))

    def _nonfinite(self) -> list[tuple[str, str]]:
        declared = self._inputs.hooks.nonfinite_values()
        if declared is None:
            kinds = ("-inf", "-inf-prefix", "-inf-suffix", "inf", "nan")
            wide = [path for path in self._signed[:1] if self._tensors[path].itemsize > 1]
            return [(path, kind) for path in wide for kind in kinds]
        return [
            (path, name + pattern)
            for path in self._tensors
            for name, special in NONFINITE.items()
            if str(special) in map(str, map(float, declared.get(parameter_of(path), ())))
            for pattern in ("", "-prefix", "-suffix", "-row")
        ]

    def _size_cases(self) -> Iterator[Case]:
        sizes, seen = self._sizes, set()
        for home in (self.base, *self._small):
            for key, _ in home.sizes:
                if key in seen:
                    continue
                seen.add(key)
                if key == sizes.tokens:
                    yield from sizes.ladder(home, key, _TOKENS)
                if key == sizes.width:
                    yield from sizes.ladder(self._few_tokens(home, 3), key, _WIDTHS)
                    yield from sizes.ladder(self._few_tokens(home, 2), key, _WIDE)
                elif key != sizes.tokens:
                    yield from sizes.ladder(self._few_tokens(home, 3), key, _OTHERS)
        if sizes.tokens and sizes.width and sizes.tokens != sizes.width and not self._turn:
            narrow = sizes.nearest(self.base, sizes.width, 2) or self.base
            for case in sizes.ladder(narrow, sizes.tokens, (65, _PAST_GRID_LIMIT)):
                yield case.but(grown="grid")

    def _grown_cases(self) -> Iterator[Case]:
        """A long row or a long sequence often takes another path, which must get it all right too."""
        home, sizes = self._few_tokens(self.base, 3), self._sizes
        for key, _ in home.sizes:
            if key == sizes.width:
                steps = [(203, 1100, 4201), (4201, 17001, 66001)]
            else:
                steps = [(17, 70)] if key == sizes.tokens else [(33, 300, 1100)]
            for step in steps:
                grown = list(sizes.ladder(home, key, step, MAX_ELEMENTS // 2))[-1:]
                for case in grown:
                    kinds = _WIDE_VALUES if key == sizes.width else ("moderate", "shifted")
                    values = [(path, kind) for path in self._signed[:1] for kind in kinds]
                    values += [pair for pair in self._nonfinite() if pair[1].endswith("fix")]
                    variants = [
                        self._all_options(case),
                        case.but(layouts=((ALL, "strided"),)),
                        case.but(layouts=((ALL, "ragged"),), values=((ALL, "shifted"),)),
                        *(case.but(values=(pair,)) for pair in values),
                    ]
                    yield case.but(
                        prepare=step is steps[0] and key == sizes.width and not self._turn
                    )
                    yield from variants

    def _mixtures(self) -> Iterator[Case]:
        rng, sizes = random.Random(self._inputs.seed + self._turn), self._sizes
        for draw in range(_MIXTURES):
            case = rng.choice([self.base, *self._small])
            for key, size in case.sizes:
                choices = (
                    (1, 2, 3, 5, 9) if key == sizes.tokens != sizes.width else (size, *_OTHERS[:9])
                )
                moved = sizes.nearest(case, key, rng.choice(choices))
                case = moved if moved and (sizes.elements(moved) or 0) < 2 * SMALL else case
            options = [
                (n, rng.choice(p)[1]) for n, p in self._options.items() if rng.random() < 0.5
            ]
            kind = rng.choice(("varied", "moderate", "negative", "outliers", "uneven-rows"))
            yield case.but(
                layouts=tuple(
                    (p, rng.choice(_LAYOUTS)) for p in self._tensors if rng.random() < 0.5
                ),
                values=tuple((path, kind) for path in self._signed[:1]),
                options=tuple(options),
                draw=4 + draw,
                grown="mixture",
            )


def contract_cases(inputs: Inputs) -> list[Case]:
    """For a bare overload, whose valid sizes and values nothing here can tell."""
    base = inputs.standard(0)
    layouts = [
        base.but(layouts=((path, layout),))
        for path, tensor in tensors_of(inputs.make(base)).items()
        for layout in _LAYOUTS
        if suits(layout, tensor)
    ]
    return [base, *(base.but(check=check) for check in ("state", "graph", "compiled")), *layouts]
