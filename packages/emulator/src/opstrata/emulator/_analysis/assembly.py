"""Read a kernel's use of the hardware from what Triton built."""

import functools
import importlib
import inspect
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

_TMA_BITS = 128  # A bulk copy moves multiples of 16 bytes.
_AMD_BITS = {"ubyte": 8, "sbyte": 8, "ushort": 16, "sshort": 16, "short": 16, "dword": 32}


class Usage(NamedTuple):
    """What a binary takes of the hardware. `registers` are each thread's."""

    registers: int
    spill_bytes: int
    loads: dict[int, int]  # The number of global load instructions of each width in bits.
    tensor_cores: tuple[str, ...]
    warnings: tuple[str, ...] = ()  # What the assembler says may cost speed.
    prefetched: int = 0  # The most groups of asynchronous loads that a wait leaves in flight.


def usage(binary: Any) -> Usage:
    if "amdgcn" in binary.asm:
        return _amd(binary.asm["amdgcn"])
    # Which assembler, with which flags, is known to the copy of Triton that built it.
    package = type(binary).__module__.removesuffix(".compiler.compiler")
    nvidia, facts = importlib.import_module(f"{package}.backends.nvidia.compiler"), binary.metadata
    return _nvidia(nvidia, binary.asm["ptx"], facts.target.arch, facts.enable_fp_fusion)


@functools.lru_cache(maxsize=256)
def _nvidia(nvidia: Any, ptx: str, arch: int, fuses: bool) -> Usage:
    """Only the assembler's log tells spills from other uses of the stack, and Triton drops it."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        assembler = nvidia.get_ptxas(arch).path
        name = re.findall(r"\.target\s+(\w+)", ptx)[0]
        command = [assembler, "-v", f"--gpu-name={name}", *_flags(nvidia, fuses), str(source)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    widths = [
        int(lanes or 1) * int(bits)
        for lanes, bits in re.findall(r"\bld\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s", ptx)
    ]
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global\S* \[.*?\], \[.*?\], (\w+)", ptx)
    widths += [8 * int(size, 0) for size in copies]
    widths += [_TMA_BITS] * len(re.findall(r"cp\.async\.bulk\S*\.shared\S*\.global", ptx))
    cores = re.findall(r"\b(wgmma(?=\.mma_async)|tcgen05\.mma|mma(?=\.sync))", ptx)
    return Usage(
        _most(r"Used (\d+) registers", done.stderr),
        _most(r"(\d+) bytes spill stores", done.stderr),
        _tally(widths),
        tuple(sorted(set(cores))),
        _performance_warnings(done.stderr),
        max(map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", ptx)), default=0),
    )


def _performance_warnings(log: str) -> tuple[str, ...]:
    found = re.findall(r"(?:\((C\d+)\) )?Potential Performance Loss: (.*)", log)
    texts = (
        f"{code} {re.sub(r' in (the )?function .*', '', text)}".strip() for code, text in found
    )
    return tuple(dict.fromkeys(texts))


def _flags(nvidia: Any, fuses: bool) -> list[str]:
    """Those of Triton's own flags that bear on registers."""
    allocation = re.findall(r"--regAllocOptLevel=\d", inspect.getsource(nvidia))
    flags = ["-lineinfo", *allocation[:1]]
    return flags if fuses else [*flags, "--fmad=false"]


def _amd(text: str) -> Usage:
    loads = re.findall(r"\b(?:global|buffer|flat)_load_([a-z]+?)(?:x(\d))?(?:_d16\w*)?\s", text)
    return Usage(
        _most(r"\.vgpr_count:\s+(\d+)", text),
        4 * _most(r"\.vgpr_spill_count:\s+(\d+)", text),
        _tally([_AMD_BITS[unit] * int(count or 1) for unit, count in loads if unit in _AMD_BITS]),
        tuple(sorted(set(re.findall(r"\bv_(mfma|wmma)_", text)))),
    )


def _most(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))


def _tally(widths: list[int]) -> dict[int, int]:
    return {bits: widths.count(bits) for bits in sorted(set(widths), reverse=True)}
