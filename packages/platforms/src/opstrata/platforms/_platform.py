"""The facts about one device."""

from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from dataclasses import KW_ONLY, dataclass

import torch

from opstrata.platforms._spelling import unknown

DISPATCH_KEYS = {
    "cuda": "CUDA",
    "hip": "CUDA",  # ROCm builds of torch present AMD GPUs as "cuda".
    "xpu": "XPU",
    "npu": "PrivateUse1",
    "musa": "PrivateUse1",
    "tpu": "XLA",
    "mps": "MPS",
    "cpu": "CPU",
    "oot": "PrivateUse1",
}
KINDS = tuple(DISPATCH_KEYS)


@dataclass(frozen=True)
class Platform:
    """Frozen facts about a device. A fact that is not known is None.

    Attributes:
        kind: Such as "cuda", "hip" or "cpu". An unknown one raises ValueError.
        name: The product's. By default the kind.
        arch: (major, minor) as `torch.cuda.get_device_capability` gives it: (9, 0) for sm_90, and
            (9, 4) for gfx942.
        features: Names such as "bf16", "fp8" and "tma".
        memory_bytes: The size of its memory.
        multiprocessors: How many SMs or compute units it has.
        l2_bytes: The size of its L2 cache.
        dispatch_key: torch's, such as "CUDA". By default the kind's.
        fp8_dtype: The kind of e4m3 that its hardware has.
    """

    kind: str
    name: str = ""
    _: KW_ONLY
    arch: tuple[int, int] | None = None
    features: AbstractSet[str] = frozenset()
    memory_bytes: int | None = None
    multiprocessors: int | None = None
    l2_bytes: int | None = None
    dispatch_key: str = ""
    fp8_dtype: torch.dtype = torch.float8_e4m3fn

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("platform kind", self.kind, KINDS)
        object.__setattr__(self, "name", self.name or self.kind)
        object.__setattr__(self, "arch", checked_arch("arch", self.arch))
        object.__setattr__(self, "features", checked_features(self.features))
        object.__setattr__(self, "dispatch_key", self.dispatch_key or DISPATCH_KEYS[self.kind])

    def __str__(self) -> str:
        facts = [] if self.name == self.kind else [self.kind]
        if self.arch is not None:
            facts.append(arch_name(self.kind, self.arch))
        if self.memory_bytes is not None:
            facts.append(f"{self.memory_bytes / 2**30:.0f} GiB")
        return f"{self.name} ({', '.join(facts)})" if facts else self.name

    def is_cuda(self) -> bool:
        """Whether this is an NVIDIA GPU. False on ROCm, although torch calls its devices cuda."""
        return self.kind == "cuda"

    def is_hip(self) -> bool:
        """Whether this is an AMD GPU."""
        return self.kind == "hip"

    def is_xpu(self) -> bool:
        """Whether this is an Intel GPU."""
        return self.kind == "xpu"

    def is_npu(self) -> bool:
        """Whether this is an Ascend NPU."""
        return self.kind == "npu"

    def is_musa(self) -> bool:
        """Whether this is a Moore Threads GPU."""
        return self.kind == "musa"

    def is_tpu(self) -> bool:
        """Whether this is a Google TPU."""
        return self.kind == "tpu"

    def is_mps(self) -> bool:
        """Whether this is an Apple GPU."""
        return self.kind == "mps"

    def is_cpu(self) -> bool:
        """Whether this is a CPU."""
        return self.kind == "cpu"

    def is_oot(self) -> bool:
        """Whether this is an out-of-tree device, of none of the other kinds."""
        return self.kind == "oot"


def arch_name(kind: str, arch: tuple[int, int]) -> str:
    major, minor = arch
    vendor_names = {"cuda": f"sm_{major}{minor}", "hip": f"gfx{major}{minor}x"}
    return vendor_names.get(kind, f"arch {major}.{minor}")


def checked_arch(argument: str, arch: object) -> tuple[int, int] | None:
    if arch is None:
        return None
    if isinstance(arch, tuple | list) and [type(part) for part in arch] == [int, int]:
        return arch[0], arch[1]
    raise ValueError(f"{argument} must be (major, minor), such as (9, 0), got {arch!r}")


def checked_features(features: Iterable[str]) -> frozenset[str]:
    if isinstance(features, Iterable) and not isinstance(features, str):
        names = frozenset(features)
        if all(isinstance(name, str) for name in names):
            return names
    raise ValueError(f"features must be a set of names, such as {{'fp8'}}, got {features!r}")
