"""Serve with a copy of vLLM whose op layer is opstrata's, by the edits in docs/engines.md.

python -m opstrata.emulator --preset vllm scripts/engines/swap_vllm.py MODEL [--eager]
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent.parent / "docs" / "engines.md"
# Run at the end of the engine's process, it shows that the swapped layer has served.
PROOF = """
from opstrata import core

_seen = set()
_watching = core.observe_calls(lambda name, arguments: _seen.add(name))
_watching.__enter__()

def _shutdown(worker, shutdown=Worker.shutdown):
    from opstrata.platforms.vllm import VllmPlatform
    modules = [m for m in worker.get_model().modules() if isinstance(m, core.CustomOp)]
    if modules and _seen and isinstance(current_platform, VllmPlatform):
        open({proof!r}, "w").write(f"{{len(modules)}} CustomOp modules, and {{sorted(_seen)}}")
    shutdown(worker)

Worker.shutdown = _shutdown
"""


def main() -> int:
    spec = importlib.util.find_spec("vllm")
    assert spec is not None
    assert spec.origin is not None
    edits = re.findall(
        r'^```py title="(vllm/.*?)"\n(.*?)^```', PAGE.read_text("utf-8"), re.M | re.S
    )
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(spec.origin).parent, Path(folder, "vllm"))
        proof = Path(folder, "proof")
        for name, text in (
            *edits,
            ("vllm/v1/worker/gpu_worker.py", PROOF.format(proof=str(proof))),
        ):
            with Path(folder, name).open("a", encoding="utf-8") as file:
                file.write(f"\n\n{text}")
        paths = os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, str(HERE / "run_vllm.py"), *sys.argv[1:]]
        status = subprocess.call(command, env={**os.environ, "PYTHONPATH": paths})
        if not proof.exists():
            print("The engine did not run on opstrata's layer.")
            return 1
        print(f"opstrata served {proof.read_text()}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
