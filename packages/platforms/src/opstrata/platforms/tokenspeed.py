"""The platform in force and a kernel's requirement, under the names that TokenSpeed gives them."""

from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field

import torch

from opstrata.platforms._current import get_platform
from opstrata.platforms._platform import Platform, checked_arch, checked_features
from opstrata.platforms._requirement import Requirement
from opstrata.platforms._spelling import unknown
from opstrata.platforms._version import Version

__all__ = ["ArchVersion", "CapabilityRequirement", "PlatformInfo", "current_platform"]

_VENDORS = {"cuda": "nvidia", "hip": "amd", "npu": "ascend"}  # By kind.

_NVIDIA_FEATURES_SINCE = {
    "tensor_core:f16": (7, 0),
    "tensor_core:int8": (8, 0),
    "memory:async_copy": (8, 0),
    "tensor_core:f8": (8, 9),
    "memory:tma": (9, 0),
    "compute:cluster": (9, 0),
    "tensor_core:f4": (10, 0),
}
_CDNA_FEATURES = ("tensor_core:f16", "tensor_core:f8", "tensor_core:f4", "memory:async_copy")
_ASCEND_FEATURES = ("tensor_core:f16", "tensor_core:bf16")
_FEATURES = sorted({*_NVIDIA_FEATURES_SINCE, *_CDNA_FEATURES, *_ASCEND_FEATURES})


class ArchVersion(Version):
    """An architecture in its vendor's numbering: (9, 0) for sm_90, (9, 5) for gfx950. Ordered."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class PlatformInfo:
    """The facts that TokenSpeed asks of `current_platform()`. Subclass it to add its policies.

    Every name is a property. It answers on hardware that TokenSpeed refuses too: on a CPU each
    `is_*` is false.

    Args:
        platform: The device to describe. None follows the platform in force, at each read.
    """

    def __init__(self, platform: Platform | None = None) -> None:
        self._fixed = platform

    @property
    def vendor(self) -> str:
        """One of "nvidia", "amd" and "ascend", or for another device its kind, such as "cpu"."""
        kind = self._platform.kind
        return _VENDORS.get(kind, kind)

    @property
    def arch_version(self) -> ArchVersion:
        """The architecture, which is 9.1 on every Ascend. Raises RuntimeError if there is none."""
        arch = self._arch
        if arch is None:
            raise RuntimeError(
                f"the architecture of {self.device_name} is not known; ask is_nvidia or is_amd "
                "first, or name a GPU with use_platform"
            )
        return ArchVersion(arch[0], arch[1])

    @property
    def arch(self) -> str:
        """`arch_version` as text, such as "9.0"."""
        version = self.arch_version
        return f"{version.major}.{version.minor}"

    @property
    def device_name(self) -> str:
        """The product's name."""
        return self._platform.name

    @property
    def total_memory(self) -> int:
        """The device's memory in bytes."""
        known = self._platform.memory_bytes
        return self._ask_runtime("total_memory") if known is None else known

    @property
    def sm_count(self) -> int:
        """SMs, compute units or cube cores. Starts the runtime if that alone knows the number."""
        known = self._platform.multiprocessors
        if known is not None:
            return known
        return self._ask_runtime("cube_core_num" if self.is_npu else "multi_processor_count")

    @property
    def sm_features(self) -> frozenset[str]:
        """What the architecture can do, by TokenSpeed's names, such as "tensor_core:f8"."""
        if self.is_npu:
            return frozenset(_ASCEND_FEATURES)
        if self.is_cdna4 or self.is_cdna5:
            return frozenset(_CDNA_FEATURES)
        arch = self._arch_of("cuda")
        return frozenset([name for name, since in _NVIDIA_FEATURES_SINCE.items() if arch >= since])

    @property
    def is_nvidia(self) -> bool:
        """Whether this is an NVIDIA GPU."""
        return self._platform.is_cuda()

    @property
    def is_amd(self) -> bool:
        """Whether this is an AMD GPU."""
        return self._platform.is_hip()

    @property
    def is_npu(self) -> bool:
        """Whether this is an Ascend NPU."""
        return self._platform.is_npu()

    @property
    def is_ampere(self) -> bool:
        """Whether this is sm_8x, which takes in Ada."""
        return self._arch_of("cuda")[0] == 8

    @property
    def is_hopper(self) -> bool:
        """Whether this is sm_9x."""
        return self._arch_of("cuda")[0] == 9

    @property
    def is_blackwell(self) -> bool:
        """Whether this is sm_10x. The sm_12x parts do not count."""
        return self._arch_of("cuda")[0] == 10

    @property
    def is_ampere_plus(self) -> bool:
        """Whether this is sm_80 or higher."""
        return self._arch_of("cuda") >= (8, 0)

    @property
    def is_hopper_plus(self) -> bool:
        """Whether this is sm_90 or higher."""
        return self._arch_of("cuda") >= (9, 0)

    @property
    def is_blackwell_plus(self) -> bool:
        """Whether this is sm_100 or higher."""
        return self._arch_of("cuda") >= (10, 0)

    @property
    def is_cdna4(self) -> bool:
        """Whether this is gfx95x."""
        return self._arch_of("hip") == (9, 5)

    @property
    def is_cdna5(self) -> bool:
        """Whether this is gfx125x."""
        return self._arch_of("hip") == (12, 5)

    @property
    def is_cdna4_plus(self) -> bool:
        """Whether this is gfx95x, or gfx125x or higher. The Radeons between do not count."""
        return self.is_cdna4 or self.is_cdna5_plus

    @property
    def is_cdna5_plus(self) -> bool:
        """Whether this is gfx125x or higher."""
        return self._arch_of("hip") >= (12, 5)

    @property
    def _platform(self) -> Platform:
        return get_platform() if self._fixed is None else self._fixed

    @property
    def _arch(self) -> tuple[int, int] | None:
        return (9, 1) if self.is_npu else self._platform.arch

    def _arch_of(self, kind: str) -> tuple[int, int]:
        """(0, 0) for a device of another kind, or of unknown architecture."""
        platform = self._platform
        if platform.kind == kind and platform.arch is not None:
            return platform.arch
        return 0, 0

    def _ask_runtime(self, name: str) -> int:
        module = getattr(torch, "cuda" if self.is_amd else self._platform.kind)
        return int(getattr(module.get_device_properties(module.current_device()), name))


_CURRENT = PlatformInfo()


def current_platform() -> PlatformInfo:
    """The platform in force. The result follows `use_platform`, so a module may keep it."""
    return _CURRENT


@dataclass(frozen=True)
class CapabilityRequirement(Requirement):
    """A `Requirement` in TokenSpeed's terms, which `op.kernel(platform=...)` takes as it is.

    Args:
        min_arch_version: The lowest architecture that will do, whichever the vendor.
        max_arch_version: The highest.
        required_features: Names that must all be in `PlatformInfo.sm_features`.
        vendors: Some of "nvidia", "amd" and "ascend". None means any of the three.
        vendor_min_arch_versions: The lowest architecture for each of `vendors`, in place of
            `min_arch_version`.

    Raises:
        ValueError: The arguments contradict each other, or name an unknown vendor or feature.
            TokenSpeed's "runtime:" and "comms:" features are unknown; test those in `when=`.
    """

    # Requirement's own fields follow from the arguments.
    kinds: tuple[str, ...] = field(init=False, repr=False)
    min_arch: tuple[int, int] | None = field(init=False, repr=False)
    features: frozenset[str] = field(init=False, repr=False)
    max_arch: tuple[int, int] | None = field(init=False, repr=False)

    min_arch_version: ArchVersion | None = None
    max_arch_version: ArchVersion | None = None
    required_features: AbstractSet[str] = frozenset()
    vendors: AbstractSet[str] | None = None
    vendor_min_arch_versions: Mapping[str, ArchVersion] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        self._freeze_arguments()
        floors = self.vendor_min_arch_versions
        if floors and self.min_arch_version is not None:
            raise ValueError("min_arch_version and vendor_min_arch_versions conflict; keep one")
        if floors and floors.keys() != self.vendors:
            raise ValueError(
                f"the keys of vendor_min_arch_versions, {sorted(floors)}, must be the vendors, "
                f"{sorted(self.vendors or ())}"
            )
        vendors = self.vendors or _VENDORS.values()
        # With a floor for each vendor, `min_arch` is the one that every device must reach.
        lowest = min(floors.values(), default=self.min_arch_version)
        super().__init__(
            [kind for kind, vendor in _VENDORS.items() if vendor in vendors],
            checked_arch("min_arch_version", lowest),
            max_arch=checked_arch("max_arch_version", self.max_arch_version),
        )
        for kind in self.kinds:
            self._limits_for(kind)  # Raises if a vendor's floor is malformed or over the limit.

    def rejects(self, platform: Platform) -> str | None:
        """Why the platform does not meet this requirement, or None if it does."""
        if platform.kind not in self.kinds:
            return super().rejects(platform)
        info = PlatformInfo(platform)
        as_tokenspeed_sees_it = Platform(
            platform.kind, platform.name, arch=info._arch, features=info.sm_features
        )
        return self._limits_for(platform.kind).rejects(as_tokenspeed_sees_it)

    def satisfied_by(self, platform: PlatformInfo) -> bool:
        """Whether `platform`, as `current_platform()` gives it, meets this requirement."""
        return self.rejects(platform._platform) is None

    def __str__(self) -> str:
        return " or ".join(str(self._limits_for(kind)) for kind in self.kinds)

    def _limits_for(self, kind: str) -> Requirement:
        lowest = self.vendor_min_arch_versions.get(_VENDORS[kind], self.min_arch)
        return Requirement(kind, lowest, self.required_features, max_arch=self.max_arch)

    def _freeze_arguments(self) -> None:
        features = checked_features(self.required_features)
        for feature in sorted(features):
            if feature not in _FEATURES:
                raise unknown("feature", feature, _FEATURES)
        object.__setattr__(self, "required_features", features)
        if isinstance(self.vendors, str):
            raise ValueError(f"vendors must be a set of names, got {self.vendors!r}")
        if self.vendors is not None:
            object.__setattr__(self, "vendors", frozenset(self.vendors))
        for vendor in self.vendors or ():
            if vendor not in _VENDORS.values():
                raise unknown("vendor", vendor, _VENDORS.values())
        object.__setattr__(self, "vendor_min_arch_versions", dict(self.vendor_min_arch_versions))
