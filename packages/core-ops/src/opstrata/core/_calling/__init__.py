"""A call of an op. What users hold is a `LazyFunction`, which `shortcut` writes.

It runs the kernel itself, or hands the call to `Caller.call` and so to torch's dispatcher. That
comes back through `Definition._kernel`, in `_registry`, to `Caller.run`.
"""
