"""The platform in force, under the names that vLLM's `current_platform` gives its facts."""

import enum
import platform as host
from typing import Any

import torch

from opstrata.platforms._current import get_platform
from opstrata.platforms._torch_private import constant_under_compile
from opstrata.platforms._view import ClassFact, DeviceCapability, View, platform_at

__all__ = ["CpuArchEnum", "DeviceCapability", "VllmPlatform", "current_platform"]

# vLLM takes these from `torch.cuda` or its like. Other names there, such as `get_device_name`,
# mean something else in vLLM, so they are not passed on.
_TORCH_NAMES = (
    "Event",
    "Stream",
    "cudart",
    "current_device",
    "current_stream",
    "device_count",
    "empty_cache",
    "get_device_properties",
    "graph_pool_handle",
    "stream",
    "synchronize",
)
_COLLECTIVE_BACKENDS = {"cuda": "nccl", "hip": "nccl", "xpu": "xccl", "cpu": "gloo"}


class CpuArchEnum(enum.Enum):
    """The instruction set of the host's CPU."""

    X86 = 1
    ARM = 2
    POWERPC = 3
    S390X = 4
    RISCV = 5
    OTHER = 6
    UNKNOWN = 7


_MACHINE_PREFIXES = {
    "X86": ("x86_64", "amd64", "i386", "i686"),
    "ARM": ("arm", "aarch"),
    "POWERPC": ("ppc",),
    "S390X": ("s390x",),
    "RISCV": ("riscv",),
}


class VllmPlatform(View):
    """The facts that vLLM asks of `current_platform`. Subclass it to add vLLM's policies.

    A `device_id` is an index among the visible GPUs, and one past the last raises ValueError.
    `current_device`, `current_stream`, `device_count`, `synchronize` and the like are those of
    torch's module for the device. Any other name raises AttributeError.
    """

    @ClassFact
    def dispatch_key(cls) -> str:
        """torch's key for the device, such as "CUDA"."""
        return get_platform().dispatch_key

    @ClassFact
    def dist_backend(cls) -> str:
        """The backend of `torch.distributed` for the device. Empty where a plugin must name it."""
        return _COLLECTIVE_BACKENDS.get(get_platform().kind, "")

    @ClassFact
    def simple_compile_backend(cls) -> str:
        """The backend of `torch.compile` that makes code for the device."""
        return "openxla" if get_platform().is_tpu() else "inductor"

    @classmethod
    def is_cuda_alike(cls) -> bool:
        """Whether this is an NVIDIA or an AMD GPU."""
        return get_platform().kind in ("cuda", "hip")

    @classmethod
    def is_out_of_tree(cls) -> bool:
        """Whether vLLM needs a plugin for this device, as it does for npu, musa and mps."""
        return get_platform().kind not in ("cuda", "hip", "xpu", "tpu", "cpu")

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability | None:
        """The architecture of that NVIDIA or AMD GPU. None for another kind, or if not known."""
        platform = platform_at(device_id)
        if platform.arch is None or platform.kind not in ("cuda", "hip"):
            return None
        return DeviceCapability(platform.arch[0], platform.arch[1])

    @classmethod
    def has_device_capability(cls, capability: tuple[int, int] | int, device_id: int = 0) -> bool:
        """Whether that GPU has at least `capability`, written as (8, 9) or 89.

        AMD's numbers count too, so an MI300X has 90. False where there is no capability.
        """
        own = cls.get_device_capability(device_id)
        if own is None:
            return False
        if isinstance(capability, tuple):
            return (own.major, own.minor) >= (capability[0], capability[1])
        return own.to_int() >= capability

    @classmethod
    def is_device_capability(cls, capability: tuple[int, int] | int, device_id: int = 0) -> bool:
        """Whether that GPU has exactly `capability`, written as (9, 0) or 90."""
        own = cls.get_device_capability(device_id)
        if own is None:
            return False
        if isinstance(capability, tuple):
            return (own.major, own.minor) == (capability[0], capability[1])
        return own.to_int() == capability

    @classmethod
    def is_device_capability_family(cls, capability: int, device_id: int = 0) -> bool:
        """Whether that GPU has the major version of `capability`: 100 covers sm_100 and sm_103."""
        own = cls.get_device_capability(device_id)
        return own is not None and own.major == capability // 10

    @classmethod
    def is_arch_support_pdl(cls) -> bool:
        """Whether the current GPU has programmatic dependent launch: NVIDIA's, from sm_90."""
        platform = get_platform()
        return platform.is_cuda() and platform.arch is not None and platform.arch >= (9, 0)

    @classmethod
    def supports_fp8(cls) -> bool:
        """Whether vLLM counts on fp8 here: from sm_89, on gfx9, gfx11 and gfx12, and on XPU.

        That is wider than the feature "fp8", which says that the hardware computes in it.
        """
        platform = get_platform()
        if platform.is_cuda():
            return cls.has_device_capability(89)
        if platform.is_hip():
            return platform.arch is not None and platform.arch[0] in (9, 11, 12)
        return platform.is_xpu()

    @classmethod
    def supports_mx(cls) -> bool:
        """Whether this is an AMD GPU with the MX formats: gfx95x or gfx1250. False on NVIDIA."""
        platform = get_platform()
        return platform.is_hip() and (platform.arch == (9, 5) or "gfx1250" in platform.features)

    @classmethod
    def is_fp8_fnuz(cls) -> bool:
        """Whether the hardware's fp8 is the fnuz form, as on gfx94x."""
        platform = get_platform()
        return platform.is_hip() and platform.arch == (9, 4)

    @classmethod
    def fp8_dtype(cls) -> torch.dtype:
        """The e4m3 dtype of this hardware."""
        return torch.float8_e4m3fnuz if cls.is_fp8_fnuz() else torch.float8_e4m3fn

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        """That GPU's SMs or compute units, or on a CPU torch's threads.

        This starts the GPU's runtime if the number is not known without it.
        """
        platform = platform_at(device_id)
        if platform.is_cpu():
            return torch.get_num_threads()
        if platform.multiprocessors is not None:
            return platform.multiprocessors
        properties = cls._torch_module().get_device_properties(device_id)
        if platform.is_xpu():
            return int(properties.max_compute_units)
        return int(properties.multi_processor_count)

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """The host's instruction set, whatever the accelerator."""
        found: CpuArchEnum = getattr(CpuArchEnum, _cpu_architecture_name())
        return found

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Make `device` the current one. On NVIDIA its context exists once this returns."""
        cls._torch_module().set_device(device)
        if get_platform().is_cuda():
            torch.zeros(1, device=device)  # torch would wait for the first use.

    def __getattr__(self, name: str) -> Any:
        if name in _TORCH_NAMES:
            return getattr(self._torch_module(), name)
        if engines_own := getattr(super(), "__getattr__", None):  # Beside vLLM's own base class.
            return engines_own(name)
        raise AttributeError(
            f"{type(self).__name__} has no {name!r}. It holds facts about hardware only; "
            "add the engine's own names in a subclass"
        )


@constant_under_compile
def _cpu_architecture_name() -> str:
    machine = host.machine().lower()
    for name, prefixes in _MACHINE_PREFIXES.items():
        if machine.startswith(prefixes):
            return name
    return "OTHER" if machine else "UNKNOWN"


current_platform = VllmPlatform()
"""What the engine imports. It follows `use_platform`."""
