"""What hardware is this: lazy, fork-safe platform facts for torch programs."""

from opstrata.platforms._current import (
    current_platform,
    get_platform,
    on_platform_change,
    use_platform,
)
from opstrata.platforms._groups import get_group_rank, get_group_size
from opstrata.platforms._platform import Platform
from opstrata.platforms._requirement import Requirement

__all__ = [
    "Platform",
    "Requirement",
    "current_platform",
    "get_group_rank",
    "get_group_size",
    "get_platform",
    "on_platform_change",
    "use_platform",
]
