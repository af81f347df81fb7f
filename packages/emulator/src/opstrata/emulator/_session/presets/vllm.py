"""What vLLM needs in place of its compiled extensions."""

from opstrata.emulator._session.preset import Preset

preset = Preset(
    extensions=[
        "vllm._C_stable_libtorch",
        "vllm.vllm_flash_attn._vllm_fa2_C",
        "torch.ops._moe_C",
        "torch.ops._C.cutlass_scaled_mm_supports_fp8=False",
        "torch.ops._C.cutlass_scaled_mm_supports_block_fp8=False",
        "torch.ops._C.cutlass_scaled_mm_supports_fp4=False",
        "torch.ops._C.cutlass_group_gemm_supported=False",
    ],
)
