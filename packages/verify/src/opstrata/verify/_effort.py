"""How much a call made the emulator do, from which a kernel's tiles can be told."""

from dataclasses import dataclass

from opstrata.verify._emulator import Session


@dataclass(frozen=True)
class Effort:
    """What the emulator saw of one call's launches.

    Attributes:
        work: In lanes, which count the same whether or not they are masked.
        block_sizes: Each size that a dimension of a kernel's tensors has.
        has_dots: Whether a kernel has a `tl.dot`.
    """

    work: int
    block_sizes: frozenset[int]
    has_dots: bool


def effort_in(session: Session) -> Effort | None:
    """None if it launched nothing."""
    kernels = {run.kernel for run in session.runs}
    if not kernels:
        return None
    sizes = frozenset(size for kernel in kernels for size in kernel.block_sizes)
    return Effort(session.work, sizes, any(kernel.has_dots for kernel in kernels))
