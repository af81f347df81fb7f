"""Build kernels for GPUs that are not here, and report what they would use of them."""
