"""What opstrata's other packages need of this one. It is outside the promises to users."""

from opstrata.core._checking import breaches
from opstrata.core._registry.table import definitions
from opstrata.core._selection import overrides

__all__ = ["breaches", "definitions", "overrides"]
