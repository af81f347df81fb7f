"""The emulator's private names for cross-compiling. The two packages are released together."""

from opstrata.emulator._session.cross import TARGETS, BuiltLaunch, cross_compile

__all__ = ["TARGETS", "BuiltLaunch", "cross_compile"]
