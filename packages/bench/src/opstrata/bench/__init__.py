"""Verify, benchmark and tune torch kernels: the opstrata command."""
