"""Check the contenders of one case, then time those that are right."""

import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from opstrata.bench._results.records import COMPILED, EAGER, CaseResult, Row
from opstrata.bench._timing.estimates import estimate_contenders
from opstrata.bench._timing.interleaved import Contender
from opstrata.bench._timing.timers import time_contenders
from opstrata.bench._workloads.cases import count_tokens
from opstrata.core import Kernel
from opstrata.emulator import Unsupported
from opstrata.harness.calls.case import TimedCase
from opstrata.harness.errors import UsageError, first_line, in_a_line
from opstrata.harness.lookup import AnyOp
from opstrata.harness.tensors import copies_of
from opstrata.harness.text import dtype_name
from opstrata.platforms import get_platform
from opstrata.verify.internal import check_call, is_emulated_gpu

Arguments = Mapping[str, Any]
_Entry = tuple[Row, Contender | None]
_INTERPRETER = "triton.runtime.interpreter"


@dataclass(frozen=True)
class Lineup:
    """Who takes part. With no `kernels`, all do, but the reference only where it is selected.

    `veto` is asked before a kernel first runs. If it knows a reason not to, it gives the row.
    """

    kernels: Collection[str] = ()
    baselines: bool = True
    peers: bool = False
    estimates: bool = True
    veto: Callable[[str], Row | None] = lambda kernel: None


@torch.inference_mode()
def measure(case: TimedCase, device: torch.device, lineup: Lineup) -> CaseResult:
    op, arguments = case.op, case.arguments(device)
    try:
        cost = case.cost(arguments, op.reference(**copies_of(arguments)))
    except Exception as error:
        raise UsageError(f"{case}: the reference refuses it: {first_line(error)}") from error

    entries = _kernels(op, arguments, device, lineup)
    generator = case.generator(device)
    if lineup.baselines:
        entries.append(_other(EAGER, "baseline", partial(_bound, op, op.reference), arguments))
        entries.append(_other(COMPILED, "baseline", partial(_bound, op, _compiled(op)), arguments))
        for name, function in generator.baselines(arguments).items():
            entries.append(_other(name, "baseline", partial(_by_keyword, function), arguments))
    if lineup.peers:
        for name, function in generator.peers(arguments).items():
            entries.append(_other(name, "peer", partial(_by_keyword, function), arguments))

    rows = [row for row, _ in entries]
    timed = {index: each for index, (_, each) in enumerate(entries) if each is not None}
    is_on_emulator = is_emulated_gpu(device)
    while True:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "this GPU is emulated")  # Its times are dropped.
                contenders = [_blamed(each, index) for index, each in timed.items()]
                times = time_contenders(contenders, arguments, cost.bytes, device)
            break
        except _RaisedWhileTimed as failure:
            status: Any = "wrong" if rows[failure.row].role == "kernel" else "skipped"
            rows[failure.row] = replace(rows[failure.row], status=status, note=str(failure))
            del timed[failure.row]
    for position, index in enumerate(timed):
        row = rows[index]
        kernel = op.kernels[row.name] if row.role == "kernel" else None
        if kernel is not None and (fault := _fault(op, kernel, arguments)) is not None:
            rows[index] = replace(row, status="wrong", note=f"after it was timed: {fault}")
        elif is_on_emulator:
            rows[index] = replace(
                row, status="skipped", note="ran on an emulated GPU, so has no time"
            )
        else:
            remark = times.remarks.get(position, "")
            rows[index] = replace(row, timing=times.timings[position], note=remark)
    # Estimating torch.compile's result would take another compile for each case.
    estimated = {rows[at].name: each for at, each in timed.items() if rows[at].name != COMPILED}
    return CaseResult(
        op=op.name,
        dtype=dtype_name(case.dtype),
        label=case.label,
        shape={k: v if isinstance(v, int | float) else str(v) for k, v in case.shape.items()},
        tokens=count_tokens(case, arguments).tokens,
        count=case.count,
        bytes=cost.bytes,
        operations=cost.operations,
        copy_gbps=None if is_on_emulator else times.copy_gbps,
        control=times.control,
        rows=tuple(rows),
        was_busy=times.was_busy,
        estimates=estimate_contenders(case, estimated, device) if lineup.estimates else {},
    )


class _RaisedWhileTimed(Exception):
    """The contender of the row with this index has raised."""

    def __init__(self, row: int, error: Exception) -> None:
        super().__init__(f"while it was timed, it raised {in_a_line(error)}")
        self.row = row


def _blamed(contender: Contender, row: int) -> Contender:
    """The contender, with any error of its own raised as a `_RaisedWhileTimed` for this row."""

    @contextmanager
    def context() -> Iterator[None]:
        try:
            with contender.context():
                yield
        except Exception as error:
            raise _RaisedWhileTimed(row, error) from error

    return replace(contender, context=context)


def _kernels(op: AnyOp, arguments: Arguments, device: torch.device, lineup: Lineup) -> list[_Entry]:
    chosen = lineup.kernels
    _selected(op, arguments)  # Shows a wrong setting before anything slow starts.
    kernels = [k for k in op.kernels.values() if not chosen or k.name in chosen]
    entries = [_kernel(op, kernel, arguments, device, lineup) for kernel in kernels]
    selected, listed = _selected(op, arguments), []
    for row, contender in entries:
        if row.name == selected:
            # The selected kernel is timed as a program calls it, with nothing forced.
            plain = None if contender is None else replace(contender, context=nullcontext)
            listed.append((replace(row, selected=True), plain))
        elif chosen or row.name != "reference":
            listed.append((row, contender))
    return listed


def _selected(op: AnyOp, arguments: Arguments) -> str | None:
    try:
        return op.explain(**arguments).selected
    except Exception as error:
        raise UsageError(f"cannot select a kernel of {op.name}: {first_line(error)}") from error


def _kernel(
    op: AnyOp, kernel: Kernel, arguments: Arguments, device: torch.device, lineup: Lineup
) -> _Entry:
    platform = get_platform(device)
    try:
        if kernel.prepare and not (kernel.platform and kernel.platform.rejects(platform)):
            _bound(op, kernel.prepare, arguments)()
        reason = kernel.rejects(arguments, platform)
    except Exception as error:
        return Row(kernel.name, "kernel", "wrong", f"raised {first_line(error)}"), None
    if reason is not None:
        return Row(kernel.name, "kernel", "skipped", reason), None
    if kernel.name != "reference" and (row := lineup.veto(kernel.name)) is not None:
        return row, None
    try:
        fault = _fault(op, kernel, arguments)
    except Unsupported as error:
        return Row(kernel.name, "kernel", "skipped", str(error)), None
    if fault is not None:
        return Row(kernel.name, "kernel", "wrong", fault), None
    if _is_interpreted(_bound(op, kernel.function, copies_of(arguments))):
        return Row(kernel.name, "kernel", "skipped", "is right, but ran in an interpreter"), None
    contender = Contender(partial(_bound, op, op), partial(op.use, kernel.name))
    return Row(kernel.name, "kernel", "ok"), contender


def _is_interpreted(call: Callable[[], object]) -> bool:
    """As under TRITON_INTERPRET=1, where a time would say nothing about the kernel."""
    if _INTERPRETER not in sys.modules:
        return False
    modules, previous = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__")))
    try:
        call()
    finally:
        sys.setprofile(previous)
    return _INTERPRETER in modules


def _fault(op: AnyOp, kernel: Kernel, arguments: Arguments) -> str | None:
    if kernel.name == "reference":
        return None
    return check_call(op, kernel.function, dict(arguments))


def _other(
    name: str,
    role: Literal["baseline", "peer"],
    bind: Callable[[Arguments], Callable[[], object]],
    arguments: Arguments,
) -> _Entry:
    try:
        bind(copies_of(arguments))()
    except Exception as error:
        no_compiler = "InvalidCxxCompiler" in f"{error!r}{error}"
        reason = "no C++ compiler was found" if no_compiler else first_line(error)
        return Row(name, role, "skipped", reason), None
    return Row(name, role, "ok"), Contender(bind)


def _compiled(op: AnyOp) -> Callable[..., Any]:
    """Specialised on this very shape, which is torch.compile at its best."""
    reference = op.reference

    def call(*args: Any, **kwargs: Any) -> Any:
        return reference(*args, **kwargs)

    # Dynamo keeps its cache, and its limit on recompiling, on the code object.
    own: Any = reference if isinstance(reference, types.FunctionType) else call
    fresh = types.FunctionType(
        own.__code__.replace(), own.__globals__, None, own.__defaults__, own.__closure__
    )
    fresh.__kwdefaults__ = own.__kwdefaults__
    return torch.compile(fresh, dynamic=False)


def _bound(op: AnyOp, function: Callable[..., Any], arguments: Arguments) -> Callable[[], object]:
    call = op.signature.bind(**arguments)
    return partial(function, *call.args, **call.kwargs)


def _by_keyword(function: Callable[..., Any], arguments: Arguments) -> Callable[[], object]:
    return partial(function, **arguments)
