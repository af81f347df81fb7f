"""What a whole run of pytest has shown, for the end of its output."""

from collections.abc import Iterator

from opstrata.emulator._base.findings import Hazard, hazard_key
from opstrata.emulator._runtime.news import News


class SuiteSummary:
    """The news of all tests, and which test first met each finding."""

    def __init__(self) -> None:
        self.news = News()
        self._first_in: dict[Hazard, str] = {}
        self._passed: set[str] = set()
        self._launched: set[str] = set()

    def add(self, news: News, test: str | None) -> None:
        self.news.add(news)
        if test is not None:
            for finding in (*news.faults, *news.allowed_faults, *news.hazards):
                self._first_in.setdefault(finding, test)

    def count_call(self, test: str, launches: int, has_passed: bool) -> None:
        if launches:
            self._launched.add(test)
        if has_passed:
            self._passed.add(test)

    def lines(self, has_failed: bool) -> Iterator[str]:
        news = self.news
        faults: dict[object, Hazard] = {}
        for fault in news.faults:
            faults.setdefault(hazard_key(fault), fault)
        yield from (self._describe("hazard", each) for each in news.hazards)
        yield from (self._describe("allowed fault", each) for each in news.allowed_faults)
        yield from (self._describe("KernelFault", each) for each in faults.values())
        if has_failed:
            yield from (f"hint: {hint}" for hint in news.hints)
        counts = f"Launches checked: {news.launches.total()}. Hazards: {len(news.hazards)}."
        if news.allowed_faults:
            counts += f" Allowed faults: {len(news.allowed_faults)}."
        if faults:
            counts += f" Faults: {len(faults)}."
        yield f"{counts} Nothing ran on a GPU."
        idle = len(self._passed - self._launched)
        yield f"{idle} of {len(self._passed)} passing tests launched nothing."

    def _describe(self, label: str, finding: Hazard) -> str:
        place = f"first in {self._first_in[finding]}" if finding in self._first_in else "in no test"
        return f"{label}: {finding}\n  {place}"
