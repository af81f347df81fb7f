"""What interpreting and compiling report. Importing this needs no Triton."""

from dataclasses import dataclass

TARGETS = {"sm_80": "a100", "sm_90": "h100", "sm_100": "b200", "gfx942": "mi300x"}
TF32 = "tl.dot on float32 ran exactly here, and uses tf32 on a GPU unless input_precision='ieee'"
UNDEFINED = "a masked tl.load without other= leaves its lanes undefined"


class KernelFault(Exception):
    """What would be undefined, or refused, on a GPU. `kind` is a few words that classify it."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind, self.detail, self.place = kind, detail, ""

    def __str__(self) -> str:
        return f"{self.detail}{self.place}"


class OverBudget(BaseException):
    """The work would take too long. Not an Exception, so that no launcher swallows it."""


@dataclass(frozen=True)
class Launch:
    """One Triton function, as it was built for one call."""

    name: str
    grid: tuple[int, ...]
    warps: int
    registers: int  # For each thread; on AMD, vector registers.
    spill_bytes: int
    shared_bytes: int
    loads: dict[int, int]  # How many global load instructions have each width in bits.
    tensor_cores: tuple[str, ...]  # Of "mma", "wgmma", "tcgen05.mma" and "mfma".
    over_limit: str | None
    binary: str  # A hash, which two launches share if neither recompiled.

    @property
    def load_bits(self) -> int:
        """The width of the loads that carry the most bytes, or 0 if there are none."""
        return max(self.loads, key=lambda bits: bits * self.loads[bits], default=0)
