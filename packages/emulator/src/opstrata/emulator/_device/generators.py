"""Random number generators for the emulated GPUs.

They are CPU generators, so a seed gives the same numbers on every run, but not a real GPU's.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opstrata.emulator._device.runtime import runtime
from opstrata.emulator._runtime.session import unsupported

_CpuGenerator = torch.Generator


class GpuGenerator(_CpuGenerator):
    """What `torch.Generator("cuda")` gives."""

    def __new__(cls, index: int) -> "GpuGenerator":
        return super().__new__(cls)

    def __init__(self, index: int) -> None:
        self._index = index

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self._index)

    def clone_state(self) -> "GpuGenerator":
        twin = GpuGenerator(self._index)
        twin.set_state(self.get_state())
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuGenerator, (self._index,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)

    def _lacks_philox(self, *args: Any) -> Any:
        raise unsupported("an emulated GPU's generator has no Philox offset or graph-safe state")

    get_offset = graphsafe_get_state = _lacks_philox
    set_offset = graphsafe_set_state = _lacks_philox  # type: ignore[assignment]


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _CpuGenerator)


class Generator(metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type == "cuda":
            return GpuGenerator(runtime().index_of(device))
        return _CpuGenerator(device)


@functools.cache
def is_random(name: str) -> bool:
    """Whether the torch function of this name draws random numbers."""
    if "dropout" in name or name in ("gumbel_softmax", "multi_head_attention_forward"):
        return True
    if name.endswith(("uniform_", "normal_", "orthogonal_")):  # In torch.nn.init.
        return True
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


@contextmanager
def drawing_on(device: int) -> Iterator[None]:
    """Within the block, the CPU's default generator has the state of this GPU's."""
    host, gpu = torch.default_generator, runtime().generators[device]
    saved = host.get_state()
    host.set_state(gpu.get_state())
    try:
        yield
    finally:
        gpu.set_state(host.get_state())
        host.set_state(saved)


def check_generator(generator: Any, is_on_gpu: bool) -> None:
    if generator is not None and isinstance(generator, GpuGenerator) != is_on_gpu:
        wanted, found = ("cuda", "cpu") if is_on_gpu else ("cpu", "cuda")
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")
