"""Build kernels for a real GPU that is not here, and read what they would use of it."""
