"""Tell a failure that is only the emulator's gap from one that is the program's own."""

from unittest import SkipTest

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._runtime.news import News


def is_failure(ending: BaseException) -> bool:
    """False for what a harness takes as a pass or a skip. pytest's skip is no Exception."""
    if isinstance(ending, SystemExit):
        return ending.code not in (None, 0)
    if isinstance(ending, SkipTest) or unsupported_in(ending) is not None:
        return False
    return isinstance(ending, Exception | KeyboardInterrupt)


def gap_behind(error: BaseException, news: News) -> str | None:
    """The reason why the emulator could not go on, if that is all that `error` comes to.

    `news` is of the stretch of the run that ended with the error.
    """
    if _interrupts_a_failure(error):
        return None
    if (cause := unsupported_in(error)) is not None:
        return str(cause)
    # A parent has countless ways to fail when its child dies, so any failure is put down to that.
    if news.fatal_gaps:
        return news.fatal_gaps[0]
    # From another thread or process, an error often comes as text inside a new one.
    if isinstance(error, Exception) and not isinstance(error, AssertionError):
        for gap in news.gaps:
            if gap.reason in _text_of(error):
                return gap.reason
    return None


def unsupported_in(error: BaseException) -> Unsupported | None:
    """The Unsupported that this error is, or that it wraps, unless a failure was under way."""
    seen: set[int] = set()
    current: BaseException | None = error
    while current is not None and id(current) not in seen:
        if isinstance(current, Unsupported):
            return None if _interrupts_a_failure(current) else current
        seen.add(id(current))
        current = _wrapped_by(current)
    return None


def _interrupts_a_failure(error: BaseException) -> bool:
    """Whether it is an Unsupported from clean-up or diagnosis after a failed assertion."""
    handled: BaseException | None = error
    while isinstance(handled, Unsupported):  # The emulator raises one anew to name the kernel.
        handled = handled.__context__
    return handled is not error and isinstance(handled, AssertionError)


def _wrapped_by(error: BaseException) -> BaseException | None:
    if type(error).__name__ in ("ExceptionGroup", "BaseExceptionGroup"):  # Not built into 3.10.
        members = [unsupported_in(member) for member in getattr(error, "exceptions", ())]
        return members[0] if members and None not in members else None
    if error.__cause__ is not None:
        return error.__cause__
    # An error in a handler may be a fallback's own failure, so it needs a sign that it is not.
    handled = error.__context__
    if handled is None:
        return None
    is_replacement = error.__suppress_context__ or isinstance(error, SystemExit)
    quotes_it = _text_of(handled) != "" and _text_of(handled) in _text_of(error)
    return handled if is_replacement or quotes_it else None


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # The program's own __str__ may be broken.
        return ""
