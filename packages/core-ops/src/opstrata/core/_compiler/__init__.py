"""Workarounds for faults of torch.compile, one to a file. They load at the first trace."""
