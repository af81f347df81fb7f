"""Stand in for a GPU below Triton's front end.

Triton has no public way to do that, so this folder and `_compiler` use its private names. Nothing
here imports `triton`: each copy of it, under whatever name, is patched once it has been imported.
"""
