"""The private names of torch that this package uses, outside `_compiler`.

A release of torch may lack a name, or may have changed what it does. So each is tried before it is
trusted, and one that fails gives way to a slower, safe route.
"""
