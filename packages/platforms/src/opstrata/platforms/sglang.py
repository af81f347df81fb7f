"""The platform in force, under the names that SGLang's `current_platform` gives its facts."""

import gc
import platform as host

import torch

from opstrata.platforms._current import get_platform
from opstrata.platforms._view import DeviceCapability, View, platform_at

__all__ = ["DeviceCapability", "SglangPlatform", "current_platform"]

_COLLECTIVE_BACKENDS = {"cuda": "nccl", "xpu": "xccl", "hpu": "hccl", "npu": "hccl", "musa": "mccl"}


class SglangPlatform(View):
    """The facts that SGLang asks of `current_platform`. Subclass it to add SGLang's policies.

    SGLang has two such objects, in `srt` and in `multimodal_gen`. This has names of both, and
    follows `srt` where they disagree. A `device_id` is an index among the visible devices.
    """

    @classmethod
    def is_hip(cls) -> bool:
        """Whether this is an AMD GPU, as `is_rocm`."""
        return get_platform().is_hip()

    @classmethod
    def is_npu(cls) -> bool:
        """Whether this is an Ascend NPU."""
        return get_platform().is_npu()

    @classmethod
    def is_musa(cls) -> bool:
        """Whether this is a Moore Threads GPU."""
        return get_platform().is_musa()

    @classmethod
    def is_mps(cls) -> bool:
        """Whether this is an Apple GPU."""
        return get_platform().is_mps()

    @classmethod
    def is_cuda_alike(cls) -> bool:
        """Whether this is an NVIDIA, an AMD or a Moore Threads GPU."""
        return get_platform().kind in ("cuda", "hip", "musa")

    @classmethod
    def is_out_of_tree(cls) -> bool:
        """Whether this device is of none of the kinds that SGLang knows."""
        return get_platform().is_oot()

    @classmethod
    def is_hopper(cls) -> bool:
        """Whether the current GPU is sm_90."""
        return _nvidia_arch() == (9, 0)

    @classmethod
    def is_blackwell(cls) -> bool:
        """Whether the current GPU is sm_10x. The sm_12x parts do not count."""
        return _nvidia_arch()[0] == 10

    @classmethod
    def is_sm120(cls) -> bool:
        """Whether the current GPU is sm_12x."""
        return _nvidia_arch()[0] == 12

    @classmethod
    def is_gfx1151(cls) -> bool:
        """Whether the current GPU is AMD's gfx1151."""
        return "gfx1151" in get_platform().features

    @classmethod
    def is_float64_supported(cls) -> bool:
        """Whether the device computes in float64."""
        return get_platform().kind not in ("mps", "npu", "musa")

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability | None:
        """The architecture of that device: (0, 0) on an NPU, and None where there is none.

        Raises:
            NotImplementedError: On xpu and musa, unless a plugin's `Platform` gives the `arch`.
        """
        platform = platform_at(device_id)
        if platform.is_npu():
            return DeviceCapability(0, 0)
        if platform.arch is not None:
            return DeviceCapability(platform.arch[0], platform.arch[1])
        if platform.kind in ("xpu", "musa"):
            raise NotImplementedError(
                f"the capability of {platform.name} is known only to SGLang's own libraries; "
                "override get_device_capability in a subclass"
            )
        return None

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """That device's memory in bytes. On a CPU, the host's."""
        platform = platform_at(device_id)
        if platform.memory_bytes is not None:
            return platform.memory_bytes
        if platform.is_mps():
            return torch.mps.recommended_max_memory()
        return int(cls._torch_module().get_device_properties(device_id).total_memory)

    @classmethod
    def get_device_uuid(cls, device_id: int = 0) -> str:
        """What tells that device from others, asked of its runtime. On a CPU, the machine type."""
        platform = get_platform()
        if platform.is_cpu():
            return host.machine()
        if platform.is_mps():
            return "mps:0"
        return str(cls._torch_module().get_device_properties(device_id).uuid)

    @classmethod
    def get_device(cls, device_id: int = 0) -> torch.device:
        """The `torch.device` with that index. A CPU and an Apple GPU have no index."""
        if get_platform().kind in ("cpu", "mps"):
            return torch.device(cls.device_type)
        return torch.device(cls.device_type, device_id)

    @classmethod
    def get_torch_distributed_backend_str(cls) -> str:
        """The backend of `torch.distributed` for the device."""
        return _COLLECTIVE_BACKENDS.get(cls.device_type, "gloo")

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Make `device` the current one.

        Raises:
            ValueError: On an Apple GPU, if `device` is of another type.
        """
        if not get_platform().is_mps():
            cls._torch_module().set_device(device)
        elif torch.device(device).type != "mps":
            raise ValueError(f"set_device: the only device here is mps, got {device}")

    @classmethod
    def synchronize(cls) -> None:
        """Wait for all work on the current device."""
        cls._torch_module().synchronize()

    @classmethod
    def empty_cache(cls) -> None:
        """Give back the memory that torch's allocator holds unused. On a CPU, collect garbage."""
        if get_platform().is_cpu():
            gc.collect()
        else:
            cls._torch_module().empty_cache()


def _nvidia_arch() -> tuple[int, int]:
    """(0, 0) for any other device."""
    platform = get_platform()
    if platform.is_cuda() and platform.arch is not None:
        return platform.arch
    return 0, 0


current_platform = SglangPlatform()
"""What the engine imports. It follows `use_platform`."""
