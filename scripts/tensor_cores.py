"""Hold the emulator's `tl.dot` to results that were recorded on real tensor cores.

    nox -s tensor_cores -- FOLDER

FOLDER has A100.npz, H100.npz and B200.npz. For each format they hold the bits of `FORMAT_a` and
`FORMAT_b`, with a row for each dot product, and its accumulator `FORMAT_c` and result `FORMAT_d`.
`FORMAT_d16` is the result with a float16 accumulator. The exit status is 1 if any bit differs.
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from opstrata.emulator import emulate

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "E4M3": torch.float8_e4m3fn,
    "E5M2": torch.float8_e5m2,
}
_WIDE = ["fp16_d", "fp16_d16", "bf16_d", "tf32_d"]
# B200's fp8 was recorded with another instruction than Triton emits.
RECORDED = {"A100": _WIDE, "H100": [*_WIDE, "E4M3_d", "E5M2_d"], "B200": _WIDE}
_TILE, _DEPTH = 64, 32


@triton.jit
def products_of_rows(a, b, sums, count, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """Adds each row of `a` times the same row of `b`, which is the diagonal of a whole tile."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    at, inside = rows[:, None] * DEPTH + tl.arange(0, DEPTH), (rows < count)[:, None]
    left, right = tl.load(a + at, inside, other=0.0), tl.load(b + at, inside, other=0.0)
    diagonal = sums + rows[:, None] + 0 * rows[None, :]
    is_on_it = inside & (rows[:, None] == rows[None, :])
    start = tl.load(diagonal, is_on_it, other=0.0)
    tl.store(diagonal, tl.dot(left, right.T, start, out_dtype=start.dtype), is_on_it)


def count_matches(recorded: Mapping[str, Any], result: str) -> tuple[int, int]:
    name = result.partition("_")[0]
    expected = torch.from_numpy(recorded[result])
    a, b = (_operand(recorded[f"{name}_{side}"], DTYPES[name]) for side in "ab")
    sums = torch.from_numpy(recorded[f"{name}_c"]).to(expected.dtype).cuda()
    if a.itemsize == 1:
        sums.zero_()  # As Hopper's fp8 was recorded.
    products_of_rows[(triton.cdiv(len(sums), _TILE),)](a, b, sums, len(sums), _TILE, _DEPTH)
    bits = torch.int16 if expected.itemsize == 2 else torch.int32
    return int((sums.cpu().view(bits) == expected.view(bits)).sum()), len(expected)


def _operand(bits: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    padded = np.pad(bits, [(0, 0), (0, _DEPTH - bits.shape[1])])
    return torch.from_numpy(padded).view(dtype).cuda()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if missing := [gpu for gpu in RECORDED if not (folder / f"{gpu}.npz").is_file()]:
        parser.error(f"{folder} has no {missing[0]}.npz")
    matched = total = 0
    for gpu, results in RECORDED.items():
        with emulate(gpu.lower()), np.load(folder / f"{gpu}.npz") as recorded:
            for result in results:
                same, count = count_matches(recorded, result)
                print(f"{gpu} {result:9} {same:,} of {count:,}")
                matched, total = matched + same, total + count
    print(f"{matched:,} of {total:,} results match bit for bit.")
    return int(matched < total or not total)


if __name__ == "__main__":
    sys.exit(main())
