"""What the result of a kernel depends on besides its IR."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A GPU, a compiler and the options of one launch.

    Attributes:
        arch: Such as 90, or "gfx942".
        release: Triton's, such as (3, 9).
        warps: `num_warps`.
        fuses_multiply_add: `enable_fp_fusion`.
        flushes_in_libdevice: `enable_reflect_ftz`, which only NVIDIA has.
    """

    arch: int | str
    release: tuple[int, ...]
    warps: int
    fuses_multiply_add: bool
    flushes_in_libdevice: bool

    @property
    def is_amd(self) -> bool:
        return isinstance(self.arch, str)

    def is_nvidia_from(self, arch: int) -> bool:
        return isinstance(self.arch, int) and self.arch >= arch
