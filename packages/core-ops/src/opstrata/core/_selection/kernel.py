"""A kernel, and the conditions under which it may serve a call."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

from opstrata.platforms import Platform, Requirement

REFERENCE = "reference"


class Priority(IntEnum):
    """A kernel's rank within its op. Of the kernels that can serve a call, the highest does.

    The members are plain ints, with room between them.
    """

    REFERENCE = 0
    PORTABLE = 100
    PERFORMANT = 200
    SPECIALIZED = 300
    PLUGIN = 400


class Format(Protocol):
    """What core needs of a format signature.

    One whose answer depends on dtypes alone may say so with a true attribute `by_dtype`, and is
    then asked once and not on every call.
    """

    def rejects(self, arguments: Mapping[str, Any], /) -> str | None: ...


@dataclass(frozen=True)
class Declined:
    """A falsy answer for a `when` predicate, which says why the kernel cannot serve a call.

    Attributes:
        reason: What `explain` prints beside the kernel's name.
    """

    reason: str

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Kernel:
    """One implementation of an op, as `Op.kernel` registered it.

    Attributes:
        name: Unique within its op.
        function: Takes the op's arguments, and computes its results.
        platform: The hardware that it needs, if any.
        formats: A call must meet one of these, if there are any.
        when: Takes the op's arguments, and says whether it can serve them.
        priority: Of the kernels that can serve a call, the highest does.
        prepare: A slow step that makes `when` true.
    """

    name: str
    function: Callable[..., Any]
    platform: Requirement | None = None
    formats: tuple[Format, ...] = ()
    when: Callable[..., object] | None = None
    priority: int = Priority.PORTABLE
    prepare: Callable[..., object] | None = None

    def rejects(self, arguments: Mapping[str, Any], platform: Platform | None) -> str | None:
        """Why it cannot serve a call, or None if it can.

        Args:
            arguments: The call's, by name.
            platform: Where it would run. With None, any hardware will do.
        """
        reason = self._never_serves(arguments, platform) or self._wrong_format(arguments)
        if reason is not None or self.when is None:
            return reason
        call = inspect.signature(self.function).bind(**arguments)
        call.apply_defaults()
        answer = self.when(*call.args, **call.kwargs)
        if isinstance(answer, Declined):
            return answer.reason
        if answer:
            return None
        return f"{getattr(self.when, '__name__', 'when')} is false for this call"

    def _never_serves(self, arguments: Mapping[str, Any], platform: Platform | None) -> str | None:
        """A reason that holds for every call with these dtypes on this platform."""
        if self.platform and platform and (reason := self.platform.rejects(platform)):
            return reason
        return None if self._reads_shapes(arguments) else self._wrong_format(arguments)

    def _reads_shapes(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the formats' verdict on these dtypes can change from call to call."""
        fixed = [format_ for format_ in self.formats if getattr(format_, "by_dtype", False)]
        accepted = any(format_.rejects(arguments) is None for format_ in fixed)
        return not accepted and len(fixed) < len(self.formats)

    def _wrong_format(self, arguments: Mapping[str, Any]) -> str | None:
        reasons = [format_.rejects(arguments) for format_ in self.formats]
        if not reasons or None in reasons:
            return None
        return "; ".join(sorted(set(map(str, reasons))))
