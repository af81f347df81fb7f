"""Run the GPU tests and the benchmark in under ten minutes, and write one JSON file.

    python scripts/gpu_report.py gpu.json

It needs only this checkout and a GPU build of torch, which brings triton. The file is a results
file, which `opstrata compare` opens, with the tests' outcomes under "tests". It is rewritten after
each case, and the cases that the time did not reach are listed in it.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

STARTED = time.monotonic()
ROOT = Path(__file__).resolve().parent.parent
SOURCES = [str(folder) for folder in sorted(ROOT.glob("packages/*/src"))]
sys.path[:0] = SOURCES
os.environ["PYTHONPATH"] = os.pathsep.join(
    [*SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])]
)

import torch  # noqa: E402

from opstrata.bench import Results  # noqa: E402
from opstrata.bench._timing.measure import Lineup, measure  # noqa: E402
from opstrata.bench._workloads.plan import Request, make_plan  # noqa: E402
from opstrata.emulator import is_emulated  # noqa: E402
from opstrata.harness import files, machine, writing  # noqa: E402
from opstrata.harness.calls.case import TimedCase  # noqa: E402
from opstrata.harness.errors import UsageError, first_line  # noqa: E402
from opstrata.harness.lookup import AnyOp, find_device, find_ops  # noqa: E402
from opstrata.platforms import get_platform  # noqa: E402
from opstrata.verify import verify  # noqa: E402

# The sizes at which the kernels' speed is judged come first.
TOKENS = (4096, 64, 1, 16384, 512, 256)


def with_pytest(seconds: float) -> dict[str, str]:
    files = [*ROOT.glob("tests/test_*.py"), *ROOT.glob("packages/*/tests/**/test_*.py")]
    # The catalogue's tests come first, since the time may run out before the rest.
    files.sort(key=lambda file: (not file.name.startswith("test_catalogue"), file))
    marked = [str(f) for f in files if "mark.gpu" in f.read_text(encoding="utf-8")]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        marks = "gpu and not network and (sampled or not exhaustive)"
        options = ["-q", "-m", marks, f"--junitxml={report}"]
        if (
            is_emulated()
        ):  # It may not be installed, and it is what skips a test that it cannot run.
            options += ["-p", "opstrata.emulator.pytest_plugin"]
        command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *options]
        with subprocess.Popen([*command, *marked], cwd=ROOT) as process:
            outcomes = {}
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.send_signal(2)  # As Ctrl-C, after which pytest still writes its report.
                outcomes["the remaining tests"] = "not run: out of time"
                try:
                    process.wait(15)
                except subprocess.TimeoutExpired:
                    process.kill()
        if not report.exists():
            return {"pytest": f"failed: it ended with status {process.returncode} and no report"}
        for test in ElementTree.parse(report).iterfind(".//testcase[@name]"):
            problem = next((e for e in test if e.tag in ("failure", "error", "skipped")), None)
            outcomes[test.attrib["name"]] = "passed"
            if problem is not None:
                word = "not run" if problem.tag == "skipped" else "failed"
                outcomes[test.attrib["name"]] = f"{word}: {problem.get('message', '')[:2000]}"
        return outcomes


def without_pytest(ops: list[AnyOp], device: torch.device, seconds: float) -> dict[str, str]:
    """The verifier makes the checks that the GPU tests do, CUDA-graph replay among them."""
    outcomes, end = {}, time.monotonic() + seconds
    for op in ops:
        outcome = "not run: out of time"
        if time.monotonic() < end:
            report = verify(op, "triton", dtype="bfloat16", device=device)
            word = "failed" if report.failures else "not run"
            outcome = "passed" if report.ok else f"{word}: {report}"
        outcomes[f"verify {op.name}"] = outcome
        print(f"verify {op.name}: {outcome}", flush=True)
    return outcomes


def in_order(ops: list[AnyOp], device: torch.device) -> list[TimedCase]:
    """Each op's most telling case, then each one's next, so that a cut falls evenly."""

    def rank(case: TimedCase) -> int:
        return TOKENS.index(case.shape["tokens"]) if case.shape["tokens"] in TOKENS else len(TOKENS)

    queues = []
    for op in ops:
        first, every = (make_plan(Request([op], everything=e), device).cases for e in (False, True))
        ordered = [*sorted(first, key=rank), *sorted(every, key=rank)]
        queues.append({case.label: case for case in ordered}.values())
    return [case for turn in itertools.zip_longest(*queues) for case in turn if case is not None]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("ops", nargs="*", help="default: the whole catalogue")
    parser.add_argument("--seconds", type=float, default=540, help="start no case after this")
    parser.add_argument("--cases", type=int, help="measure at most this many")
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    try:
        device, ops = find_device(given.device), find_ops(given.ops)
        writing.check_writable(given.output)
    except UsageError as error:
        parser.error(str(error))

    print(f"emulated {get_platform(device)}" if is_emulated() else get_platform(device), flush=True)
    share = 0.45 * given.seconds
    try:
        tests = with_pytest(share) if find_spec("pytest") else without_pytest(ops, device, share)
    except Exception as error:
        tests = {"the tests": f"failed: {first_line(error)}"}
    cases, measured, errors = in_order(ops, device), [], {}

    def save() -> Results:
        done = sorted(measured, key=lambda case: case.op)
        results = Results(tuple(done), machine.hardware(device), machine.versions())
        rest = [str(case) for case in cases[len(measured) + len(errors) :]]
        extra = {"tests": tests, "errors": errors, "not_reached": rest}
        files.save(given.output, "results", {**asdict(results), **extra})
        return results

    results = save()
    for case in cases[: given.cases]:
        if time.monotonic() - STARTED > given.seconds:
            break
        print(case, flush=True)
        try:
            measured.append(measure(case, device, Lineup(peers=True)))
        except Exception as error:  # One case must not cost the rest of a GPU's rare time.
            errors[str(case)] = first_line(error)
        results = save()

    failed = [name for name, outcome in tests.items() if outcome.startswith("failed")]
    passed = sum(outcome == "passed" for outcome in tests.values())
    print(results if measured else "", *(f"{k}: {v}" for k, v in errors.items()), sep="\n")
    print(f"Tests: {passed} of {len(tests)} passed, {len(failed)} failed.", *failed)
    print(f"Cases: {len(measured)} of {len(cases)} measured. Wrote {given.output}")
    return int(bool(failed or errors or not results.ok))


if __name__ == "__main__":
    sys.exit(main())
