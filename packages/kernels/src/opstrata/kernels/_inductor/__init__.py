"""The CPU's tuned kernel: an op's reference, compiled by Inductor and called without Dynamo."""

from opstrata.kernels._inductor._kernel import register_inductor, warmup

__all__ = ["register_inductor", "warmup"]
