"""The ops that make, view or move memory, and those that take tensors from the host."""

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
use_kernel("host", "copy_.default convolution.default convolution_backward.default")

give_trait("copy", "copy_.default")
give_trait("fill", "fill_.Scalar zero_")
give_trait("indexing", "index.Tensor index.Tensor_out _index_put_impl_")
give_trait("host_tensors", "copy_.default _ctc_loss _ctc_loss_backward")
