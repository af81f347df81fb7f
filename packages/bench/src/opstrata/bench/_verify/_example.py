"""A generator made from one example call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._verify._tensors import (
    Arguments,
    bits,
    copy_of,
    is_number_type,
    map_tensors,
    tensors_of,
)
from opstrata.signatures import InputGenerator


class ExampleInputs(InputGenerator):
    """Dimensions of one size change together, and new values are drawn from the example's own.

    Indices are only ever dropped, and what they might index never shrinks, so they stay valid.
    """

    def __init__(self, example: Arguments, device: torch.device, seed: int, *, reshuffle: bool):
        super().__init__("", "", torch.float32, {}, device=device, seed=seed)
        self._reshuffle = reshuffle
        self._example = map_tensors(lambda _, t: copy_of(t).to(device), example)
        tensors = tensors_of(self._example)
        self._keys: dict[tuple[str, int], str] = {}
        self.shape: dict[str, int] = {}
        first = next((t for t in tensors.values() if t.is_floating_point() and t.ndim), None)
        # A square example would otherwise hide a kernel that takes one size for the other.
        square = first is not None and first.ndim > 1 and len(first) in first.shape[1:]
        names: dict[tuple[int, bool], str] = {}
        for path, tensor in tensors.items():
            for dim, size in enumerate(tensor.shape):
                leads = dim == 0 and first is not None and tensor.ndim == first.ndim
                if size > 1 or (first is tensor and dim == 0):
                    spelled = f"{path.replace('[', '').replace(']', '')}_dim{dim}"
                    key = names.setdefault((size, square and leads), spelled)
                    self._keys[path, dim], self.shape[key] = key, size
        self._least: dict[str, int] = {}
        self._most: dict[str, int] = {}
        self._protect_indices(tensors, first)

    def _protect_indices(self, tensors: dict[str, Tensor], first: Tensor | None) -> None:
        structured = {path for path, tensor in tensors.items() if not _is_free(tensor)}
        indexed = any(
            not (t.is_floating_point() or t.dtype == torch.bool) for t in tensors.values()
        )
        for (path, dim), key in self._keys.items():
            if path in structured:
                self._most[key] = self.shape[key]
            is_rows = first is not None and dim == 0 and len(tensors[path]) == len(first)
            is_rows &= any(self._keys.get((other, 0)) == key for other in structured)
            is_width = dim == tensors[path].ndim - 1 and dim > 0 and path not in structured
            if (indexed and not (is_rows or is_width or tensors[path].ndim == 1)) or (
                path in structured and not is_rows
            ):
                self._least[key] = self.shape[key]

    def generate(self, **sizes: int) -> dict[str, Any]:
        for key, size in sizes.items():
            if not self._least.get(key, 0) <= size <= self._most.get(key, size):
                raise ValueError(f"{key} cannot be {size} while the example's indices stay valid")
        resize = {self.shape[key]: size for key, size in sizes.items()}
        made = map_tensors(lambda path, tensor: self._resized(path, tensor, sizes), self._example)
        # An integer that equals a size is taken to be that size.
        return {n: resize.get(v, v) if type(v) is int and v > 4 else v for n, v in made.items()}

    def _resized(self, path: str, tensor: Tensor, sizes: dict[str, int]) -> Tensor:
        shape = [
            sizes.get(self._keys.get((path, dim), ""), n) for dim, n in enumerate(tensor.shape)
        ]
        if not _is_free(tensor) or (shape == list(tensor.shape) and not self._reshuffle):
            return copy_of(tensor[tuple(map(slice, shape))])
        picks = torch.randint(tensor.numel(), shape, generator=self.rng, device=self.device)
        drawn = bits(tensor).flatten()[picks].view(tensor.dtype)
        if tensor.ndim == 2 and tensor.T.is_contiguous():
            return drawn.T.contiguous().T
        return drawn


def _is_free(tensor: Tensor) -> bool:
    """Whether its values may be rearranged: it is no index, and no cache with NaN in its gaps."""
    if tensor.dtype == torch.bool:
        return tensor.numel() > 0
    plain = is_number_type(tensor.dtype) and tensor.numel() > 0
    return plain and bool(tensor.float().isfinite().all())


class ReadyCalls(InputGenerator):
    """Calls that someone else makes, such as those of a workload."""

    def __init__(self, makers: Sequence[Callable[[], dict[str, Any]]], device: torch.device):
        super().__init__("", "", torch.float32, {}, device=device)
        self._makers = makers

    def generate(self, call: int) -> dict[str, Any]:
        return self._makers[call]()
