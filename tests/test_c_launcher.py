"""Through Triton's real C launcher, a replay hands NVIDIA's driver what Triton's own route does.

The builds are real, for sm_90. The driver is stub_libcuda.c, which takes CPU tensors.
"""

import json
import os
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def build_stub(folder):
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    options = ["-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1"]
    files = [HERE / "stub_libcuda.c", "-o", folder / "libcuda.so.1"]
    subprocess.run([os.environ.get("CC", "cc"), *options, *files], check=True)


def calls_over_stub(folder, *names):
    """What stub_libcuda_calls.py finds for these ops."""
    build_stub(folder)
    libraries = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "cache"),  # It will hold modules linked to the stub.
        "STUB_LIBCUDA_LOG": str(folder / "launches.jsonl"),
    }
    command = [sys.executable, HERE / "stub_libcuda_calls.py", *names]
    return json.loads(subprocess.check_output(command, env=environment))


def assert_replays_match(calls):
    for name, on_each_stream in calls.items():
        for call in on_each_stream:
            own, replay = call["own"], call["replay"]
            assert (own["was_replayed"], replay["was_replayed"]) == (False, True), name
            assert replay["launches"] == own["launches"], name
            assert {launch["stream"] for launch in replay["launches"]} == {call["stream"]}, name


def parameters_of(call):
    return [launch["parameters"] for launch in call["replay"]["launches"]]


def test_a_replay_hands_the_driver_the_same_bytes_on_each_stream(tmp_path):
    calls = calls_over_stub(tmp_path, "rms_norm", "route_experts", "paged_attention")
    assert_replays_match(calls)

    # Equal records prove little unless they hold what the ops were given.
    norm, routing, attention = (on_each_stream[0] for on_each_stream in calls.values())
    (normalize,) = parameters_of(norm)
    assert normalize[:3] == ["x", "weight", "result 0"]  # The kernel's residual is absent.
    assert struct.pack("f", norm["options"]["eps"]).hex() in normalize
    (route,) = parameters_of(routing)
    assert routing["options"]["bias"] is None
    assert route[:3] == ["logits", "result 0", "result 1"]
    attend, join = parameters_of(attention)
    assert attend[5:8] == ["result 0", "workspace 0", "workspace 1"]
    assert join[:3] == ["workspace 0", "workspace 1", "result 0"]


@pytest.mark.exhaustive
def test_every_ops_replay_hands_the_driver_the_same_bytes(tmp_path):
    assert_replays_match(calls_over_stub(tmp_path))
