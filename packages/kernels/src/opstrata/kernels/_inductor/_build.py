"""Compile a function for one layout. Every private name of torch's compiler is here.

`torch.compile` spends about 50 us a call on guards and wrappers, and the public
`standalone_compile` 20, which is more than a decode step's arithmetic. So this traces with
`make_fx` and keeps the callable that `compile_fx_inner` generates. That callable asserts sizes
and strides but not dtypes; the caller's key covers those.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from opstrata.kernels._inductor._layout import Layout, TensorLayout

# Takes the tensor arguments, in a list that it empties, and returns the results in a tuple.
Compiled = Callable[[list[Tensor]], Any]

# Inductor picks the loop to parallelise by these stand-ins for token counts. They differ so that
# tracing finds no two symbols equal.
_HINTS = (509, 61, 59, 53, 47, 43, 41, 37)
_EARLY_TORCH = torch.__version__ < "2.13"


class BuildError(Exception):
    """Its message says why the reference has to serve."""


def build(function: Callable[..., Any], layout: Layout, *, serial: bool) -> Compiled:
    try:
        from torch._subclasses import FakeTensorMode

        # With no GPU, torch 2.11 keeps for good a pointer into the first thread that enters a fake
        # mode, so that must not be the short-lived one below.
        with FakeTensorMode():
            pass
        # A new thread has none of the caller's modes, such as those of a running compiled graph.
        with ThreadPoolExecutor(1) as pool:
            threads = 1 if serial else torch.get_num_threads()
            return pool.submit(_build, function, layout, threads).result()
    except Exception as error:  # No compiler, a full disk, or a torch whose internals have moved.
        chain = f"{type(error).__name__}: {error}"
        if "InvalidCxxCompiler" in chain:
            raise BuildError("no C++ compiler was found; install g++ or set CXX") from error
        raise BuildError(f"Inductor failed ({chain.splitlines()[0][:200]})") from error


def _build(function: Callable[..., Any], layout: Layout, threads: int) -> Compiled:
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.decomposition import select_decomp_table
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    get_cpp_compiler()

    def of_tensors(*tensors: Tensor) -> Sequence[Tensor]:
        given = iter(tensors)
        result = function(*(next(given) if isinstance(p, TensorLayout) else p for p in layout))
        return [t.contiguous() for t in (result if isinstance(result, tuple) else [result])]

    settings = {
        # Otherwise a rounding in the middle of the reference is optimised away.
        "emulate_precision_casts": True,
        "size_asserts": True,
        "cpp_wrapper": False,
        "graph_partition": False,
        "comprehensive_padding": False,
        # The entry that core keeps there varies with what else was compiled in the process.
        "unsafe_marked_cacheable_functions": {},
        "cpp.threads": threads,
        "cpp.dynamic_threads": threads > 1,
    }
    if _EARLY_TORCH:
        settings["fx_graph_cache"] = False  # It cannot key this graph, and logs a traceback.
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)
    with (
        torch.no_grad(),
        config.patch(settings),
        tracing(TracingContext(mode)),
    ):
        fakes, symbols = _fakes(mode, layout)
        functional = torch.func.functionalize(of_tensors)
        graph = make_fx(functional, select_decomp_table(), tracing_mode="symbolic")(*fakes)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        if _EARLY_TORCH and _rounds_midway(graph):
            raise ValueError("before torch 2.13 it drops the reference's intermediate rounding")
        compiled: Any = compile_fx_inner(graph, fakes)
    if any(not symbol.node.expr.is_Symbol for symbol in symbols):
        raise ValueError("the reference is specialised on a token count or a stride")
    return compiled.current_callable  # type: ignore[no-any-return]


def _rounds_midway(graph: torch.fx.GraphModule) -> bool:
    def dtype(node: torch.fx.Node) -> Any:
        return getattr(node.meta.get("val"), "dtype", None)

    return any(
        dtype(node) in (torch.bfloat16, torch.float16)
        and torch.float32 in map(dtype, node.all_input_nodes)
        and torch.float32 in map(dtype, node.users)
        for node in graph.graph.nodes
    )


def _fakes(mode: Any, layout: Layout) -> tuple[list[Tensor], list[Any]]:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbols: dict[str, Any] = {}
    size_hints, gaps = itertools.cycle(_HINTS), itertools.count(3, 2)

    def symbol(name: str, hint: int) -> Any:
        if name not in symbols:
            source = ConstantSource(f"free_{name}")
            made = mode.shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
            symbols[name] = mode.shape_env.create_symintnode(made, hint=hint, source=source)
        return symbols[name]

    fakes = []
    for index, part in enumerate(p for p in layout if isinstance(p, TensorLayout)):
        sizes = [symbol(s, next(size_hints)) if isinstance(s, str) else s for s in part.sizes]
        with mode:
            fake = torch.empty(sizes, dtype=part.dtype, device="cpu")
            if not part.contiguous:
                strides: list[Any] = []
                span = 1
                for dim, size in reversed(list(enumerate(sizes))):
                    unit = part.unit_stride and not strides
                    span += 0 if unit else next(gaps)
                    strides.insert(0, 1 if unit else symbol(f"stride{index}_{dim}", span))
                    span *= size if isinstance(size, int) else size.node.hint
                fake = torch.empty_strided(sizes, strides, dtype=part.dtype, device="cpu")
        fakes.append(fake)
    return fakes, list(symbols.values())
