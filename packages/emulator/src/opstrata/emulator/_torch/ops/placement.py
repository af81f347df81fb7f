"""The ops that make, view or move memory, and those that take tensors from the host."""

import torch

from opstrata.emulator._torch.ops.rules import give_trait, use_kernel

use_kernel("allocate", "empty.memory_format empty_strided.default")
use_kernel("drop_storage", "set_.default")
use_kernel("record_stream", "record_stream")
use_kernel("choose_attention", "_fused_sdp_choice")
use_kernel(
    "direct",
    """is_set_to resize_ set_.source_Storage set_.source_Storage_storage_offset
    set_.source_Tensor""",
)
# These are composites that pick a kernel by the device, below the dispatcher.
use_kernel(
    "host", "copy_.default convolution.default _convolution.default convolution_backward.default"
)
use_kernel("host", "ldexp.Tensor ldexp.out ldexp_.default")
use_kernel("foreach", " ".join(name for name in dir(torch) if name.startswith("_foreach_")))

give_trait("copy", "copy_.default")
give_trait("fill", "fill_.Scalar zero_")
give_trait("indexing", "index.Tensor index.Tensor_out _index_put_impl_")
give_trait("picks_slices", "index_select.default index_select.out index_reduce_")
give_trait("picks_slices", "index_add_ index_copy_.default index_fill_.int_Scalar")
give_trait("picks_slices", "index_fill_.int_Tensor")
give_trait("picks_elements", "gather.default gather.out scatter_ scatter_add_ scatter_reduce_")
give_trait("atomic", "index_add_ scatter_add_")
give_trait("reads_value", "masked_fill_.Tensor index_fill_.int_Tensor")
give_trait("host_tensors", "copy_.default _use_cudnn_ctc_loss _use_miopen_ctc_loss")
give_trait("host_tensors", "_ctc_loss _ctc_loss_backward")

# torch does not check the devices of these ops' arguments, or of their keyword arguments. Their
# kernels take a tensor of no dimensions from the host as a number.
give_trait(
    "host_numbers",
    """add add_ sub sub_ rsub mul mul_ div div_ floor_divide floor_divide_ fmod fmod_ remainder
    remainder_ pow pow_ addcdiv addcdiv_ addcmul addcmul_ lerp lerp_ atan2 atan2_ copysign copysign_
    heaviside heaviside_ hypot hypot_ xlogy xlogy_ ldexp ldexp_
    eq eq_ ne ne_ ge ge_ gt gt_ le le_ lt lt_ maximum minimum fmax fmin clamp clamp_ clamp_max
    clamp_max_ clamp_min clamp_min_ logical_and logical_or logical_xor
    bitwise_and bitwise_and_ bitwise_or bitwise_or_ bitwise_xor bitwise_xor_ bitwise_left_shift
    bitwise_left_shift_ bitwise_right_shift bitwise_right_shift_ __lshift__ __ilshift__ __rshift__
    __irshift__
    where fill_ masked_fill_ index_fill_ _index_put_impl_ bernoulli_ binomial
    binary_cross_entropy mse_loss smooth_l1_loss
    _fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_
    _flash_attention_backward _efficient_attention_backward
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
    special_xlog1py special_zeta special_hermite_polynomial_h special_hermite_polynomial_he
    special_laguerre_polynomial_l special_legendre_polynomial_p""",
)
for _kind in "tuvw":
    give_trait("host_numbers", f"special_chebyshev_polynomial_{_kind}")
    give_trait("host_numbers", f"special_shifted_chebyshev_polynomial_{_kind}")
