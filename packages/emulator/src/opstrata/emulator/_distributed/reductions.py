"""NCCL's ways to combine the ranks' values, and the dtypes in which it has each."""

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from opstrata.emulator._distributed.binding import call_native
from opstrata.emulator._distributed.regions import Region
from opstrata.emulator._torch.runtime import runtime

_STEPS: dict[str, Any] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}
_REDUCED_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Reduction(NamedTuple):
    """A reduce op by its name. `factor` is what PREMUL_SUM multiplies this rank's values by."""

    name: str
    factor: float | Region | None = None

    def prepared(self, values: torch.Tensor, ranks: int) -> torch.Tensor:
        """This rank's share. As in NCCL, an average divides first, and so does not overflow."""
        factor = self.factor.read().view(()) if isinstance(self.factor, Region) else self.factor
        if self.name == "AVG" and values.is_floating_point():
            factor = 1 / ranks
        return values if factor is None else (_computable(values) * factor).to(values.dtype)

    def combined(self, shares: list[torch.Tensor]) -> torch.Tensor:
        """In the order of the ranks, and rounded at each step."""
        total = functools.reduce(self._step, shares)
        if self.name == "AVG" and not total.is_floating_point():
            return total.div(len(shares), rounding_mode="trunc")
        return total

    def _step(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = _STEPS[self.name](_computable(left), _computable(right))
        return result.to(left.dtype)


def _computable(values: torch.Tensor) -> torch.Tensor:
    return values.half() if values.dtype in _REDUCED_FP8 else values


def reduction_for(boxed_op: Any, dtype: torch.dtype) -> tuple[Reduction, list[torch.Tensor]]:
    """With the tensors that it reads. What NCCL lacks is refused in torch's words."""
    name = dist.ReduceOp.RedOpType(boxed_op.op()).name
    if name not in _STEPS:
        raise ValueError(f"Cannot use ReduceOp.{name} with NCCL")
    if name == "AVG" and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if dtype.is_floating_point and dtype.itemsize == 1:
        if dtype not in _REDUCED_FP8:
            raise RuntimeError("Unsupported Float8 type for NCCL reduction")
        if tuple(runtime().platform.arch or ()) < (9, 0):
            raise dist.DistBackendError("FP8 reduction support begins with sm90 capable devices")
    if name != "PREMUL_SUM":
        return Reduction(name), []
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
    factor = call_native("premul_factor", boxed_op)
    if isinstance(factor, torch.Tensor):
        return Reduction(name, Region.of(factor)), [factor] if factor.is_cuda else []
    return Reduction(name, factor), []
