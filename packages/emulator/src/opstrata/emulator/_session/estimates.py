"""Estimates for opstrata's own tools, which may run beside a real GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from opstrata.emulator._analysis.cost.hardware import hardware_of
from opstrata.emulator._base.cost import Cost
from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._runtime.session import Session, current_session
from opstrata.emulator._session.probing import emulating
from opstrata.platforms import Platform

T = TypeVar("T")


def has_estimates(platform: Platform) -> bool:
    try:
        hardware_of(platform)
    except Unsupported:
        return False
    return True


class Estimator:
    """Estimates calls on one emulated GPU."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def made(self, make: Callable[[], T]) -> T:
        """What `make` gives, at little cost: its large tensors of floats hold noise."""
        results: list[T] = []
        self._session.estimate(lambda: results.append(make()), keeps_noise=True)
        return results[0]

    def estimate(self, call: Callable[[], object]) -> Cost:
        return self._session.estimate(call)


@contextmanager
def estimating(platform: Platform) -> Iterator[Estimator]:
    """Within the block there is this GPU, emulated, whatever there is outside it."""
    with emulating(platform):
        session = current_session()
        assert session is not None
        yield Estimator(session)
