"""The two number types that torch can store but not round to: E2M1 elements and E8M0 scales."""

import itertools

import torch
from torch import Tensor

# The magnitudes of codes 0 to 7. Bit 3 is the sign.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = _E2M1[-1]

_E8M0_BIAS = 127


def pack_e2m1(values: Tensor) -> Tensor:
    """Round to nearest even, saturating, and put two in a byte with the first in the low half."""
    magnitude = values.abs()
    codes = values.signbit().to(torch.uint8) * 8
    for code, (below, above) in enumerate(itertools.pairwise(_E2M1)):
        midpoint = (below + above) / 2
        codes += magnitude >= midpoint if code % 2 else magnitude > midpoint
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_e2m1(packed: Tensor) -> Tensor:
    both = packed.view(torch.uint8)
    codes = torch.stack((both & 15, both >> 4), dim=-1).flatten(-2)
    table = [*_E2M1, *(-value for value in _E2M1)]
    return torch.tensor(table, dtype=torch.float32, device=packed.device)[codes.int()]


def encode_e8m0(exponent: Tensor) -> Tensor:
    """2 ** exponent, held to the type's range."""
    code = exponent.clamp(-_E8M0_BIAS, _E8M0_BIAS) + _E8M0_BIAS
    return code.to(torch.uint8).view(torch.float8_e8m0fnu)
