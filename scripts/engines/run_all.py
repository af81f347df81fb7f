"""Run each engine with only its preset: `python scripts/engines/run_all.py FOLDER`.

FOLDER holds ENGINE-site for each, as `nox -s suites` installs them, and gets the logs.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from models import FAMILIES, tiny_model

HERE = Path(__file__).resolve().parent
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# So that an engine listens only on loopback, and reports nothing to its makers.
PRIVATE = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def runs(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each engine's name, with a script and its arguments."""
    models = {family: str(tiny_model(family, folder / "models")) for family in FAMILIES}
    for model in models.values():
        yield "vllm", ["run_vllm.py", model]
        yield "vllm", ["run_vllm.py", model, "--eager"]
    yield "vllm", ["run_vllm.py", models["qwen3_moe"], "--gpus=2"]
    yield "vllm", ["swap_vllm.py", models["qwen3_moe"]]
    yield "vllm", ["swap_vllm.py", models["llama"], "--eager"]
    yield "vllm", ["run_vllm.py", REAL_MODEL, "--speed"]
    yield "vllm", ["run_vllm.py", REAL_MODEL, "--speed", "--eager"]
    yield "vllm", ["serve_vllm.py", REAL_MODEL]
    yield "vllm", ["run_triton_kernels.py"]
    yield "sglang", ["run_sglang.py", models["llama"]]
    yield "sglang", ["run_sglang.py", models["qwen3_moe"], "--graphs"]
    yield "tokenspeed", ["run_tokenspeed.py"]


def main(folder: Path) -> int:
    failures = 0
    for number, (engine, (script, *arguments)) in enumerate(runs(folder)):
        # The server's script starts the emulator itself.
        emulator = (
            [] if script == "serve_vllm.py" else ["-m", "opstrata.emulator", "--preset", engine]
        )
        if "--gpus=2" in arguments:
            emulator.append("--devices=2")
        paths = [str(folder / f"{engine}-site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {**os.environ, **PRIVATE, "PYTHONPATH": os.pathsep.join(paths)}
        log = folder / f"engine-{number}.log"
        with log.open("w") as output:
            command = [sys.executable, *emulator, str(HERE / script), *arguments]
            status = subprocess.call(command, env=variables, stdout=output, stderr=output)
        print("FAILED" if status else "passed", script, *arguments, f"({log})", flush=True)
        failures += status != 0
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
