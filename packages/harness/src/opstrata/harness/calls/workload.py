"""What a running program calls: shapes, strides, dtypes, options and counts, never contents."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from opstrata.core import get_op, observe_calls
from opstrata.harness import files, writing
from opstrata.harness.calls.specs import TensorSpec, describe, from_json, realize, spec_of, to_json
from opstrata.harness.errors import UsageError
from opstrata.harness.lookup import find_op, generator_for

# This many different calls are kept exactly, and as many again to the nearest power of two.
MAX_CALLS = 2048

_Key = tuple[str, tuple[tuple[str, Any], ...]]


@dataclass(frozen=True)
class Call:
    """`count` calls of one op with arguments like `specs`."""

    op: str
    specs: dict[str, Any]
    count: int

    @property
    def dtype(self) -> torch.dtype:
        """That of the first floating-point tensor, or failing that of the first tensor."""
        dtypes = [spec.dtype for spec in self.specs.values() if isinstance(spec, TensorSpec)]
        floats = [dtype for dtype in dtypes if dtype.is_floating_point]
        return next(iter(floats or dtypes), torch.float32)

    @property
    def label(self) -> str:
        """Each argument that is not at its default, with any strides and dtype that stand out."""
        parameters, parts = find_op(self.op).signature.parameters, []
        for name, spec in self.specs.items():
            if name not in parameters or spec != parameters[name].default:
                other = isinstance(spec, TensorSpec) and spec.dtype != self.dtype
                dtype = describe(spec.dtype) if other else ""
                parts.append(f"{name}={dtype}{describe(spec)}")
        return " ".join(parts)

    def arguments(self, device: torch.device | str, seed: int = 42) -> dict[str, Any]:
        """Random arguments for this call, made valid by the op's generator if it has one."""
        device, op = torch.device(device), find_op(self.op)
        rng = torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)
        made = {name: realize(spec, device, rng) for name, spec in self.specs.items()}
        try:
            made = op.bind(**made)
        except TypeError as error:
            raise UsageError(f"the workload does not fit {error}; capture it again") from None
        try:
            generator = generator_for(op, self.dtype, device, seed=seed)
        except UsageError:
            return made
        generator.make_valid(made)
        return made


@dataclass(frozen=True)
class _SavedCall:
    """A `Call` as a workload's file holds it."""

    op: str
    arguments: dict[str, Any]
    count: int

    def __post_init__(self) -> None:
        if self.count < 0:
            raise ValueError(f"a count cannot be {self.count}")


@dataclass(frozen=True)
class _Document:
    """What a workload's file holds."""

    calls: tuple[_SavedCall, ...]
    merged: int
    unrecorded: int


class Workload:
    """The calls that `capture` saw.

    Past 2,048 different calls, a new one is counted with another whose sizes have the same powers
    of two.

    Attributes:
        merged: How many calls were counted so.
        unrecorded: How many fit nowhere, or had an argument that no file can hold.
    """

    def __init__(self) -> None:
        self.merged = 0
        self.unrecorded = 0
        self._counts: Counter[_Key] = Counter()
        self._alike: dict[Any, _Key] = {}
        self._lock = threading.Lock()

    @property
    def calls(self) -> list[Call]:
        """From the most frequent down."""
        with self._lock:
            return [Call(op, dict(specs), n) for (op, specs), n in self._counts.most_common()]

    def save(self, path: writing.PathLike) -> None:
        """Write it to `path` as JSON. Raises ValueError if that cannot be written."""
        calls = [
            {
                "op": call.op,
                "count": call.count,
                "arguments": {name: to_json(s) for name, s in call.specs.items()},
            }
            for call in self.calls
        ]
        counts = {"merged": self.merged, "unrecorded": self.unrecorded}
        files.save(path, "workload", {**counts, "calls": calls})

    @classmethod
    def load(cls, path: writing.PathLike) -> "Workload":
        """What `save` wrote to `path`. Raises ValueError for any other file."""
        document, workload = files.load(path, "workload", _Document), cls()
        workload.merged, workload.unrecorded = document.merged, document.unrecorded
        for index, call in enumerate(document.calls):
            try:
                specs = tuple((n, from_json(a)) for n, a in call.arguments.items())
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{path} is damaged: in calls[{index}], {error}") from None
            if call.count:
                workload._counts[call.op, specs] += call.count
        return workload

    def __str__(self) -> str:
        return "\n".join(f"{c.count:>8}  {c.op} {c.label}" for c in self.calls) or "no calls"

    def _record(self, op: str, arguments: Mapping[str, Any]) -> None:
        with self._lock:
            try:
                key = op, tuple([(n, spec_of(a)) for n, a in arguments.items()])
            except TypeError:
                self.unrecorded += 1
                return
            if key not in self._counts:
                coarse, full = _coarse(key), len(self._counts) >= MAX_CALLS
                if full and coarse in self._alike:
                    key = self._alike[coarse]
                    self.merged += 1
                elif len(self._counts) >= 2 * MAX_CALLS:
                    self.unrecorded += 1
                    return
                self._alike.setdefault(coarse, key)
            self._counts[key] += 1


@contextmanager
def capture() -> Iterator[Workload]:
    """Record every call of an `@op`, on any thread, eager or from a compiled graph.

    Replays of a CUDA graph and inlined references run no Python, and are not seen.

    Yields:
        The `Workload`, which grows until the block ends.
    """
    workload, selects = Workload(), dict[str, bool]()

    def record(name: str, arguments: Mapping[str, Any]) -> None:
        if name not in selects:
            selects[name] = _is_op(name)
        if selects[name]:
            workload._record(name, arguments)

    with observe_calls(record):
        yield workload


def merge_alike(calls: Iterable[Call]) -> list[Call]:
    """The first of the calls whose sizes have the same powers of two stands for them all."""
    merged: dict[Any, Call] = {}
    for call in calls:
        key = _coarse((call.op, tuple(call.specs.items())))
        first = merged.get(key)
        merged[key] = replace(first, count=first.count + call.count) if first else call
    return list(merged.values())


def _is_op(name: str) -> bool:
    """One from `register_custom_op` has no reference to check it by, and nothing to choose."""
    try:
        return get_op(name).name == name
    except KeyError:
        return False


def _coarse(spec: Any) -> Any:
    """A key under which all floats are alike, and so are ints with the same power of two."""
    if isinstance(spec, TensorSpec):
        return spec.dtype, _coarse(spec.shape), _coarse(spec.strides)
    if isinstance(spec, tuple):
        return tuple(map(_coarse, spec))
    if type(spec) is int:
        return spec.bit_length()
    return float if type(spec) is float else spec
