"""A call of an op: in plain Python, and the generated shortcut beside it."""
