"""What TokenSpeed needs in place of its compiled extensions."""

from opstrata.emulator._session.preset import Preset

preset = Preset(
    extensions=[
        "deep_ep",
        "deep_gemm",
        "flash_mla",
        "flashinfer",
        "tokenspeed_cutedsl_kda",
        "tokenspeed_mla",
        "trtllm_kernel",
        "tvm_ffi",
    ],
)
