"""What SGLang needs in place of its compiled extensions.

Norms, activations and rotary embeddings take SGLang's own torch forms. Attention, routing and the
experts run its Triton kernels. The bodies read no value on the host, so that a CUDA graph can
capture them.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._runtime.session import unsupported
from opstrata.emulator._session.preset import Preset
from opstrata.emulator._session.presetting.parts import (
    ACTIVATIONS,
    align_to_blocks,
    can_import,
    weak_ref_tensor,
)

_LACKS_TORCHVISION = not can_import("torchvision")
_GRAPHS = "sglang.srt.model_executor.runner_backend_utils"

preset = Preset(
    extensions=[
        "sgl_kernel",
        # It is written in CuTe, and every Llama imports it.
        "sglang.kernels.ops.gemm.cutedsl_dual_gemm.can_use_dual_gemm=False",
        # SGLang imports it whatever is served.
        *(["torchvision"] if _LACKS_TORCHVISION else []),
    ],
    absent=["vllm"],  # SGLang would borrow its compiled ops.
    environment={"SGLANG_FORCE_FUSED_OP_BACKEND": "torch", "SGLANG_IS_FLASHINFER_AVAILABLE": "0"},
    caches=["SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR"],
)


# What SGLang finds, and what it chooses.


@preset.after_import("transformers.utils.import_utils")
def _hide_torchvisions_stand_in(probes: Any) -> None:
    look_for = probes._is_package_available

    def is_package_available(name: str, return_version: bool = False) -> Any:
        if name == "torchvision" and _LACKS_TORCHVISION:
            return False, "N/A"
        return look_for(name, return_version)

    probes._is_package_available = is_package_available


@preset.after_import("sglang.kernels.jit.utils.compile.loader")
def _build_no_cuda(loader: Any) -> None:
    def load_jit(name: str, *args: Any, **kwargs: Any) -> NoReturn:
        # It is not recorded: SGLang catches it where it has a form in torch to fall back on.
        raise Unsupported(f"SGLang's {name} kernel is written in CUDA")

    loader.load_jit = load_jit


@preset.after_import("sglang.srt.arg_groups.model_override_base")
def _attend_in_triton_by_default(defaults: Any) -> None:
    defaults.get_default_attn_backend = lambda *args, **kwargs: "triton"


@preset.after_import("sglang.srt.layers.moe.topk")
def _route_in_triton(topk: Any) -> None:
    topk.TopK.forward_native = topk.TopK.forward_cuda


@preset.after_import("sglang.srt.layers.quantization.unquant")
def _run_experts_in_triton(unquantized: Any) -> None:
    experts = unquantized.UnquantizedFusedMoEMethod
    experts.forward_native = experts.forward_cuda


@preset.after_import(f"{_GRAPHS}.breakable_cuda_graph.breakable_cuda_graph")
def _ask_torch_about_captures(graphs: Any) -> None:
    """SGLang asks the driver, through cuda-python."""

    def is_stream_capturing(stream: torch.cuda.Stream) -> bool:
        with torch.cuda.stream(stream):
            return torch.cuda.is_current_stream_capturing()

    graphs._is_stream_capturing = is_stream_capturing


# Where the bodies go. SGLang calls its compiled code as Python functions, and not as torch's ops.


@preset.after_import("sgl_kernel")
def _fill_sgl_kernel(sgl_kernel: Any) -> None:
    sgl_kernel.moe_align_block_size = moe_align_block_size
    sgl_kernel.moe_sum_reduce = moe_sum_reduce
    sgl_kernel.weak_ref_tensor = weak_ref_tensor


@preset.after_import("sgl_kernel.utils")
def _fill_sgl_kernel_utils(utils: Any) -> None:
    utils.is_arch_support_pdl = lambda: torch.cuda.get_device_capability() >= (9, 0)


@preset.after_import("sglang.kernels.ops.activation.activation")
def _fill_activation(activation: Any) -> None:
    activation.run_activation = run_activation


# The bodies.


def run_activation(
    name: str,
    input: Tensor,
    out: Tensor | None,
    expert_ids: Tensor | None = None,
    *filter_args: Any,
    **filter_options: Any,
) -> Tensor:
    """The activation of each row's first half, times its second. `expert_ids` would skip rows."""
    if expert_ids is not None or name not in ACTIVATIONS:
        raise unsupported(f"the sglang preset has only {', '.join(ACTIVATIONS)}, on every row")
    gate, up = input.float().chunk(2, dim=-1)
    result = ACTIVATIONS[name](gate) * up
    if out is None:
        return result.to(input.dtype)
    return out.copy_(result.view(out.shape))


def moe_align_block_size(
    chosen: Tensor,
    bucket_count: int,
    block: int,
    slots: Tensor,
    block_experts: Tensor,
    slots_used: Tensor,
    scratch: Tensor,
    pad_slots: bool = False,
    ignore_invalid_expert: bool = False,
) -> None:
    """The first bucket is for expert -1, which marks a choice that is to be skipped."""
    if ignore_invalid_expert:
        raise unsupported("the sglang preset's moe_align_block_size has no ignore_invalid_expert")
    align_to_blocks(chosen, range(-1, bucket_count - 1), block, slots, block_experts, slots_used)


def moe_sum_reduce(input: Tensor, output: Tensor, routed_scaling_factor: float) -> None:
    output.copy_(input.sum(1, dtype=torch.float32) * routed_scaling_factor)
