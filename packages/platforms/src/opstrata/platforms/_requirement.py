"""What a kernel needs of a platform."""

from collections.abc import Iterable
from dataclasses import dataclass

from opstrata.platforms._platform import (
    KINDS,
    Platform,
    arch_name,
    checked_arch,
    checked_features,
    unknown,
)


@dataclass(frozen=True, init=False)
class Requirement:
    """One of these kinds, with at least this architecture and all of these features.

    `min_arch` is compared with `Platform.arch` in the vendor's own numbering, so on hip (9, 4)
    means gfx940 or higher. A kernel for several kinds should ask for features instead.
    """

    kinds: tuple[str, ...]
    min_arch: tuple[int, int] | None
    features: frozenset[str]

    def __init__(
        self,
        kinds: str | Iterable[str],
        min_arch: tuple[int, int] | None = None,
        features: Iterable[str] = (),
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

    def rejects(self, platform: Platform) -> str | None:
        """Why the platform does not meet this requirement, or None if it does."""
        kind, arch = platform.kind, platform.arch
        if kind not in self.kinds:
            return f"needs {' or '.join(self.kinds)}, and this is {kind}"
        if self.min_arch is not None and (arch is None or arch < self.min_arch):
            has = "of unknown architecture" if arch is None else arch_name(kind, arch)
            return f"needs {arch_name(kind, self.min_arch)} or higher, and {platform.name} is {has}"
        if missing := self.features - platform.features:
            return f"needs {' and '.join(sorted(missing))}, which {platform.name} lacks"
        return None

    def __str__(self) -> str:
        least = self.min_arch
        kinds = [f"{kind} {arch_name(kind, least)}+" if least else kind for kind in self.kinds]
        features = f" with {', '.join(sorted(self.features))}" if self.features else ""
        return " or ".join(kinds) + features
