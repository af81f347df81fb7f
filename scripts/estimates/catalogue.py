"""Print estimates of the catalogue's ops beside a copy, and beside vLLM's and Liger's kernels.

    nox -s catalogue_estimates -- [OP ...]

Each cell has the op's estimate in microseconds, that over the estimate of a copy of the bytes that
the job needs, and that over the estimate of the peer. Nothing is measured.
"""

import argparse
import json
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import outside

GPUS = ("A100", "H100", "B200")
LIGER = "0.8.7"


def rows_on(gpu: str, ops: list[str], site: Path) -> list[dict[str, Any]]:
    variables = outside.with_on_path(outside.vllm(site), outside.liger(LIGER, site))
    with tempfile.NamedTemporaryFile("r") as results:
        script = Path(__file__).with_name("catalogue_rows.py")
        command = [*outside.under_vllm(gpu), script, results.name, *ops]
        subprocess.run(command, env=variables, check=True)
        return list(map(json.loads, results))


def cell(row: dict[str, Any] | None) -> str:
    if row is None:
        return ""
    over_peer = f"{row['us'] / row['peer']:.2f}" if "peer" in row else "-"
    return f"{row['us']:.0f} / {row['us'] / row['copy']:.2f} / {over_peer}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--site", type=Path, default=outside.SITE, help="where others' code goes")
    options = parser.parse_args()
    table: dict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for gpu in GPUS:
        for row in rows_on(gpu, options.ops, options.site):
            table[row["op"], row["tokens"]][gpu] = row
    print("| op | tokens |", *(f"{gpu} |" for gpu in GPUS))
    print("|---|--:|" + "--:|" * len(GPUS))
    for (op, tokens), rows in table.items():
        print(f"| `{op}` | {tokens} |", *(f"{cell(rows.get(gpu))} |" for gpu in GPUS))


if __name__ == "__main__":
    main()
