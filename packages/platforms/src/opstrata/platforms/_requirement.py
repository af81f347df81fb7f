"""What a kernel needs of a platform."""

from collections.abc import Iterable
from dataclasses import dataclass

from opstrata.platforms._platform import (
    KINDS,
    Platform,
    arch_name,
    checked_arch,
    checked_features,
)
from opstrata.platforms._spelling import unknown


@dataclass(frozen=True, init=False)
class Requirement:
    """What a kernel needs of the hardware that it runs on.

    Architectures are compared with `Platform.arch` in the vendor's own numbering, so on hip
    `min_arch=(9, 4)` means gfx940 or higher. A kernel for several kinds should ask for features.

    Args:
        kinds: One kind of platform, such as "cuda", or several.
        min_arch: The lowest (major, minor) that will do.
        features: Names that must all be in `Platform.features`.
        max_arch: The highest (major, minor) that will do.

    Raises:
        ValueError: A kind is unknown, an argument is malformed, or `max_arch` is below `min_arch`.
    """

    kinds: tuple[str, ...]
    min_arch: tuple[int, int] | None
    features: frozenset[str]
    max_arch: tuple[int, int] | None = None  # The default serves a pickle that lacks the field.

    def __init__(
        self,
        kinds: str | Iterable[str],
        min_arch: tuple[int, int] | None = None,
        features: Iterable[str] = (),
        *,
        max_arch: tuple[int, int] | None = None,
    ) -> None:
        named = [kinds] if isinstance(kinds, str) else list(kinds)
        if not named:
            raise ValueError(f"a Requirement needs at least one kind of: {', '.join(KINDS)}")
        for kind in named:
            if kind not in KINDS:
                raise unknown("platform kind", kind, KINDS)
        object.__setattr__(self, "kinds", tuple(kind for kind in KINDS if kind in named))
        object.__setattr__(self, "min_arch", checked_arch("min_arch", min_arch))
        object.__setattr__(self, "features", checked_features(features))
        object.__setattr__(self, "max_arch", checked_arch("max_arch", max_arch))
        if self.min_arch and self.max_arch and self.max_arch < self.min_arch:
            raise ValueError(
                f"max_arch {self.max_arch} is below min_arch {self.min_arch}, so nothing meets both"
            )

    def rejects(self, platform: Platform) -> str | None:
        """Why the platform does not meet this requirement, or None if it does."""
        kind, arch = platform.kind, platform.arch
        if kind not in self.kinds:
            return f"needs {' or '.join(self.kinds)}, and this is {kind}"
        has = "of unknown architecture" if arch is None else arch_name(kind, arch)
        if self.min_arch is not None and (arch is None or arch < self.min_arch):
            return f"needs {arch_name(kind, self.min_arch)} or higher, and {platform.name} is {has}"
        if self.max_arch is not None and (arch is None or arch > self.max_arch):
            return f"needs {arch_name(kind, self.max_arch)} or lower, and {platform.name} is {has}"
        if missing := self.features - platform.features:
            return f"needs {' and '.join(sorted(missing))}, which {platform.name} lacks"
        return None

    def __str__(self) -> str:
        kinds = [self._with_range(kind) for kind in self.kinds]
        features = f" with {', '.join(sorted(self.features))}" if self.features else ""
        return " or ".join(kinds) + features

    def _with_range(self, kind: str) -> str:
        lowest, highest = self.min_arch, self.max_arch
        if highest is None:
            return kind if lowest is None else f"{kind} {arch_name(kind, lowest)}+"
        if lowest is None:
            return f"{kind} up to {arch_name(kind, highest)}"
        if lowest == highest:
            return f"{kind} {arch_name(kind, lowest)}"
        return f"{kind} {arch_name(kind, lowest)} to {arch_name(kind, highest)}"
