"""Hold `gpu.estimate` to times that were recorded on real GPUs, and print its error.

    nox -s estimates -- FOLDER [KERNEL ...]

FOLDER has liger/times.csv, some rows of Liger-Kernel's table of benchmarks, and pipeweave/, the
tables of vLLM's fused MoE from zksainx/pipeweave. Liger's releases and vLLM are installed with pip.
An error is the ratio of the larger time to the smaller. The exit status is 1 if, on the kernels
that were set aside, it is over 1.15 in the median or 1.5 at the 90th percentile.
"""

import argparse
import csv
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import outside

HERE = Path(__file__).resolve().parent
# The model was built with no time of these in sight. docs/estimates.md has its first error on them.
SET_ASIDE = {
    *("dyt", "fused_moe", "group_norm", "megatron_rms_norm"),
    *("poly_norm", "qwen2vl_mrope", "sparsemax"),
}
# A row timed the code of its date, so it goes with the first of these that is no older.
LIGER_RELEASES = {
    "0.3.0": "2024-09-13",
    "0.4.0": "2024-11-05",
    "0.6.2": "2025-08-22",
    "0.8.0": "2026-04-30",
    "0.8.1": "2026-07-23",
    "0.8.2": "2026-08-18",
    "0.8.3": "2026-09-16",
}
EXPERTS = "vllm_fused_moe"
EVERY_NTH_SHAPE = 7  # Of pipeweave's 288, since each has a config of its own to compile.
MOST_ERROR = 1.15, 1.5
# The host, and not the GPU, set a time that is long and yet hardly grows with twice the work.
HOST_BOUND_ABOVE_US, HOST_BOUND_GROWTH = 20, 1.4

Row = dict[str, Any]


def read_table(path: Path) -> list[Row]:
    with path.open(encoding="utf-8-sig", newline="") as table:
        return list(csv.DictReader(table))


def as_lines(rows: Sequence[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def liger_rows(folder: Path, kernels: Sequence[str], site: Path) -> list[Row]:
    by_release = defaultdict(list)
    for row in read_table(folder / "liger/times.csv"):
        if not kernels or row["kernel_name"] in kernels:
            release = next(name for name, day in LIGER_RELEASES.items() if day >= row["code_date"])
            gpu = next(name for name in ("A100", "H100", "B200") if name in row["gpu_name"])
            by_release[release].append(row | {"gpu": gpu, "us": 1000 * float(row["y_value_50"])})
    done = []
    for release, rows in by_release.items():
        print(f"{len(rows)} rows with Liger {release}", file=sys.stderr, flush=True)
        variables = outside.with_on_path(outside.liger(release, site))
        command = [sys.executable, HERE / "liger_rows.py"]
        output = subprocess.check_output(command, input=as_lines(rows), text=True, env=variables)
        done += map(json.loads, output.splitlines())
    return done


def expert_rows(folder: Path, site: Path) -> list[Row]:
    """An H800 is an H100 but for its links to other GPUs."""
    done = []
    for gpu, name in (("A100", "A100"), ("H100", "H800")):
        best: dict[tuple[str, ...], Row] = {}
        for row in read_table(folder / f"pipeweave/moe_dse_{name}_top3.csv"):
            own = {"kernel_name": EXPERTS, "gpu": gpu, "us": float(row["avg_duration"])}
            best.setdefault(tuple(row[key] for key in ("M", "E", "topk", "H", "N")), row | own)
        rows = list(best.values())[::EVERY_NTH_SHAPE]
        print(f"{len(rows)} rows with vLLM on the {gpu}", file=sys.stderr, flush=True)
        with tempfile.NamedTemporaryFile("r") as results:
            command = [*outside.under_vllm(gpu), HERE / "expert_rows.py", results.name]
            variables = outside.with_on_path(outside.vllm(site))
            subprocess.run(command, input=as_lines(rows), text=True, env=variables, check=True)
            done += map(json.loads, results)
    return done


def mark_host_bound(rows: Sequence[Row]) -> None:
    """By the recorded times alone, in each series whose work doubles from one row to the next."""
    series = defaultdict(list)
    for row in rows:
        if row["kernel_name"] not in ("embedding", "fused_moe", EXPERTS):
            keys = "kernel_name", "kernel_provider", "kernel_operation_mode", "code_date", "x_name"
            series[tuple(row[key] for key in (*keys, "extra_benchmark_config_str"))].append(row)
    for own in series.values():
        for smaller, larger in itertools.pairwise(sorted(own, key=lambda row: int(row["x_value"]))):
            is_flat = larger["us"] < HOST_BOUND_GROWTH * smaller["us"]
            smaller["is_host_bound"] = is_flat and smaller["us"] > HOST_BOUND_ABOVE_US
            larger["is_host_bound"] = smaller["is_host_bound"]  # Unless it has a next row.


def errors(rows: Sequence[Row]) -> tuple[float, float, float]:
    """The median, the 90th percentile and the worst."""
    each = sorted(max(row["estimate"] / row["us"], row["us"] / row["estimate"]) for row in rows)
    return statistics.median(each), each[int(0.9 * len(each))], each[-1]


def print_table(groups: dict[str, list[Row]]) -> None:
    print("| | rows | median | 90th percentile | worst |\n|---|--:|--:|--:|--:|")
    for name, rows in groups.items():
        if rows:
            print(f"| {name} | {len(rows)} |", *(f"{each:.2f} |" for each in errors(rows)))
    print()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("kernels", nargs="*", help=f"names from the table, or {EXPERTS}")
    parser.add_argument("--site", type=Path, default=outside.SITE, help="where others' code goes")
    parser.add_argument("--rows", type=Path, help="write each row with its estimate here, as JSON")
    options = parser.parse_args()
    rows = liger_rows(options.folder, options.kernels, options.site)
    if not options.kernels or EXPERTS in options.kernels:
        rows += expert_rows(options.folder, options.site)
    if not rows:
        parser.error(f"{options.folder} has no rows of {' or '.join(options.kernels)}")
    mark_host_bound(rows)
    if options.rows:
        options.rows.write_text(as_lines(rows), encoding="utf-8")

    by_gpu = [row for row in rows if not row.get("is_host_bound")]
    names = sorted({row["kernel_name"] for row in rows})
    print_table({name: [row for row in by_gpu if row["kernel_name"] == name] for name in names})
    aside = [row for row in by_gpu if row["kernel_name"] in SET_ASIDE]
    forward = [row for row in aside if row["kernel_operation_mode"] == "forward"]
    print_table(
        {
            "set aside": aside,
            "of those, forward": forward,
            "of those, backward or both": [row for row in aside if row not in forward],
            "set aside, with rows that the host bounds": [
                row for row in rows if row["kernel_name"] in SET_ASIDE
            ],
            "in sight": [row for row in by_gpu if row["kernel_name"] not in SET_ASIDE],
        }
    )
    print(f"The median row took {statistics.median(row['seconds'] for row in rows):.1f} s of CPU.")
    found = errors(aside or by_gpu)
    return int(any(error > most for error, most in zip(found, MOST_ERROR, strict=False)))


if __name__ == "__main__":
    sys.exit(main())
