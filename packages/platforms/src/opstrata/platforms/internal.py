"""What opstrata's other packages need of this one. It is outside the promises to users."""

from opstrata.platforms._detection import detect
from opstrata.platforms._gpus import NAMED
from opstrata.platforms._same_device import is_same_device
from opstrata.platforms._spelling import did_you_mean, nearest, unknown

__all__ = ["NAMED", "detect", "did_you_mean", "is_same_device", "nearest", "unknown"]
