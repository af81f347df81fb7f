"""What to verify: a kernel, the source of its inputs, and the dtypes and formats that it claims."""

import functools
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opstrata.bench._errors import UsageError
from opstrata.bench._lookup import dtype_name, generator_for, shapes_for, short_name
from opstrata.bench._verify._case import Case
from opstrata.bench._verify._example import ExampleInputs, ReadyCalls
from opstrata.bench._verify._inputs import Inputs
from opstrata.bench._verify._subject import Subject
from opstrata.bench._verify._tensors import Arguments, copy_of, map_tensors, tensors_of
from opstrata.core import Kernel
from opstrata.signatures import FormatSignature, InputGenerator

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FLOATS = (*DTYPES, torch.float64)

ReadyCall = tuple[torch.dtype, Callable[[], dict[str, Any]]]


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    signature: FormatSignature | None = None
    format: int = 0  # Its number among the kernel's signatures for this dtype.

    @property
    def label(self) -> str | None:
        """The signature, if it says more than the dtype does."""
        plain = all(str(each) == dtype_name(self.dtype) for each in (self.signature or {}).values())
        return None if plain else str(self.signature)


@dataclass(frozen=True)
class Job:
    """The inputs are `calls` if there are any, else `example`, else the op's generator."""

    subject: Subject
    kernel: Kernel | None
    device: torch.device
    dtypes: Sequence[torch.dtype] = ()
    seed: int = 42
    case: Case | None = None
    example: Arguments | None = None
    calls: Sequence[ReadyCall] = ()
    flags: Sequence[str] | None = None  # How the command line named the modules and the workload.

    @property
    def kernel_name(self) -> str:
        return "overload" if self.kernel is None else self.kernel.name

    def variants(self) -> list[Variant]:
        found: list[Variant] = []
        for dtype, signature in self._claims():
            number = sum(variant.dtype == dtype for variant in found)
            found.append(Variant(dtype, signature, number))
        found.sort(key=lambda v: (v.label is not None and v.format > 0, v.format, _rank(v.dtype)))
        return [
            variant
            for variant in found
            if variant.dtype in (self.dtypes or [variant.dtype])
            and (self.case is None or self.case.format == variant.format)
        ]

    def _claims(self) -> Iterator[tuple[torch.dtype, FormatSignature | None]]:
        if self.calls:
            yield from ((dtype, None) for dtype in dict.fromkeys(dtype for dtype, _ in self.calls))
            return
        usual = self.dtypes or (DTYPES if self.example is None else [_dtype_of(self.example)])
        formats = self.kernel.formats if self.kernel else ()
        signatures = [each for each in formats if isinstance(each, FormatSignature)]
        if not signatures:
            yield from ((dtype, None) for dtype in usual)
        for index, signature in enumerate(signatures):
            roles = [
                signature[name] for name in self.subject.signature.parameters if name in signature
            ]
            own = [role.storage_dtype for role in roles if role.storage_dtype in _FLOATS][:1]
            yield from (
                (dtype, signature)
                for dtype in own or usual[: 1 if index and not self.dtypes else None]
            )

    def inputs(self, variant: Variant, shapes: Sequence[Mapping[str, Any]] = ()) -> Inputs:
        generator = functools.partial(self._generator, variant)
        shapes = shapes or self._shapes(variant)
        return Inputs(self.subject, generator, shapes, variant.signature, self.seed)

    def _shapes(self, variant: Variant) -> Sequence[Mapping[str, Any]]:
        if self.calls:
            return [
                {"call": i} for i, (dtype, _) in enumerate(self.calls) if dtype == variant.dtype
            ]
        if isinstance(generator := self._generator(variant, 0), ExampleInputs):
            return [generator.shape]
        assert self.subject.op is not None
        try:
            return shapes_for(self.subject.op) or [{}]
        except UsageError:
            if _has_defaults(generator):
                return [{}]
            raise

    def _generator(self, variant: Variant, draw: int) -> InputGenerator:
        if self.calls:
            return ReadyCalls([make for _, make in self.calls], self.device)
        if self.example is not None:
            own = _dtype_of(self.example)
            example = map_tensors(
                lambda _, t: (
                    copy_of(t, dtype=variant.dtype)
                    if t.dtype == own != variant.dtype and own in _FLOATS
                    else t
                ),
                self.example,
            )
            return ExampleInputs(example, self.device, self.seed + draw, reshuffle=draw > 0)
        if self.subject.op is None:
            raise UsageError(f"{self.subject.name} is not an @op, so give example=(its arguments)")
        try:
            return generator_for(
                self.subject.op,
                variant.dtype,
                self.device,
                format_signature=variant.signature,
                seed=self.seed + draw,
            )
        except UsageError as error:
            raise UsageError(f"{error}, or call verify(op, example=...) from Python") from None

    def command(self, variant: Variant, case: str) -> str:
        """What to type to run this one case again."""
        dtype = dtype_name(variant.dtype)
        if self.example is not None:
            op = self.subject.overload if self.subject.op is None else self.subject.name
            head = f"torch.ops.{op}" if self.kernel is None else f"{op!r}, {self.kernel.name!r}"
            dtypes = f"dtype=torch.{dtype}, " * (variant.dtype in _FLOATS)
            return f"verify({head}, example=example, {dtypes}seed={self.seed}, case={case!r})"
        words = ["opstrata", "verify", short_name(self.subject.name), "--kernel", self.kernel_name]
        words += self._loads(variant) if self.flags is None else self.flags
        words += ["--dtype", dtype] * (variant.dtype in _FLOATS)
        words += ["--device", str(self.device), "--seed", str(self.seed), "--case", case]
        return shlex.join(words)

    def _loads(self, variant: Variant) -> list[str]:
        assert self.subject.op is not None
        assert self.kernel is not None
        parts = (self.subject.op.reference, self.kernel.function, type(self._generator(variant, 0)))
        flags = []
        for name in dict.fromkeys(getattr(part, "__module__", "") for part in parts):
            module = sys.modules.get(name)
            file = getattr(module, "__file__", None)
            if file is not None and not name.startswith("opstrata."):
                # A module of a package may import its siblings, which loading by file would break.
                package = (Path(file).parent / "__init__.py").exists() and name != "__main__"
                flags += ["--load", name if package else min(file, os.path.relpath(file), key=len)]
        return flags


def _dtype_of(example: Arguments) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in tensors_of(example).values()]
    return next((dtype for dtype in dtypes if dtype in _FLOATS), (*dtypes, torch.float32)[0])


def _rank(dtype: torch.dtype) -> int:
    return _FLOATS.index(dtype) if dtype in _FLOATS else len(_FLOATS)


def _has_defaults(generator: InputGenerator) -> bool:
    try:
        generator.generate()
    except TypeError:
        return False
    return True
