"""An `@op` takes its dtypes from its arguments alone.

Autocast would change a reference's results but not a kernel's or a fake's, so eager, compiled and
differentiated calls would disagree.
"""

from collections.abc import Callable
from typing import Any

import torch

KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}


def without_autocast(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for kind in KEYS:
        if torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return without_autocast(function, *args, **kwargs)
    return function(*args, **kwargs)
