"""Run other projects' tests and whole engines, unedited, on an emulated H100, and count them.

    nox -s suites -- [triton] [liger] [vllm] [op_db] [engines] [--folder DIR]

A suite that is not in the folder is downloaded into it, and what it needs is installed with pip.
The exit status is 1 if a suite passes less than its share of the tests that count. A test does not
count if it skips itself, or, in Liger and vLLM, if it needs more than torch and Triton.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import torch

SCRIPTS = Path(__file__).resolve().parent
TRITON_COMMIT = "192cdbe70"
TRITON_FILES = """annotations conversions core libdevice matmul mxfp random standard
    tensor_descriptor tuple"""
VLLM_FILES = """attention/test_triton_decode_attention attention/test_triton_prefill_attention
    attention/test_triton_unified_attention attention/test_pack_unpack_triton
    attention/test_lightning_attn mamba/test_mamba_ssm mamba/test_mamba_ssm_ssd
    mamba/test_causal_conv1d core/test_vit_fp8_quant quantization/test_block_fp8
    quantization/test_triton_scaled_mm quantization/test_awq_triton moe/test_batched_moe
    moe/test_count_expert_num_tokens"""


@dataclass(frozen=True)
class Suite:
    """pytest runs in `root`, with `paths` on Python's path. `share` of its tests must pass."""

    root: Path
    arguments: list[str]
    paths: list[Path]
    share: float
    counts_unsupported: bool = False


def pip(*arguments: str | Path, **variables: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    subprocess.run(command, env={**os.environ, **variables}, check=True)


def install(*requirements: str | Path) -> None:
    """Without letting any of them change torch."""
    pip("install", f"torch=={torch.__version__.partition('+')[0]}", *requirements)


def unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as contents:
        contents.extractall(folder, filter="data")


def source_of(name: str, version: str, folder: Path, **variables: str) -> Path:
    """A project's source distribution, which has its tests."""
    root = folder / f"{name}-{version}"
    if not root.exists():
        install("setuptools-scm", "setuptools-rust", "cmake", "ninja", "wheel", "jinja2")
        with tempfile.TemporaryDirectory() as scratch:
            options = "--no-deps", "--no-binary", name, "--no-build-isolation", "--dest", scratch
            pip("download", *options, f"{name}=={version}", **variables)
            unpack(next(Path(scratch).glob("*.tar.gz")), folder)
    return root


def triton_suite(folder: Path) -> Suite:
    """The tests are from between Triton 3.7 and 3.8, so they run on 3.8 whatever is installed."""
    root, release = folder / "triton-language", folder / "triton-3.8"
    if not root.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            address = f"https://github.com/triton-lang/triton/archive/{TRITON_COMMIT}.tar.gz"
            unpack(
                Path(urllib.request.urlretrieve(address, Path(scratch, "triton.tar.gz"))[0]),
                Path(scratch),
            )
            tests = next(Path(scratch).glob("triton-*/python/test"))
            (tests / "conftest.py").rename(tests / "unit/language/conftest.py")
            (tests / "unit/language").rename(root)
    if not release.exists():
        pip("install", "--no-deps", "--target", release, "triton==3.8.*")
    install("scipy")
    files = [f"test_{name}.py" for name in TRITON_FILES.split()]
    return Suite(root, ["--sample=1200", *files], [release], 0.95, counts_unsupported=True)


def liger_suite(folder: Path) -> Suite:
    root = source_of("liger_kernel", "0.8.7", folder)
    install("transformers")
    arguments = ["--first-cases=1", "-o", "addopts=", "-o", "log_cli=false", "test/transformers"]
    return Suite(root, arguments, [root / "src", root], 0.9)


def vllm_suite(folder: Path) -> Suite:
    root = source_of(
        "vllm", "0.33.0", folder, VLLM_TARGET_DEVICE="empty", VLLM_VERSION_OVERRIDE="0.33.0"
    )
    install("uvloop", "-r", root / "requirements/common.txt")
    arguments = ["--noconftest", "--first-cases=2", "--emulate-preset=vllm"]
    arguments += [f"tests/kernels/{name}.py" for name in VLLM_FILES.split()]
    return Suite(root, arguments, [root], 0.9)


SUITES = {"triton": triton_suite, "liger": liger_suite, "vllm": vllm_suite}


def op_db_passes(folder: Path) -> bool:
    install("expecttest", "pytest", "hypothesis")
    return subprocess.call([sys.executable, str(SCRIPTS / "op_db.py")]) == 0


def engines_pass(folder: Path) -> bool:
    """Each engine is installed into a folder of its own, without its compiled dependencies."""
    install("-r", SCRIPTS / "engines" / "requirements.txt")
    for engine in ("vllm", "sglang", "tokenspeed"):
        if not (folder / f"{engine}-site").exists():
            requirements = SCRIPTS / "engines" / f"{engine}-requirements.txt"
            pip("install", "--no-deps", "--target", folder / f"{engine}-site", "-r", requirements)
    return subprocess.call([sys.executable, str(SCRIPTS / "engines" / "run_all.py"), folder]) == 0


CHECKS = {"op_db": op_db_passes, "engines": engines_pass}


def run(suite: Suite, report: Path, workers: int, seconds: int) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider"]
    command += [
        "-p",
        "opstrata.emulator.pytest_plugin",
        "-p",
        "suite_sampling",
        "--emulate-gpu=h100",
    ]
    command += [f"-n{workers}", f"--timeout={seconds}", f"--junitxml={report}", *suite.arguments]
    paths = [*map(str, suite.paths), str(SCRIPTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for torch: these tests make tensors of gigabytes.
    }
    report.unlink(missing_ok=True)
    print(f"$ cd {suite.root} && {shlex.join(command)}", flush=True)
    subprocess.run(command, cwd=suite.root, env={**os.environ, **variables}, check=False)


def outcomes(report: Path) -> dict[str, list[str]]:
    """For each outcome, the tests that had it and their messages."""
    found = defaultdict(list)
    for test in ElementTree.parse(report).iterfind(".//testcase"):
        problem = next((each for each in test if each.tag in ("failure", "error", "skipped")), None)
        message = "" if problem is None else " ".join(problem.get("message", "").split())
        if problem is None:
            outcome = "passed"
        elif problem.tag == "skipped":
            outcome = "unsupported" if "not emulated" in f"{message}{problem.text}" else "skipped"
        else:
            outcome = "over the time limit" if "from pytest-timeout" in message else "failed"
        found[outcome].append(f"{test.get('name')}: {message:.200}")
    return found


def summarise(name: str, suite: Suite, report: Path) -> bool:
    """Whether enough passed. A test that is over the time limit counts as one that did not."""
    if not report.exists():
        print(f"\n{name}: pytest wrote no report")
        return False
    found = outcomes(report)
    counted = ["passed", "failed", "over the time limit"]
    if suite.counts_unsupported:
        counted.append("unsupported")
    passed, total = len(found["passed"]), sum(len(found[outcome]) for outcome in counted)
    print(f"\n{name}: {passed} of {total} passed ({passed / max(total, 1):.1%})")
    for outcome in ("failed", "over the time limit", "unsupported"):
        print(f"  {len(found[outcome])} {outcome}", *found[outcome], sep="\n    ")
    print(f"  {len(found['skipped'])} skipped themselves")
    return total > 0 and passed >= suite.share * total


def main() -> int:
    every = [*SUITES, *CHECKS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(every)}; default: all"
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=SCRIPTS.parent / ".nox" / "outside-suites",
        help="holds triton-language/, liger_kernel-0.8.7/ and vllm-0.33.0/, and gets the reports",
    )
    parser.add_argument("--workers", type=int, default=1, help="some tests take over 10 GB each")
    parser.add_argument("--timeout", type=int, default=30, help="seconds for each test")
    given = parser.parse_args()
    if unknown := set(given.suites) - set(every):
        parser.error(f"there is no suite {min(unknown)}; choose from {', '.join(every)}")
    folder = given.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    install("pytest-timeout", "pytest-xdist")
    chosen = given.suites or every
    verdicts = [CHECKS[name](folder) for name in chosen if name in CHECKS]
    suites = {name: SUITES[name](folder) for name in chosen if name in SUITES}
    for name, suite in suites.items():
        run(suite, folder / f"{name}.xml", given.workers, given.timeout)
    verdicts += [summarise(name, suite, folder / f"{name}.xml") for name, suite in suites.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
