"""Where torch's ops on CUDA differ from the CPU's kernels, which otherwise run in their place."""
