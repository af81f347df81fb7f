"""Time the emulator, with every check on, against Triton's interpreter on five kernels.

    python scripts/emulator_speed.py

Each round times both, one after the other, and a kernel's figure is the median of its rounds'
ratios. It then measures what a new specialisation costs, how time grows with the grid, the memory
that the checks take, and what a small torch op costs. All on one thread, in float16.
"""

import argparse
import functools
import importlib.util
import itertools
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from opstrata.emulator import emulate

KERNELS = Path(__file__).with_name("emulator_speed_kernels.py")
_DOT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e5m2)
_DOT_SHAPES = ((128, 128, 64), (16, 64, 128))


def load_kernels() -> ModuleType:
    """Afresh, so that Triton has compiled none of them."""
    spec = importlib.util.spec_from_file_location(KERNELS.stem, KERNELS)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[KERNELS.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interpret(name: str) -> tuple[float, torch.Tensor]:
    """Runs in a process of its own, which has TRITON_INTERPRET set."""
    torch.set_num_threads(1)
    launch, out = load_kernels().CASES[name]("cpu")
    return seconds(launch), out


@contextmanager
def interpreter_process() -> Iterator[Any]:
    # NumPy's idle threads would spin while the emulator is timed.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1", OPENBLAS_NUM_THREADS="1"):
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        yield pool


def compare_with_interpreter(rounds: int) -> None:
    print(f"{'':32}{'interpreter':>12}{'emulator':>12}{'ratio':>8}")
    medians = []
    with interpreter_process() as pool, emulate(strict=True):
        for name, make in load_kernels().CASES.items():
            launch, out = make("cuda")
            launch()
            times = []
            for _ in range(rounds):
                slow, expected = pool.apply(interpret, (name,))
                times.append((slow, seconds(launch)))
                torch.testing.assert_close(out.cpu(), expected, rtol=1e-2, atol=1e-2)
            medians.append(statistics.median(slow / fast for slow, fast in times))
            slow, fast = map(statistics.median, zip(*times, strict=True))
            print(f"{name:32}{slow:10.2f} s{1e3 * fast:9.1f} ms{medians[-1]:8.0f}", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(medians):.0f}, least {min(medians):.0f}.\n")


def time_dots() -> None:
    """An MI300X's dots are a plain chain of FMAs here."""
    print("A loop of nothing but dots, over the time that it takes with plain FMAs:")
    kernels = load_kernels()
    for dtype, shape in itertools.product(_DOT_DTYPES, _DOT_SHAPES):
        ratios = []
        for _ in range(5):
            times = {}
            for gpu in ("h100", "a100", "mi300x"):
                with emulate(gpu):
                    launch = kernels.only_dots(dtype, *shape)
                    times[gpu] = min(seconds(launch) for _ in range(3))
            ratios.append([times[gpu] / times["mi300x"] for gpu in ("h100", "a100")])
        h100, a100 = map(statistics.median, zip(*ratios, strict=True))
        print(f"{dtype!s:20}{shape!s:18}H100 {h100:.2f}, A100 {a100:.2f}", flush=True)
    print()


def time_specialisations() -> None:
    """All of a first launch that is not Triton's own front end, with an empty cache."""
    import triton

    front_end = []

    def listen(times: Any, **_: Any) -> None:
        front_end.append((times.ir_initialization + dict(times.lowering_stages)["ttir"]) / 1e6)

    with tempfile.TemporaryDirectory() as cache, emulate(), triton.knobs.compilation.scope():
        os.environ["OPSTRATA_CACHE_DIR"] = cache
        triton.knobs.compilation.listener = listen
        for name, make in load_kernels().CASES.items():
            launch, _ = make("cuda")
            added = seconds(launch) - seconds(launch) - front_end[-1]
            print(
                f"{name:32}front end {1e3 * front_end[-1]:4.0f} ms, and {1e3 * added:3.0f} ms more"
            )
        del os.environ["OPSTRATA_CACHE_DIR"]


def time_grids() -> None:
    print("\nMicroseconds for each program:")
    kernels = load_kernels()
    with emulate(strict=True):
        for name, make in kernels.GRIDS.items():
            costs = []
            for programs in (1_000, 10_000, 100_000):
                launch = make(programs)
                best = min(seconds(launch) for _ in range(4))
                costs.append(f"{1e6 * best / programs:.2f} of {programs}")
            print(f"{name:32}{', '.join(costs)}")


def time_torch_ops() -> None:
    print("\nA torch op on 8 elements, over the CPU's time:")
    ops = {
        "x + x": lambda x: x + x,
        "x.mul_(1)": lambda x: x.mul_(1),
        "x.sum()": lambda x: x.sum(),
        "x.float()": lambda x: x.float(),
        "x.view(2, 4)": lambda x: x.view(2, 4),
        "torch.empty_like(x)": torch.empty_like,
    }
    with emulate():
        tensors = [torch.ones(8, dtype=torch.float16, device=each) for each in ("cuda", "cpu")]
        for name, op in ops.items():
            timers = [timeit.Timer(functools.partial(op, tensor)) for tensor in tensors]
            ratios = [timers[0].timeit(500) / timers[1].timeit(500) for _ in range(41)]
            print(f"{name:32}{statistics.median(ratios):.2f}")


def time_launches_beside_tensors() -> None:
    print("\nA launch that reads a table of pointers, beside 5,000 tensors over beside none:")
    with emulate():
        launch, ratios = load_kernels().through_a_table(), []
        for _ in range(9):
            alone = min(timeit.repeat(launch, number=20))
            others = [torch.ones(1, device="cuda") for _ in range(5000)]
            ratios.append(min(timeit.repeat(launch, number=20)) / alone)
            del others
    print(f"{statistics.median(ratios):.2f}")


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def memory_of_checks(pattern: str, dtype: torch.dtype) -> float:
    """Runs in a fresh process, which has no freed memory to use again. Needs Linux."""
    with emulate():
        make = load_kernels().PATTERNS[pattern]
        make(2**12, dtype)[0]()
        launch, tensor = make(2**26, dtype)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = peak_bytes()
        launch()
        return (peak_bytes() - before) / tensor.nbytes


def measure_memory() -> None:
    print("\nThe checks' memory over that of a tensor that is updated in place:")
    for pattern in load_kernels().PATTERNS:
        shares = []
        for dtype in (torch.float32, torch.float16, torch.int8):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                shares.append(f"{pool.apply(memory_of_checks, (pattern, dtype)):.2f} for {dtype}")
        print(f"{pattern:32}{', '.join(shares)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    torch.set_num_threads(1)
    compare_with_interpreter(given.rounds)
    time_dots()
    time_specialisations()
    time_grids()
    time_torch_ops()
    time_launches_beside_tensors()
    measure_memory()


if __name__ == "__main__":
    main()
