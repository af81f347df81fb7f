"""Find a kernel's bugs, with or without a GPU."""

from opstrata.bench._verify._api import verify
from opstrata.bench._verify._one_call import check_call
from opstrata.bench._verify._report import Report

__all__ = ["Report", "check_call", "verify"]
