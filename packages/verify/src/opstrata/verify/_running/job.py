"""What to verify: a kernel, the source of its inputs, and the dtypes and formats that it claims."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opstrata.core import Kernel
from opstrata.harness.errors import UsageError
from opstrata.harness.lookup import find_kernel
from opstrata.harness.nesting import Arguments, tensors_of
from opstrata.harness.text import dtype_name
from opstrata.signatures import FormatSignature
from opstrata.verify._assumptions import Assumptions
from opstrata.verify._inputs.case import Case
from opstrata.verify._report.records import FUNCTION
from opstrata.verify._subject import Subject

USUAL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FLOATS = (*USUAL_DTYPES, torch.float64)

# A call's dtype, and a function that makes its arguments on the CPU.
ReadyCall = tuple[torch.dtype, Callable[[], dict[str, Any]]]


@dataclass(frozen=True)
class Variant:
    """A dtype, and one of the kernel's formats for it, by its number among those."""

    dtype: torch.dtype
    signature: FormatSignature | None = None
    format: int = 0

    @property
    def label(self) -> str | None:
        """The signature, if it says more than the dtype does."""
        formats = (self.signature or {}).values()
        is_plain = all(str(each) == dtype_name(self.dtype) for each in formats)
        return None if is_plain else str(self.signature)


@dataclass(frozen=True)
class Job:
    """One kernel to verify. The inputs are `calls`, or else `example`, or else a generator's.

    Attributes:
        subject: What is verified.
        kernel: Which of its kernels, if it is an @op.
        device: Where the kernel runs.
        dtypes: Only these. By default all that it claims, or the example's.
        seed: For the random inputs.
        case: Only this one.
        example: One call's arguments, by name.
        calls: Calls that are ready made, such as a workload's.
        assumptions: What every call must meet.
        is_strict: Whether a hazard is a failure.
        is_quick: Whether to run only a few cases of each kind.
        flags: How a command line named the subject and its inputs, if one did.
    """

    subject: Subject
    kernel: Kernel | None
    device: torch.device
    dtypes: Sequence[torch.dtype] = ()
    seed: int = 42
    case: Case | None = None
    example: Arguments | None = None
    calls: Sequence[ReadyCall] = ()
    assumptions: Assumptions = field(default_factory=Assumptions)
    is_strict: bool = False
    is_quick: bool = False
    flags: Sequence[str] | None = None

    @property
    def kernel_name(self) -> str:
        if self.kernel is not None:
            return self.kernel.name
        return "overload" if self.subject.function is None else FUNCTION

    def variants(self) -> list[Variant]:
        """The plain dtypes first, and of each the first format."""
        found: list[Variant] = []
        for dtype, signature in self._claims():
            number = sum(variant.dtype == dtype for variant in found)
            found.append(Variant(dtype, signature, number))
        found.sort(key=lambda variant: (variant.format, _order(variant.dtype)))
        if self.dtypes:
            found = [variant for variant in found if variant.dtype in self.dtypes]
        if self.case is not None:
            found = [variant for variant in found if variant.format == self.case.format]
        return found

    def _claims(self) -> Iterator[tuple[torch.dtype, FormatSignature | None]]:
        if self.calls:
            yield from ((dtype, None) for dtype in dict.fromkeys(dtype for dtype, _ in self.calls))
            return
        usual = self.dtypes or (USUAL_DTYPES if self.example is None else [dtype_of(self.example)])
        formats = () if self.kernel is None else self.kernel.formats
        signatures = [each for each in formats if isinstance(each, FormatSignature)]
        if not signatures:
            yield from ((dtype, None) for dtype in usual)
        for index, signature in enumerate(signatures):
            if (own := self._float_dtype_in(signature)) is not None:
                yield own, signature
            else:  # A quantised format. Unless asked, only the first is tried in every dtype.
                dtypes = usual if index == 0 or self.dtypes else usual[:1]
                yield from ((dtype, signature) for dtype in dtypes)

    def _float_dtype_in(self, signature: Mapping[str, Any]) -> torch.dtype | None:
        names = [name for name in self.subject.signature.parameters if name in signature]
        dtypes: list[torch.dtype] = [signature[name].storage_dtype for name in names]
        return next((dtype for dtype in dtypes if dtype in FLOATS), None)


def kernels_of(subject: Subject, names: Iterable[str]) -> Sequence[Kernel | None]:
    """The named kernels; by default all but the reference, unless that is the only one."""
    names = list(dict.fromkeys(names))
    if subject.op is None:
        if names:
            raise UsageError(f"{subject.name} is not an @op, so it has no kernel {names[0]!r:.60}")
        return [None]
    if names:
        return [find_kernel(subject.op, name) for name in names]
    *others, reference = subject.op.kernels.values()
    return others or [reference]


def dtype_of(example: Arguments) -> torch.dtype:
    """That of its first float tensor of two bytes or more, or else of its first tensor."""
    dtypes = [tensor.dtype for tensor in tensors_of(example).values()]
    floats = [dtype for dtype in dtypes if dtype in FLOATS]
    return next(iter(floats or dtypes), torch.float32)


def _order(dtype: torch.dtype) -> int:
    return FLOATS.index(dtype) if dtype in FLOATS else len(FLOATS)
