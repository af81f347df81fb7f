"""Where CUDA computes half precision in float32, and the CPU rounds on the way or is slow."""

from opstrata.emulator._torch.ops.rules import HALVES, give_trait, widen

widen(
    HALVES,
    """mm.default mm.out addmm.default addmm.out addmm_ bmm.default bmm.out baddbmm.default
    baddbmm.out baddbmm_ addbmm addbmm_ addmv addmv_ convolution.default
    convolution_backward.default""",
)
give_trait("product", "mm.default mm.out addmm.default addmm.out")

_SUMS = "add.Tensor add.out add_.Tensor sub.Tensor sub.out sub_.Tensor"
widen(HALVES, _SUMS)
give_trait("scaled_sum", _SUMS)
