import subprocess
import sys

import pytest

KILLED_CHILD = """
import multiprocessing, os, signal, sys
from opstrata.harness.processes import hold_no_semaphore

def child():
    from tqdm import tqdm
    if sys.argv[1] == "prepared":
        hold_no_semaphore()
    tqdm(disable=True)
    os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
"""


@pytest.mark.parametrize(("state", "warns"), [("prepared", False), ("unprepared", True)])
def test_a_killed_child_leaves_no_semaphore(tmp_path, state, warns):
    pytest.importorskip("tqdm")
    script = tmp_path / "killed.py"
    script.write_text(KILLED_CHILD)
    done = subprocess.run([sys.executable, script, state], capture_output=True, check=True)
    assert (b"leaked semaphore" in done.stderr) == warns
