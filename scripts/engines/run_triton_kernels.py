"""Hold OpenAI's `triton_kernels`, which vLLM's wheel holds, to their own torch references.

python -m opstrata.emulator scripts/engines/run_triton_kernels.py
"""

import importlib.util
import sys
from pathlib import Path

import torch

_VLLM = importlib.util.find_spec("vllm")
assert _VLLM is not None
assert _VLLM.origin is not None
sys.path.append(str(Path(_VLLM.origin).with_name("third_party")))

from triton_kernels.matmul_ogs import PrecisionConfig, matmul_ogs, matmul_ogs_torch  # noqa: E402
from triton_kernels.numerics_details.mxfp import downcast_to_mxfp, upcast_from_mxfp  # noqa: E402
from triton_kernels.routing import routing, routing_torch  # noqa: E402
from triton_kernels.testing import assert_close, assert_equal  # noqa: E402

_WIDTH = 256


def check_routing(logits: torch.Tensor, chosen: int) -> None:
    (data, gather, scatter), expected = routing(logits, chosen), routing_torch(logits, chosen)
    assert_close(expected[0].gate_scal, data.gate_scal, 2e-2, 4e-3, verbose=False)
    assert_equal(expected[0].expt_hist, data.expt_hist)
    assert_equal(expected[1].src_indx, gather.src_indx)
    assert_equal(expected[2].src_indx, scatter.src_indx)
    for block, blocks in expected[0].expt_data.block_pid_map.items():
        assert_equal(blocks, data.expt_data.block_pid_map[block])


def check_experts(logits: torch.Tensor, chosen: int, is_fp4: bool) -> None:
    """A product that gathers its rows by expert, and then one that scatters them back."""
    tokens, experts = logits.shape
    data, gather, scatter = routing(logits, chosen)
    x = torch.randn(tokens, _WIDTH, device="cuda", dtype=torch.bfloat16)
    weights = torch.randn(experts, _WIDTH, _WIDTH, device="cuda", dtype=torch.bfloat16) / 16
    bias, stored, precision = torch.randn(experts, _WIDTH, device="cuda"), weights, None
    if is_fp4:
        stored, scales = downcast_to_mxfp(weights, torch.uint8, axis=1)
        weights = upcast_from_mxfp(stored, scales, torch.bfloat16, axis=1)
        precision = PrecisionConfig(weight_scale=scales)
    for indices in ({"gather_indx": gather}, {"scatter_indx": scatter, "gammas": data.gate_scal}):
        expected = matmul_ogs_torch(x, weights, bias, data, **indices)
        x = matmul_ogs(x, stored, bias, data, **indices, precision_config=precision)
        assert_close(expected, x, verbose=False)


def main() -> None:
    torch.manual_seed(0)
    for tokens, experts, chosen in ((5, 8, 2), (77, 32, 4), (300, 8, 2)):
        logits = torch.randn(tokens, experts, device="cuda", dtype=torch.float16)
        check_routing(logits, chosen)
        for is_fp4 in (False, True):
            check_experts(logits, chosen, is_fp4)
        print(f"{tokens} tokens, {chosen} of {experts} experts: right", flush=True)


if __name__ == "__main__":
    main()
