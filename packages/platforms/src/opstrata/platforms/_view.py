"""What the views for vLLM and SGLang share: the names that mean the same in both engines."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from opstrata.platforms._current import get_platform
from opstrata.platforms._platform import Platform
from opstrata.platforms._torch_private import plugin_device_type
from opstrata.platforms._version import Version

T = TypeVar("T")


class DeviceCapability(Version):
    """A GPU's architecture, such as (9, 0) for sm_90 and (9, 4) for gfx942. Compares as a tuple."""

    __slots__ = ()

    def as_version_str(self) -> str:
        """As in "9.0"."""
        return f"{self.major}.{self.minor}"

    def to_int(self) -> int:
        """As in 90."""
        return 10 * self.major + self.minor


class ClassFact(Generic[T]):
    """An attribute that is worked out at each read, from the class or from an instance.

    The engines keep these as class attributes, so their class methods read `cls.device_type`.
    A `property` would give them the property object.
    """

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read = read
        self.__doc__ = read.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return self._read(owner)


class View:
    """The platform in force. It keeps no state, so it follows `use_platform`."""

    @ClassFact
    def device_name(cls) -> str:
        """The kind of device, not the product: "cuda", "rocm", "cpu" and so on."""
        return "rocm" if get_platform().is_hip() else cls.device_type

    @ClassFact
    def device_type(cls) -> str:
        """The name of torch's module for the device, which on ROCm is "cuda"."""
        platform = get_platform()
        if platform.is_hip():
            return "cuda"
        if not platform.is_oot():
            return platform.kind
        if platform.dispatch_key == "PrivateUse1":
            return plugin_device_type()
        return platform.dispatch_key.lower()

    @classmethod
    def is_cuda(cls) -> bool:
        """Whether this is an NVIDIA GPU. False on ROCm."""
        return get_platform().is_cuda()

    @classmethod
    def is_rocm(cls) -> bool:
        """Whether this is an AMD GPU."""
        return get_platform().is_hip()

    @classmethod
    def is_xpu(cls) -> bool:
        """Whether this is an Intel GPU."""
        return get_platform().is_xpu()

    @classmethod
    def is_tpu(cls) -> bool:
        """Whether this is a Google TPU."""
        return get_platform().is_tpu()

    @classmethod
    def is_cpu(cls) -> bool:
        """Whether there is no accelerator."""
        return get_platform().is_cpu()

    @classmethod
    def _torch_module(cls) -> Any:
        """`torch.cuda` or its like, for what only the device's runtime can answer or do."""
        return getattr(torch, cls.device_type)


def platform_at(device_id: int) -> Platform:
    """The visible GPU with this index. Other kinds have one set of facts for all their devices."""
    platform = get_platform()
    if platform.kind in ("cuda", "hip"):
        return get_platform(f"cuda:{device_id}")
    return platform
