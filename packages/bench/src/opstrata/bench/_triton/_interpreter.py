"""Run an unmodified launcher on CPU tensors, with each access checked."""

import contextlib
import math
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction, TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from opstrata.bench._triton import _host
from opstrata.bench._triton._builder import Handle, Unsupported
from opstrata.bench._triton._language import as_jit, is_kernel_frame, language, scalar, translated
from opstrata.bench._triton._memory import Memory
from opstrata.bench._triton._meter import work_done
from opstrata.bench._triton._patching import patched
from opstrata.bench._triton._records import KernelFault, OverBudget
from opstrata.platforms import Platform, get_platform, use_platform


class Run:
    """What the launches of one `interpret` block did."""

    def __init__(self, memory: Memory, budget: float, undefined: float) -> None:
        self.launches = 0
        self.is_launching = False
        self.remarks: set[str] = set()
        self._memory, self._budget, self._undefined = memory, budget, undefined
        self._start = work_done()

    @property
    def bytes_moved(self) -> int:
        """Loads and stores, less the loads of what another program of the launch loaded first."""
        return self._memory.moved

    @property
    def bytes_requested(self) -> int:
        return self._memory.requested

    def _check_budget(self, times: int = 1, ahead: float = 0) -> None:
        if work_done() - self._start + ahead > times * self._budget:
            raise OverBudget

    def _paced(self, items: Iterable[Any], count: int) -> Iterator[Any]:
        """Gives up as soon as the pace so far shows that the rest is over the budget."""
        start = work_done()
        for done, item in enumerate(items):
            self._check_budget(ahead=(count - done) * ((work_done() - start) / done if done else 1))
            yield item

    def _launch(self, kernel: Any, args: Any, kwargs: dict[str, Any], grid: Any) -> None:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        own = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
        bound = kernel.signature.bind(*args, **own)
        bound.apply_defaults()
        grid = tuple(map(int, grid(dict(bound.arguments)) if callable(grid) else grid))
        if problem := _host.grid_problem(grid, get_platform("cpu")):
            raise KernelFault("launch limit", f"{kernel.__name__}: {problem}")
        self.launches += 1
        self._memory.start_launch()
        sizes = (*grid, 1, 1)[:3]
        state = {"memory": self._memory, "remarks": self.remarks, "undefined": self._undefined}
        with language(**state, paced=self._paced, check_budget=self._check_budget) as builder:
            function = translated(kernel)
            arguments = {p.name: self._argument(p, bound.arguments[p.name]) for p in kernel.params}
            builder.set_grid_dim(*sizes)
            for program in self._paced(np.ndindex(*sizes), math.prod(sizes)):
                builder.set_grid_idx(*program)
                self._memory.start_program()
                try:
                    function(**arguments)
                except Exception as error:
                    raise _located(error, program[: len(grid)]) from error

    def _argument(self, parameter: Any, value: Any) -> Any:
        if parameter.is_constexpr:
            return value.value if isinstance(value, tl.constexpr) else value
        if parameter.annotation_type and isinstance(value, int | float):
            return scalar(value, tl.str_to_ty(parameter.annotation_type, None))
        return self._value(parameter.name, value)

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, bool):
            return scalar(value, tl.int1)
        if isinstance(value, int | float):  # The stock interpreter leaves a float weakly typed.
            return scalar(value, tl.str_to_ty(mangle_type(value), None))
        if isinstance(value, Tensor | TensorWrapper):
            tensor = value.base if isinstance(value, TensorWrapper) else value
            type_ = tl.str_to_ty(mangle_type(value), None)
            address = np.array([self._memory.pointer(name, tensor)], np.uint64)
            return tl.tensor(Handle(address, type_), type_)
        if isinstance(value, tuple):
            members = [self._value(name, member) for member in value]
            return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
        if isinstance(value, TensorDescriptor):
            descriptor = stock._implicit_cvt(value)
            descriptor.handle.base = self._value(name, value.base).handle
            return descriptor
        return value


@contextmanager
def interpret(
    arguments: Mapping[str, Any] | None = None,
    *,
    writable: Collection[str] | None = None,
    platform: Platform | str | None = "h100",
    budget: float = math.inf,
    config: int = 0,
    undefined: float = math.nan,
    count_bytes: bool = False,
) -> Iterator[Run]:
    """Within the block, each Triton launch runs on the CPU. A bad access raises KernelFault.

    The tensors in `arguments` may be touched only at their own elements, and written only if
    `writable` names them or is None. The launcher sees `platform` as its GPU, unless that is None.
    More than `budget` units of work raise OverBudget. `config` picks among an autotuner's configs.
    A masked load with no `other` fills its float lanes with `undefined`.
    """
    run = Run(Memory(arguments or {}, writable, count_bytes), budget, undefined)

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            with patched([(run, "is_launching", True)]):
                run._launch(as_jit(kernel), args, kwargs, grid)

    kinds = JITFunction, stock.InterpretedFunction
    tuning = _host.tuning(lambda index, count: index == config % count)
    with _host.lock, contextlib.ExitStack() as stack:
        if platform is not None:
            stack.enter_context(_host.pretend(stack.enter_context(use_platform(platform)), "cpu"))
        stack.enter_context(patched([*((kind, "run", launch) for kind in kinds), tuning]))
        yield run


def _located(error: Exception, program: tuple[int, ...]) -> KernelFault:
    if isinstance(error, KernelFault):
        fault = KernelFault(error.kind, error.detail)
    elif isinstance(error, Unsupported):
        fault = KernelFault("unsupported", f"the interpreter cannot run {error}")
    elif "exceeds triton maximum tensor numel" in str(error):
        fault = KernelFault("block limit", str(error))
    else:
        fault = KernelFault("error", f"{type(error).__name__}: {error}")
    for frame, line in traceback.walk_tb(error.__traceback__):
        if is_kernel_frame(frame):
            code = frame.f_code
            where = f"{code.co_name}, {Path(code.co_filename).name}:{line}"
            fault.place = f" ({where}, program {list(program)})"
    return fault
