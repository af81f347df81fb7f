"""Finding out which devices a machine has, without starting CUDA or HIP."""
