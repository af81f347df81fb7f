"""Run the real compiler's later stages on an emulated build, only as far as a question needs."""

import json
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opstrata.emulator._analysis.limits import OnChip
from opstrata.emulator._base.patching import patched
from opstrata.emulator._triton.backend import INVALID_ATTRIBUTE, real_compiler
from opstrata.emulator._triton.own_cache import own_cache
from opstrata.emulator._triton.package import Triton

_ON_CHIP_FILE = "on_chip.json"
_patching = threading.Lock()


def laid_out(triton: Triton, ir_text: str, target: Any, options: dict[str, Any]) -> str:
    """The emulated IR with the real compiler's layouts, each location being a line of `ir_text`."""
    lines = [
        re.sub(r" loc\(#loc\d*\)$", f' loc("ir":{number}:0)', line)
        for number, line in enumerate(ir_text.splitlines(), 1)
    ]
    valid = "\n".join(lines).replace(f" {{{INVALID_ATTRIBUTE} = true}}", "")
    module, stages = _loaded(triton, valid, target, options)
    try:
        return str(stages["ttgir"](module, {}).str())
    except RuntimeError:  # A pass failed. Saying so is the job of `compile=True`.
        return ""


def on_chip_memory(
    triton: Triton, key: str, source: str, target: Any, options: dict[str, Any]
) -> OnChip:
    """What the kernel whose front end gave `source` takes. It is kept with the build `key`."""
    cache = own_cache(triton, key)
    if group := cache.get_group(_ON_CHIP_FILE):
        return OnChip(*json.loads(Path(group[_ON_CHIP_FILE]).read_bytes()))
    module, stages = _loaded(triton, source, target, options)
    module = stages["ttgir"](stages["ttir"](module, {}), {})
    _allocate(triton, module, stages["llir"], target)
    shared = max(module.get_int_attr("ttg.shared"), options.get("min_shared_mem") or 0)
    needed = OnChip(shared, module.get_int_attr("ttg.tensor_memory_size") or 0)
    cache.put_group(_ON_CHIP_FILE, {_ON_CHIP_FILE: cache.put(json.dumps(needed), _ON_CHIP_FILE)})
    return needed


def _loaded(
    triton: Triton, text: str, target: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    with real_compiler():
        backend = triton.compiler.make_backend(target)
    context, stages = triton.native.ir.context(), dict[str, Any]()
    triton.native.ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, backend.parse_options(options), triton.compiler.Language.TRITON)
    return triton.parse(text, context), stages


class _Allocated(Exception):
    """It carries the passes up to the one that would turn the module into LLVM's."""


def _allocate(triton: Triton, module: Any, make_llir: Callable[..., Any], target: Any) -> None:
    """Run the start of that stage, which gives out memory. The rest takes far longer."""
    passes = getattr(triton.native, "amd" if target.backend == "hip" else "nvidia").passes.ttgpuir
    with _patching:
        add_to_llvm, this_thread = passes.add_to_llvmir, threading.get_ident()

        def stop(manager: Any, *args: Any) -> None:
            if threading.get_ident() == this_thread:
                raise _Allocated(manager)
            add_to_llvm(manager, *args)

        try:
            with patched([(passes, "add_to_llvmir", stop)]):
                make_llir(module, {})
        except _Allocated as stopped:
            stopped.args[0].run(module, "emulator")
