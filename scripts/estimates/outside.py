"""Other projects' kernels, each installed into a folder of its own and put on a child's path."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]
SITE = SCRIPTS.parent / ".nox" / "outside-suites"  # Shared with `nox -s suites`.


def liger(release: str, site: Path) -> Path:
    return _installed(site / f"liger-{release}", f"liger-kernel=={release}")


def vllm(site: Path) -> Path:
    return _installed(site / "vllm-site", "-r", str(SCRIPTS / "engines/vllm-requirements.txt"))


def _installed(folder: Path, *requirements: str) -> Path:
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--target", folder]
        subprocess.run([*pip, *requirements], check=True)
    return folder


def with_on_path(*folders: Path) -> dict[str, str]:
    """This process's variables, with these folders first on Python's path."""
    paths = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "VLLM_NO_USAGE_STATS": "1"}


def under_vllm(gpu: str) -> list[str]:
    """The command that runs a script on this emulated GPU, where vLLM can be imported."""
    return [sys.executable, "-m", "opstrata.emulator", "--gpu", gpu, "--preset", "vllm"]
