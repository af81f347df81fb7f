"""Another name for `opstrata.verify.pytest_plugin`."""

import sys

from opstrata.verify import pytest_plugin
from opstrata.verify.pytest_plugin import kernel_tests

__all__ = ["kernel_tests"]

sys.modules[__name__] = pytest_plugin
