"""What vLLM needs in place of its compiled extensions.

The bodies serve dense models and mixtures of experts. They read no value on the host, so that a
CUDA graph can capture them.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._runtime.session import unsupported
from opstrata.emulator._session.preset import Preset
from opstrata.emulator._session.presetting.parts import (
    ACTIVATIONS,
    align_to_blocks,
    can_import,
    weak_ref_tensor,
)
from opstrata.emulator._torch.runtime import view_on_gpu

# These import vision models whatever is served, and those import torchvision.
_VISION_WARMUPS = ("minimax_m3_msa_warmup", "qwen_vl_triton_warmup", "step5_dsa_warmup")
_ESTIMATES_GRAPHS = "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"
_A_DAY = str(24 * 3600)
_LARGEST_GRAPH = 32  # In tokens.
_ATTENTION_IN_TRITON = ("TRITON_ATTN", "TRITON_MLA", "FLEX_ATTENTION", "TURBOQUANT")

preset = Preset(
    extensions=[
        "vllm._C_stable_libtorch",
        "vllm._moe_C_stable_libtorch",
        "vllm.vllm_flash_attn._vllm_fa2_C",
        "torch.ops._moe_C",
        "torch.ops._C.cutlass_scaled_mm_supports_fp8=False",
        "torch.ops._C.cutlass_scaled_mm_supports_block_fp8=False",
        "torch.ops._C.cutlass_scaled_mm_supports_fp4=False",
        "torch.ops._C.cutlass_group_gemm_supported=False",
        *(
            f"vllm.model_executor.warmup.{name}.{name}=None"
            for name in _VISION_WARMUPS
            if not can_import("torchvision")
        ),
    ],
    absent=["deep_gemm", "flashinfer", "vllm.cumem_allocator", "vllm.third_party.deep_gemm"],
    caches=["VLLM_CACHE_ROOT"],
    environment={
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_ENGINE_READY_TIMEOUT_S": _A_DAY,
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": _A_DAY,
        _ESTIMATES_GRAPHS: "0",
    },
    # It stores a pivot, and other warps load it with no barrier between.
    allow=["missing_barrier:_topk_topp_kernel"],
)


@preset.after_import("vllm.platforms.cuda")
def _choose_attention_in_triton(cuda: Any) -> None:
    every = cuda._get_backend_priorities

    def in_triton(*args: Any, **kwargs: Any) -> list[Any]:
        return [each for each in every(*args, **kwargs) if each.name in _ATTENTION_IN_TRITON]

    cuda._get_backend_priorities = in_triton


@preset.after_import("vllm.v1.worker.gpu.model_runner")
@preset.after_import("vllm.v1.worker.gpu_model_runner")
def _capture_graphs_once(runners: Any) -> None:
    """vLLM first captures them to estimate their memory, even if told not to use the estimate."""
    if os.environ[_ESTIMATES_GRAPHS] == "0":
        runners.GPUModelRunner.profile_cudagraph_memory = lambda runner: 0


@preset.after_import("vllm.config.vllm")
def _capture_small_graphs_by_default(configs: Any) -> None:
    """The model is warmed up at each size, and vLLM's own 51 sizes, up to 512, take minutes."""
    set_sizes = configs.VllmConfig._set_cudagraph_sizes

    def set_small_sizes(config: Any) -> None:
        chosen = config.compilation_config
        if chosen.max_cudagraph_capture_size is None and chosen.cudagraph_capture_sizes is None:
            if 2 * config.scheduler_config.max_num_seqs > _LARGEST_GRAPH:
                chosen.max_cudagraph_capture_size = _LARGEST_GRAPH
        set_sizes(config)

    configs.VllmConfig._set_cudagraph_sizes = set_small_sizes


def _require_unset(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise unsupported(f"the vllm preset's {op} does not take {name}")


# Memory.


@preset.op("_C", "(Tensor host) -> Tensor", key="CPU")
def get_cuda_view_from_cpu_tensor(host: Tensor) -> Tensor:
    return view_on_gpu(host if host.is_pinned() else host.pin_memory())


preset.op("_C", "(Tensor x) -> Tensor")(weak_ref_tensor)


# A dense model.


@preset.op("_C", "(Tensor! result, Tensor input, Tensor? weight, float epsilon) -> ()")
def rms_norm(result: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    wide = input.float()
    result.copy_(wide * wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_())
    if weight is not None:
        result.mul_(weight)


@preset.op("_C", "(Tensor! input, Tensor! residual, Tensor? weight, float epsilon) -> ()")
def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    rms_norm(input, residual.add_(input), weight, epsilon)


def _gated(activation: Callable[[Tensor], Tensor], result: Tensor, input: Tensor) -> None:
    gate, up = input.chunk(2, dim=-1)
    torch.mul(activation(gate), up, out=result.view(up.shape))


for _name, _activation in ACTIVATIONS.items():
    _register = preset.op("_C", f"{_name}_and_mul(Tensor! result, Tensor input) -> ()")
    _register(functools.partial(_gated, _activation))


@preset.op(
    "_C",
    "(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox, int rope_dim_offset=0, bool inverse=False) -> ()",
)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    cos, sin = cos_sin_cache[positions].unsqueeze(-2).float().chunk(2, dim=-1)
    sin = -sin if inverse else sin
    for tensor in (query, key):
        if tensor is None:
            continue
        heads = tensor.view(*positions.shape, -1, head_size)
        rotated = heads.narrow(-1, rope_dim_offset, cos_sin_cache.shape[-1])
        real, imaginary = rotated.chunk(2, dim=-1) if is_neox else _pairs(rotated)
        new_real = real * cos - imaginary * sin
        imaginary.copy_(imaginary * cos + real * sin)
        real.copy_(new_real)


def _pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[..., 0::2], x[..., 1::2]


@preset.op(
    "_C",
    "(Tensor! out, Tensor ids, Tensor weight, int start, int end, int padding, int added_start, "
    "int added_end) -> ()",
)
def vocab_parallel_embedding(
    out: Tensor,
    ids: Tensor,
    weight: Tensor,
    start: int,
    end: int,
    padding: int,
    added_start: int,
    added_end: int,
) -> None:
    """The shard holds its own rows, then padding, and then the added vocabulary's."""
    is_own, is_added = (ids >= start) & (ids < end), (ids >= added_start) & (ids < added_end)
    rows = is_own * (ids - start) + is_added * (ids - added_start + end - start + padding)
    out.copy_(torch.where((is_own | is_added).unsqueeze(-1), weight[rows], 0))


@preset.op("_C", "(Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None) -> ()")
def static_scaled_fp8_quant(
    result: Tensor, input: Tensor, scale: Tensor, group_shape: list[int] | None = None
) -> None:
    _require_unset("static_scaled_fp8_quant", a_scale_for_each_group=scale.numel() > 1)
    largest = torch.finfo(result.dtype).max
    result.copy_((input.float() / scale.reshape(())).clamp_(-largest, largest))


@preset.op("_C", "(Tensor! logits, Tensor in_prompt, Tensor in_output, Tensor penalties) -> ()")
def apply_repetition_penalties_(
    logits: Tensor, in_prompt: Tensor, in_output: Tensor, penalties: Tensor
) -> None:
    factors = torch.where(in_prompt | in_output, penalties.unsqueeze(1), 1.0)
    logits.copy_(torch.where(logits > 0, logits / factors, logits * factors))


# A mixture of experts. An expert of -1 marks a token that is padding.


@preset.op(
    "_moe_C",
    "(Tensor! weights, Tensor! experts, Tensor! sources, Tensor logits, bool renormalize, "
    "Tensor? bias, Tensor? is_padding) -> ()",
)
def topk_softmax(
    weights: Tensor,
    experts: Tensor,
    sources: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    is_padding: Tensor | None,
) -> None:
    tokens, count = experts.shape
    scores = logits.softmax(-1, dtype=torch.float32)
    chosen = (scores if bias is None else scores + bias).topk(count).indices
    torch.gather(scores, 1, chosen, out=weights)
    if renormalize:
        weights.div_(weights.sum(-1, keepdim=True))
    if is_padding is not None:
        chosen.masked_fill_(is_padding[:tokens].unsqueeze(1), -1)
    experts.copy_(chosen)
    sources.copy_(torch.arange(tokens * count, device=sources.device).view(count, tokens).T)


@preset.op(
    "_moe_C",
    "(Tensor chosen, int expert_count, int block, Tensor! slots, Tensor! block_experts, "
    "Tensor! slots_used, Tensor? expert_map, Tensor!? scatter_idx) -> ()",
)
def moe_align_block_size(
    chosen: Tensor,
    expert_count: int,
    block: int,
    slots: Tensor,
    block_experts: Tensor,
    slots_used: Tensor,
    expert_map: Tensor | None,
    scatter_idx: Tensor | None,
) -> None:
    _require_unset("moe_align_block_size", expert_map=expert_map, scatter_idx=scatter_idx)
    align_to_blocks(chosen, range(expert_count), block, slots, block_experts, slots_used)


@preset.op("_moe_C", "(Tensor input, Tensor! output, Tensor? chosen, Tensor? expert_map) -> ()")
def moe_sum(
    input: Tensor, output: Tensor, chosen: Tensor | None, expert_map: Tensor | None
) -> None:
    _require_unset("moe_sum", expert_map=expert_map)
    if chosen is not None:
        input = torch.where(chosen.unsqueeze(-1) >= 0, input, 0)
    output.copy_(input.sum(1, dtype=torch.float32))
