"""Call ops through Triton's real NVIDIA driver over stub_libcuda.c, and print what it was handed.

test_c_launcher.py runs this in a process of its own. It takes the names of ops, or else calls all.
"""

import ctypes
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.driver import CudaDriver

from opstrata import kernels
from opstrata.core import Op
from opstrata.kernels._launching import Gpu
from opstrata.platforms import use_platform
from opstrata.signatures import get_input_generator, get_standard_shapes

OPS = {name: op for name, op in vars(kernels).items() if isinstance(op, Op)}
STREAMS = (0, 0x7F00_0000_1230)  # The default one, and a handle that needs more than 32 bits.

STUB = ctypes.CDLL("libcuda.so.1")
POINTER_TAG = ctypes.c_uint64.in_dll(STUB, "stub_pointer_tag").value
LOG = Path(os.environ["STUB_LIBCUDA_LOG"])


class Driver(CudaDriver):
    """Triton's own, but for the three things that it asks of `torch.cuda`."""

    def __init__(self):
        super().__init__()
        self.stream = 0
        self.get_current_stream = lambda device: self.stream
        self.get_current_device = lambda: 0
        self.get_device_capability = lambda device: (9, 0)


def declare_parameters(module, function, name, files, digest):
    """Tell the stub the size of each parameter, as the kernel's PTX declares it."""
    ptx = Path(files[f"{name}.ptx"]).read_text()
    widths = re.findall(rf"\.param \.[a-z](\d+) .*\b{name}_param_\d+", ptx)
    STUB.stub_set_parameter_sizes(ctypes.c_void_p(function), bytes(int(w) // 8 for w in widths))


def call(name, arguments, stream):
    """Whether the call was replayed, and its launches with a name in place of each address."""
    triton.runtime.driver.active.stream = stream
    LOG.write_text("")
    with mock.patch.object(Gpu, "launch", autospec=True, side_effect=Gpu.launch) as own_route:
        results = OPS[name].kernels["triton"].function(**arguments)
    tensors = {**arguments, **{f"result {n}": each for n, each in enumerate(tree_leaves(results))}}
    known = {each.data_ptr(): key for key, each in tensors.items() if torch.is_tensor(each)}
    workspaces = {}

    def describe(parameter):
        value = int.from_bytes(bytes.fromhex(parameter), sys.byteorder)
        if value >> 56 != POINTER_TAG >> 56:
            return parameter
        address = value - POINTER_TAG
        return known.get(address) or workspaces.setdefault(address, f"workspace {len(workspaces)}")

    launches = [json.loads(line) for line in LOG.read_text().splitlines()]
    for launch in launches:
        launch["parameters"] = list(map(describe, launch["parameters"]))
    return {"was_replayed": not own_route.called, "launches": launches}


def by_both_routes(name):
    """For each stream, a call by Triton's route and a replay, both with the same tensors."""
    inputs = get_input_generator("opstrata", name, torch.bfloat16, {}, device="cpu")
    shape = get_standard_shapes("opstrata", name)[0]
    # Two sets, or a replay that passed the recorded call's tensors again would go unnoticed.
    recorded, arguments = (OPS[name].bind(**inputs.generate(**shape)) for _ in range(2))
    with use_platform("h100"):  # Entering it forgets every recording.
        own = [call(name, arguments, stream) for stream in STREAMS]
    with use_platform("h100"):
        for stream in STREAMS * 2:
            call(name, recorded, stream)
        replays = [call(name, arguments, stream) for stream in STREAMS]
    options = {key: each for key, each in arguments.items() if isinstance(each, float | None)}
    return [
        {"stream": stream, "options": options, "own": first, "replay": second}
        for stream, first, second in zip(STREAMS, own, replays, strict=True)
    ]


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    triton.knobs.runtime.kernel_load_end_hook.add(declare_parameters)
    print(json.dumps({name: by_both_routes(name) for name in sys.argv[1:] or OPS}))
