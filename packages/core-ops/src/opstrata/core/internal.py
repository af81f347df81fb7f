"""What opstrata's other packages need of this one. It is outside the promises to users."""

from opstrata.core._checking.breaches import (
    Breach,
    InputSnapshot,
    aliases,
    differences,
    wrong_strides,
)
from opstrata.core._registry.table import definitions

__all__ = ["Breach", "InputSnapshot", "aliases", "definitions", "differences", "wrong_strides"]
