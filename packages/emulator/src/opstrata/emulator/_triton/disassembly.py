"""Read a real build with the tools of NVIDIA's that come with Triton."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from opstrata.emulator._analysis.cost.sass import Binary
from opstrata.emulator._triton.own_cache import own_cache
from opstrata.emulator._triton.package import Triton

_LISTING_FILE = "listing.sass"


def disassembled(triton: Triton, real: Any) -> Binary:
    """`real` is Triton's `CompiledKernel`. Its listing is kept with it in the cache."""
    cache = own_cache(triton, f"{real.hash}-listing")
    if group := cache.get_group(_LISTING_FILE):
        text = Path(group[_LISTING_FILE]).read_text(encoding="utf-8")
    else:
        text = _dump(triton, real.asm["cubin"])
        cache.put_group(_LISTING_FILE, {_LISTING_FILE: cache.put(text.encode(), _LISTING_FILE)})
    registers, stack = (int(re.findall(rf"\b{name}:(\d+)", text)[0]) for name in ("REG", "STACK"))
    facts = real.metadata
    return Binary(text, registers, stack, facts.shared, facts.num_warps, facts.num_stages)


def _dump(triton: Triton, cubin: bytes) -> str:
    """The kernel's use of resources, and then its instructions with their source lines."""
    tools = triton.knobs.nvidia
    commands = [tools.cuobjdump.path, "-res-usage"], [tools.nvdisasm.path, "-c", "-gi", "-ndf"]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(cubin)
        runs = [subprocess.run([*each, file], capture_output=True, check=True) for each in commands]
    return b"".join(run.stdout for run in runs).decode(errors="replace")
