"""Find a kernel's bugs, with or without a GPU."""

from opstrata.bench._verify._one_call import check_call

__all__ = ["check_call"]
