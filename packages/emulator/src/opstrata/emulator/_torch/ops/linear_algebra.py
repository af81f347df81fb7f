"""LU factorisation without pivoting, which only CUDA has."""

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.rules import formula


@formula("linalg_lu_factor_ex")
def _lu_factor(a: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    """The factors, the pivots, and the first step whose pivot is zero. Both count from 1."""
    if pivot:
        return tuple(torch.linalg.lu_factor_ex(a, check_errors=check_errors))
    factors, pivots, failed_at = torch.linalg.lu_factor_ex(a)  # For its checks and its layouts.
    factors.copy_(a)
    failed_at.zero_()
    for step in range(pivots.size(-1)):
        pivots[..., step] = step + 1
        diagonal = factors[..., step, step]
        failed_at.masked_fill_((diagonal == 0) & (failed_at == 0), step + 1)
        column = factors[..., step + 1 :, step, None]
        column /= diagonal.masked_fill(diagonal == 0, 1)[..., None, None]
        factors[..., step + 1 :, step + 1 :] -= column * factors[..., step, None, step + 1 :]
    if check_errors and failed_at.any():
        raise RuntimeError("torch.linalg.lu_factor_ex: a diagonal element of U is zero")
    return factors, pivots, failed_at


@formula("linalg_lu")
def _lu(a: Tensor, pivot: bool = True) -> tuple[Tensor, ...]:
    if pivot:
        return tuple(torch.linalg.lu(a))
    factors, pivots, _ = _lu_factor(a, pivot=False)
    return tuple(torch.lu_unpack(factors, pivots, unpack_pivots=False))
