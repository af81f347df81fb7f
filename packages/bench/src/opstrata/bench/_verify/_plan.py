"""The hard cases for one op in one dtype and format, derived from its generator."""

import itertools
import random
from collections.abc import Iterator

import torch
from torch import Tensor

from opstrata.bench._verify._baseline import Baseline
from opstrata.bench._verify._case import ALL, Case
from opstrata.bench._verify._inputs import Inputs
from opstrata.bench._verify._layouts import suits
from opstrata.bench._verify._sizes import MAX_ELEMENTS, SMALL
from opstrata.bench._verify._tensors import parameter_of, tensors_of
from opstrata.bench._verify._values import NONFINITE, PATTERNS, SIGNED

_TOKENS = (0, 1, 2, 3, 8, 17, 33, 65, 129, 257, 1025)
# Primes, powers of two and the sizes just past them, and multiples of 16 that are no power of two.
_WIDTHS = (1, 2, 3, 7, 16, 17, 33, 48, 64, 65, 127, 128, 129, 257, 513, 768, 1024, 1025, 2049)
_WIDE = (4096, 4099, 5120, 8193, 16385, 32769, 65537, 131101)
_OTHERS = (1, 2, 3, 7, 16, 17, 33, 64, 65, 129, 257, 1025, 4099)
_PAST_GRID_LIMIT = 65537

_LAYOUTS = ("padded", "ragged", "strided", "transposed", "unmergeable", "sliced", "misaligned")
_OTHER_VALUES = ("zeros", "tiny", "large", "outliers", "shifted", "negative")
_WIDE_VALUES = ("negative", "large", "outliers", "offset", "ramp", "tiny", "shifted")
_OPTION_VALUES = ("tiny", "moderate", "large", "offset")
_MIXTURES = 16


class Plan:
    """`turn` counts the kernel's dtypes and formats that came before this one."""

    def __init__(self, baseline: Baseline, turn: int) -> None:
        self._from, self._turn = baseline, turn
        self._inputs, self._sizes, self._base = baseline.inputs, baseline.sizes, baseline.base
        self._tensors = tensors_of(baseline.arguments)
        self._signed = self._inputs.signed(baseline.arguments)

    def cases(self) -> list[Case]:
        base, moved = self._base, self._from.with_all_options(self._base)
        first = [base.but(prepare=True), base.but(check="state"), *self._from.standard]
        if not self._turn:
            first += [moved.but(prepare=True), moved.but(check="state")]
        values = list(self._value_cases())
        others = [*self._option_cases(), *self._layout_cases(), *self._size_cases()]
        others += [*self._grown_cases(), *self._mixtures()]
        # Values meet each dtype's own limits. The rest is much alike from one dtype to the next.
        if self._turn >= 3:
            values = values[self._turn % 3 :: 3]
        if self._turn >= 3 or (self._turn and len(base.sizes) > 3):
            others = others[self._turn % 3 :: 3]
        last = [base.but(check=check) for check in ("graph", "compiled") if not self._turn]
        unique: dict[str, Case] = {}
        for case in sorted([*first, *values, *others], key=lambda case: case.grown is not None):
            unique.setdefault(str(case), case)
        return [*unique.values(), *last]

    def _option_cases(self) -> Iterator[Case]:
        options = self._from.options
        for name, pairs in options.items():
            yield from (home.opting(**{name: value}) for home, value in pairs)
            for home, value in pairs[:2]:  # An epsilon, a cap or another formula shows at extremes.
                for path, kind in itertools.product(self._signed[:1], _OPTION_VALUES):
                    yield home.opting(**{name: value}).but(values=((path, kind),))
                if len(self._signed) > 1:
                    yield home.opting(**{name: value}).but(values=((ALL, "large"),))
        pairings = [
            self._base.opting(**{a: first, b: second})
            for a, b in itertools.combinations(options, 2)
            for (_, first), (_, second) in itertools.product(options[a][:3], options[b][:3])
        ]
        yield from pairings[:: len(pairings) // 16 + 1]
        yield self._from.with_all_options(self._base)
        yield self._from.with_all_options(self._from.aligned, 0)

    def _layout_cases(self) -> Iterator[Case]:
        base, aligned = self._base, self._from.aligned
        for path, tensor in self._tensors.items():
            layouts = [*_LAYOUTS, *["contiguous"] * (not tensor.is_contiguous())]
            if path in self._signed and parameter_of(path) not in self._inputs.subject.mutated:
                layouts.append("broadcast")
            for layout in [*layouts, *["far"] * self._can_be_huge(path, tensor)]:
                if suits(layout, tensor):
                    yield base.but(layouts=((path, layout),))
        for layout in ("ragged", "strided", "transposed", "misaligned", "padded"):
            prepare = layout == "ragged" and not self._turn
            yield aligned.but(layouts=((ALL, layout),), prepare=prepare)
        for layout in ("strided", "ragged"):
            yield self._from.with_all_options(aligned).but(layouts=((ALL, layout),))
        yield self._from.with_tokens(base, 1).but(layouts=((ALL, "strided"),))
        if self._sizes.elements(stacked := base.but(rank="3d")) and self._is_rowwise(stacked):
            yield stacked
            for path in (path for path, tensor in self._tensors.items() if tensor.ndim == 2):
                for layout in ("unmergeable", "sliced", "transposed"):
                    yield stacked.but(layouts=((path, layout),))
            yield base.but(rank="1d")

    def _can_be_huge(self, path: str, tensor: Tensor) -> bool:
        """Activations and caches grow past 2^31 elements. Tables, scales and weights do not."""
        floats = [each for each in self._tensors.values() if each.is_floating_point()]
        first = floats[0] if floats else tensor
        alike = tensor.dtype == first.dtype and tensor.shape[:1] == first.shape[:1]
        is_written = parameter_of(path) in self._inputs.subject.mutated
        is_cache = tensor.is_floating_point() and (tensor.ndim > 2 or is_written)
        return (alike and tensor.shape[-1:] != (1,)) or is_cache

    def _is_rowwise(self, stacked: Case) -> bool:
        """Whether leading dimensions are a batch, and not taken by an accident of broadcasting."""
        flat, split = self._sizes.results(self._base) or {}, self._sizes.results(stacked) or {}
        return all(
            isinstance(a, Tensor)
            and b.ndim == a.ndim + 1 > 1
            and b.flatten(0, 1).shape == a.shape
            and torch.allclose(b.flatten(0, 1).double(), a.double(), 0.02, 0.02, equal_nan=True)
            for a, b in zip(flat.values(), split.values(), strict=False)
        )

    def _value_cases(self) -> Iterator[Case]:
        for index, path in enumerate(self._inputs.changeable(self._from.arguments)):
            if path not in self._signed:
                kinds = ["varied", "lower", "higher"]
            else:
                kinds = ["varied", *(_OTHER_VALUES if index else SIGNED)]
            if self._tensors[path].dtype not in (torch.bfloat16, torch.float32, torch.float64):
                kinds = [kind for kind in kinds if kind not in ("minute", "huge")]
            yield from (self._base.but(values=((path, kind),)) for kind in kinds)
        if len(self._signed) > 1:
            for kind in ("zeros", "tiny", "moderate", "large", "outliers"):
                yield self._base.but(values=((ALL, kind),))
        yield from (self._base.but(values=(pair,)) for pair in self._nonfinite())
        # Only the generator can vary indices.
        has_indices = not all(tensor.is_floating_point() for tensor in self._tensors.values())
        yield from (self._base.but(draw=draw) for draw in range(2, 10 if has_indices else 4))

    def _nonfinite(self) -> list[tuple[str, str]]:
        declared = self._inputs.hooks.nonfinite_values()
        if declared is None:
            kinds = ("-inf", "-inf-prefix", "-inf-suffix", "inf", "nan")
            wide = [path for path in self._signed[:1] if self._tensors[path].itemsize > 1]
            return [(path, kind) for path in wide for kind in kinds]
        return [
            (path, name + pattern)
            for path in self._tensors
            for name in NONFINITE
            if name in map(str, map(float, declared.get(parameter_of(path), ())))
            for pattern in PATTERNS
        ]

    def _size_cases(self) -> Iterator[Case]:
        sizes, few, seen = self._sizes, self._from.with_tokens, set()
        for home in (self._base, *self._from.small):
            for key in [key for key, _ in home.sizes if key not in seen]:
                seen.add(key)
                if key == sizes.tokens:
                    yield from sizes.ladder(home, key, _TOKENS)
                if key == sizes.width:
                    yield from sizes.ladder(few(home, 3), key, _WIDTHS)
                    yield from sizes.ladder(few(home, 2), key, _WIDE)
                elif key != sizes.tokens:
                    yield from sizes.ladder(few(home, 3), key, _OTHERS)
        if sizes.tokens and sizes.width and sizes.tokens != sizes.width and not self._turn:
            narrow = sizes.nearest(self._base, sizes.width, 2) or self._base
            for case in sizes.ladder(narrow, sizes.tokens, (65, _PAST_GRID_LIMIT)):
                yield case.but(grown="grid")

    def _grown_cases(self) -> Iterator[Case]:
        """A long row or a long sequence often takes another path, which must be right too."""
        home, sizes = self._from.with_tokens(self._base, 3), self._sizes
        for key, _ in home.sizes:
            is_width = key == sizes.width
            others = [[17, 70]] if key == sizes.tokens else [[33, 300, 1100]]
            kinds = _WIDE_VALUES if is_width else ("moderate", "shifted")
            values = [(path, kind) for path in self._signed[:1] for kind in kinds]
            values += [pair for pair in self._nonfinite() if is_width and pair[1].endswith("fix")]
            for case in list(sizes.ladder(home, key, (33, 131), SMALL))[-1:]:
                for name, pairs in self._from.options.items():
                    yield case.opting(**{name: pairs[0][1]})
            for steps in [[203, 1100, 4201], [4201, 17001, 66001]] if is_width else others:
                for case in list(sizes.ladder(home, key, steps, MAX_ELEMENTS // 2))[-1:]:
                    yield case.but(prepare=steps[0] == 203 and not self._turn)
                    yield self._from.with_all_options(case)
                    yield case.but(layouts=((ALL, "strided"),))
                    yield case.but(layouts=((ALL, "ragged"),), values=((ALL, "shifted"),))
                    yield from (case.but(values=(pair,)) for pair in values)

    def _mixtures(self) -> Iterator[Case]:
        rng, sizes = random.Random(self._inputs.seed + self._turn), self._sizes
        for draw in range(10, 10 + _MIXTURES):
            case = rng.choice([self._base, *self._from.small])
            for key, size in case.sizes:
                is_rows = key == sizes.tokens != sizes.width
                choices = (1, 2, 3, 5, 9) if is_rows else (size, size, *_OTHERS[:9])
                moved = sizes.nearest(case, key, rng.choice(choices))
                case = moved if moved and (sizes.elements(moved) or 0) < SMALL else case
            for name, pairs in self._from.options.items():
                case = case.opting(**{name: rng.choice(pairs)[1]}) if rng.random() < 0.5 else case
            kind = rng.choice(("varied", "moderate", "negative", "outliers", "uneven-rows"))
            layouts = [(path, rng.choice(_LAYOUTS)) for path in self._tensors if rng.random() < 0.5]
            yield case.but(
                layouts=tuple(pair for pair in layouts if suits(pair[1], self._tensors[pair[0]])),
                values=tuple((path, kind) for path in self._signed[:1]),
                draw=draw,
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
