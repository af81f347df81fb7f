"""Where CUDA computes half precision in float32, and the CPU rounds on the way or is slow."""

from opstrata.emulator._torch.ops.rules import HALVES, give_trait, widen

widen(
    HALVES,
    """mm.default mm.out addmm.default addmm.out addmm_ bmm.default bmm.out baddbmm.default
    baddbmm.out baddbmm_ addbmm addbmm_ addmv addmv_ convolution.default
    _convolution.default _addmm_activation convolution_backward.default""",
)
give_trait("product", "mm.default mm.out addmm.default addmm.out")

_SUMS = "add.Tensor add.out add_.Tensor sub.Tensor sub.out sub_.Tensor rsub.Tensor"
widen(HALVES, _SUMS)
give_trait("scaled_sum", _SUMS)

widen(
    HALVES,
    """rsqrt rsqrt_ logit logit_ polygamma special_entr special_i0e xlogy xlogy_ special_xlog1py
    prod nll_loss_forward nll_loss2d_forward embedding_dense_backward.default
    native_group_norm_backward.default""",
)
widen(
    HALVES,
    """_adaptive_avg_pool3d.default adaptive_avg_pool3d.out _adaptive_avg_pool3d_backward.default
    grid_sampler_2d.default grid_sampler_2d_backward.default grid_sampler_3d.default
    grid_sampler_3d_backward.default""",
)
for _mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d"):
    widen(HALVES, f"upsample_{_mode}.default upsample_{_mode}.out upsample_{_mode}_backward")
