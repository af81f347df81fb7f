"""The emulated `nvidia-smi`. It needs only the standard library. See smi.py."""

import argparse
import json
import sys

_SYNONYMS = {
    "gpu_name": "name",
    "gpu_uuid": "uuid",
    "gpu_bus_id": "pci.bus_id",
    "clocks.sm": "clocks.current.sm",
    "clocks.gr": "clocks.current.graphics",
    "clocks.mem": "clocks.current.memory",
    "clocks.max.mem": "clocks.max.memory",
}
_UNITS = ("MiB", "MHz", "%")


def main(gpus: list[dict[str, str]], arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("nvidia-smi", description="For opstrata's emulated GPUs.")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="csv")
    given = parser.parse_args(arguments)
    every = [{**gpu, "count": str(len(gpus))} for gpu in gpus]
    if given.id is not None:
        every = [gpu for gpu in every if {gpu["index"], gpu["uuid"]} & set(given.id.split(","))]
    if not every:
        sys.exit("No devices were found")
    if given.query_gpu:
        _print_query(every, given.query_gpu.split(","), given.format.split(","))
        return
    if not given.list_gpus:
        driver, cuda = every[0]["driver_version"], every[0]["cuda_version"]
        print(f"NVIDIA-SMI {driver} (emulated)   Driver Version: {driver}   CUDA Version: {cuda}")
    for gpu in every:
        print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")


def _print_query(gpus: list[dict[str, str]], fields: list[str], form: list[str]) -> None:
    fields = [_SYNONYMS.get(field.strip(), field.strip()) for field in fields]
    rows = [[_with_unit(gpu.get(field, "[N/A]")) for field in fields] for gpu in gpus]
    if "noheader" not in form:
        units = [f" [{unit}]" if unit else "" for _, unit in rows[0]]
        print(", ".join(field + unit for field, unit in zip(fields, units, strict=True)))
    for row in rows:
        shown = [value if "nounits" in form else f"{value} {unit}".strip() for value, unit in row]
        print(", ".join(shown))


def _with_unit(text: str) -> tuple[str, str]:
    value, _, unit = text.rpartition(" ")
    return (value, unit) if unit in _UNITS else (text, "")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
