"""Turn a kernel's IR into instructions for the native machine.

`kernel.lower` is the way in. Each family of IR operations has a file of rules, which call a
`Builder` to emit instructions. `dataflow` then works out what the checks need to know of them, and
`encoding` gives each register its place.
"""
