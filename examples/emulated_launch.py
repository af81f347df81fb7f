"""An ordinary GPU program. With no GPU: python -m opstrata.emulator examples/emulated_launch.py"""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), inside)


def softmax(x: torch.Tensor) -> torch.Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    softmax_kernel[(rows,)](x, out, width, triton.next_power_of_2(width))
    return out


if __name__ == "__main__":
    x = torch.randn(8, 1000, device="cuda")
    torch.testing.assert_close(softmax(x), x.softmax(-1))
    print(f"softmax is right on {x.device}, an {torch.cuda.get_device_name()}")
