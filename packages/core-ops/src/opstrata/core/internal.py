"""What opstrata's other packages need of this one. It is outside the promises to users."""

from opstrata.core._checking.breaches import (
    Breach,
    InputSnapshot,
    aliases,
    differences,
    wrong_strides,
)
from opstrata.core._registry.table import definitions
from opstrata.core._selection import overrides

__all__ = ["Breach", "InputSnapshot", "aliases", "differences", "wrong_strides"]
__all__ += ["definitions", "overrides"]
