"""A decoder's operators: references, Triton kernels and tuned CPU kernels."""
