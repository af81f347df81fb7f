"""What the input generators share: real models' sizes, dtypes by role, and Liger's kernels."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from opstrata.platforms import get_platform
from opstrata.signatures import (
    InputGenerator,
    set_benchmark_shapes,
    set_input_generator,
    set_standard_shapes,
)

Arguments = Mapping[str, Any]

_KEYS = ("hidden", "intermediate", "query_heads", "kv_heads", "head_size", "vocab")
_MODELS = {
    "Llama-3.1-8B": (4096, 14336, 32, 8, 128, 128256),
    "SmolLM2-135M": (576, 1536, 9, 3, 64, 49152),
    "Qwen2.5-7B": (3584, 18944, 28, 4, 128, 152064),
    "Llama-3.1-70B": (8192, 28672, 64, 8, 128, 128256),
}
DECODE = (1, 64, 256)
DECODE_AND_PREFILL = (1, 64, 512, 4096, 16384)


def real_shapes(*keys: str, tokens: Sequence[int] = DECODE_AND_PREFILL) -> list[dict[str, int]]:
    """These sizes of each model at each token count, without repeats."""
    sizes = dict.fromkeys(
        tuple(model[_KEYS.index(key)] for key in keys) for model in _MODELS.values()
    )
    return [{"tokens": n, **dict(zip(keys, own, strict=True))} for own in sizes for n in tokens]


def register_inputs(
    name: str,
    generator: type[InputGenerator],
    *,
    standard: Iterable[Arguments],
    benchmark: Iterable[Arguments],
) -> None:
    set_input_generator("opstrata", name, generator)
    set_standard_shapes("opstrata", name, standard)
    set_benchmark_shapes("opstrata", name, benchmark)


def nbytes(*tensors: Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class Inputs(InputGenerator):
    def dtype_of(self, role: str, default: torch.dtype | None = None) -> torch.dtype:
        """The format signature's dtype for this argument, else `default`, else the generator's."""
        if self.format_signature is not None and role in self.format_signature:
            return self.format_signature[role].storage_dtype
        return default or self.dtype

    def fp8_of(self, role: str) -> torch.dtype:
        """The format signature's dtype for this argument, or else the platform's own fp8."""
        return self.dtype_of(role, get_platform(self.device).fp8_dtype)

    def scale(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=self.device)

    def normal(self, role: str, *size: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        values = self.randn(*size, dtype=torch.float32)
        return values.mul_(std).add_(mean).to(self.dtype_of(role))

    def integers(self, high: int, *size: int) -> Tensor:
        return torch.randint(high, size, generator=self.rng, device=self.device)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, generator=self.rng, device=self.device)

    def scatter(self, indices: Tensor, size: int) -> None:
        """Fill `indices` with values below `size` in random order, distinct as far as they go."""
        count = indices.numel()
        indices.copy_((self.permutation(max(count, size))[:count] % max(size, 1)).view_as(indices))

    def liger(self, module: str, name: str) -> Any:
        """`apply` of one of Liger's autograd functions, or None if it cannot run here."""
        if get_platform(self.device).is_cpu() or find_spec("liger_kernel") is None:
            return None
        try:
            return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply
        except (ModuleNotFoundError, AttributeError):  # A release from before that kernel.
            return None
