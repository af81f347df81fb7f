"""The fused attention ops of CUDA, and the choice among them."""
