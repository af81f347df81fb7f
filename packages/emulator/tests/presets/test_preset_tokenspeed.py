"""The tokenspeed preset. scripts/engines/run_tokenspeed.py checks it with the library itself."""

REGISTRY = """
class KernelRegistry(list):
    def register(self, spec, function):
        self.append(spec.solution)
"""
PROGRAM = """
from types import SimpleNamespace
from tokenspeed_kernel.registry import KernelRegistry

registry = KernelRegistry()
for solution in ("fa3", "triton", "flashinfer", "torch"):
    registry.register(SimpleNamespace(solution=solution), print)
print(registry)
"""


def test_only_kernels_that_can_run_are_there_to_be_chosen(python, write, tmp_path):
    (tmp_path / "tokenspeed_kernel").mkdir()
    write("tokenspeed_kernel/__init__.py", "")
    write("tokenspeed_kernel/registry.py", REGISTRY)
    write("program.py", PROGRAM)
    status, output = python("-m", "opstrata.emulator", "--preset", "tokenspeed", "program.py")
    assert (status, output.strip()) == (0, "['triton', 'torch']")
