"""Recognise an RMS norm, and compute it with `rms_norm`."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opstrata.kernels._norm import rms_norm
from opstrata.kernels._transformers._probing import (
    agrees,
    call_forward,
    random_tensors,
    stand_in,
    trace,
)
from opstrata.kernels._transformers._replacement import (
    DTYPES,
    Forward,
    NotReplaceableError,
    Replacement,
)

# Code that rounds where the op does may still differ in a few results, as pow and rsqrt do.
# Code that rounds elsewhere differs in about a quarter.
_SAME_ROUNDING = 0.99


def is_candidate(module: nn.Module) -> bool:
    """Whether all that the module holds is one vector, its weight."""
    if module._modules or module._buffers:
        return False
    held = {name: value for name, value in module._parameters.items() if value is not None}
    return list(held) == ["weight"] and held["weight"].dim() == 1


def sizes(module: Any) -> tuple[int, ...]:
    """The sizes that probing the module depends on."""
    return tuple(module.weight.shape)


def recognise(module: Any, stock: Any) -> Replacement:
    """Find the options with which `rms_norm` is this module. Raises NotReplaceableError."""
    copy, width = stand_in(module, stock), len(module.weight)

    def code(x: Any, weight: Tensor) -> Any:
        copy._parameters["weight"] = weight
        return call_forward(copy, x)

    x, weight = random_tensors((2, 8, width), (width,))
    graph = trace(partial(code, weight=weight), inputs=1)
    if any(node.target in (functional.rms_norm, torch.rms_norm) for node in graph.nodes):
        raise NotReplaceableError("it is already one call, of torch's rms_norm")
    constants = {each for node in graph.nodes for each in node.args if type(each) is float}
    epsilons = sorted(each for each in constants | {0.0} if each >= 0)
    # Only rows that are about as small as eps tell one eps from another.
    small = x * torch.logspace(-7, 0, 8, dtype=torch.float32)[:, None]
    for options in itertools.product(epsilons, (0.0, 1.0), (True, False)):

        def reference(x: Tensor, weight: Tensor, options: Any = options) -> Any:
            return rms_norm.reference(x, weight, *options)

        # With other numbers of dimensions too, since only the last may be normalised.
        if not all(agrees(code, reference, each, weight) for each in (small, x[0], x[None])):
            continue
        if all(_rounds_alike(code, reference, x.to(d), weight.to(d)) for d in DTYPES[1:]):
            return Replacement(rms_norm, options, _forward(stock, width, options), width)
    raise NotReplaceableError("it does not compute what rms_norm does, or rounds elsewhere")


def _rounds_alike(code: Forward, reference: Forward, x: Tensor, weight: Tensor) -> bool:
    if not agrees(code, reference, x, weight):
        return False
    return bool((code(x, weight) == reference(x, weight)).float().mean() >= _SAME_ROUNDING)


def _forward(stock: Any, width: int, options: tuple[float, float, bool]) -> Forward:
    def normalise_rows(x: Tensor, weight: Tensor) -> Any:
        if x.dim() == 3:
            return rms_norm(x, weight, *options)
        # A CPU's kernel is compiled for one number of dimensions.
        return rms_norm(x.view(1, -1, width), weight, *options).view(x.shape)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        weight = self._parameters.get("weight")
        if kwargs or len(args) != 1 or weight is None:
            return stock.forward(self, *args, **kwargs)
        x = args[0]
        if weight.dtype is not x.dtype or x.dtype not in DTYPES or x.shape[-1] != width:
            return stock.forward(self, x)  # torch's promotion and broadcasting decide the result.
        if x.is_contiguous():
            return normalise_rows(x, weight)
        # The result keeps the strides of the stock one, since the model may take a view of it.
        if x.dim() == 4 and x.transpose(1, 2).is_contiguous():
            return normalise_rows(x.transpose(1, 2), weight).transpose(1, 2)
        if all(x.stride(dim) >= x.stride(dim + 1) for dim in range(x.dim() - 1)):
            return normalise_rows(x.contiguous(), weight)
        return stock.forward(self, x)

    return forward
