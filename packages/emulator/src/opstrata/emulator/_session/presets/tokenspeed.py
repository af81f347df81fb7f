"""What TokenSpeed's kernel library needs in place of its compiled extensions.

It has a Triton kernel for most ops, so the preset has those chosen and needs no body in torch.
"""

from typing import Any

from torch import Tensor

from opstrata.emulator._session.preset import Preset

_LIBRARIES = """deep_ep deep_gemm fast_hadamard_transform flash_attn_interface flash_kda flash_mla
    flashinfer tokenspeed_kernel.thirdparty trtllm_kernel"""
# Its own wrappers of those that call or inspect them while they are imported.
_WRAPPERS = """attention.dsa._cute_dsl attention.dsa.deep_gemm attention.dsa.flashinfer
    attention.dsv4.cuda attention.mha.flashinfer gemm.cute_dsl layernorm.flashinfer moe.cuda
    quantization.flashinfer sampling.cute_dsl"""
_SOLUTIONS_THAT_RUN = ("composite", "reference", "torch", "triton")

preset = Preset(
    extensions=[
        *_LIBRARIES.split(),
        *(f"tokenspeed_kernel.ops.{name}" for name in _WRAPPERS.split()),
    ],
    # It gathers its candidates in a buffer, and other warps load them with no barrier between.
    allow=["missing_barrier:_top_k_top_p_qrita_gumbel_kernel"],
)


@preset.after_import("tokenspeed_kernel.registry")
def _register_only_what_runs(registry: Any) -> None:
    register = registry.KernelRegistry.register

    def register_if_it_runs(self: Any, spec: Any, function: Any) -> None:
        if spec.solution in _SOLUTIONS_THAT_RUN:
            register(self, spec, function)

    registry.KernelRegistry.register = register_if_it_runs


# These two ops call FlashInfer on any NVIDIA GPU, without asking the registry.


@preset.after_import("tokenspeed_kernel.ops.activation")
def _activate_in_triton(activation: Any) -> None:
    activation.flashinfer_silu_and_mul = activation.error_fn  # Its mark of a missing kernel.


@preset.after_import("tokenspeed_kernel.ops.layernorm")
def _normalise_in_triton(layernorm: Any) -> None:
    rmsnorm = layernorm.triton.rmsnorm

    def add_and_normalise_in_place(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
        normalised, total = rmsnorm(x, weight, eps, residual=residual)
        x.copy_(normalised)
        residual.copy_(total)

    layernorm._rmsnorm = rmsnorm
    layernorm._fused_add_rmsnorm = add_and_normalise_in_place
