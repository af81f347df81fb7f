"""All that a verification found."""

import os
from dataclasses import asdict, dataclass

from opstrata.harness import files
from opstrata.harness.text import short_name
from opstrata.verify._report import text
from opstrata.verify._report.records import Failure, Hazard, Result


@dataclass(frozen=True)
class Report:
    """What `verify` returns. It is true if it is `ok`, and `str()` gives it as the command does.

    Attributes:
        results: One for each kernel, dtype and format.
    """

    results: tuple[Result, ...]

    @property
    def ok(self) -> bool:
        """True if nothing failed, and each kernel was checked."""
        return bool(self.results) and not self.failures and not self.not_checked

    @property
    def failures(self) -> list[Failure]:
        """Those of all results."""
        return [failure for result in self.results for failure in result.failures]

    @property
    def hazards(self) -> list[Hazard]:
        """Those of all results. Only with `strict` do they keep a report from being `ok`."""
        return [hazard for result in self.results for hazard in result.hazards]

    @property
    def not_checked(self) -> list[str]:
        """The kernels, each as "op kernel", that did not fail but cannot be said to have passed.

        Such a kernel ran on no case, or does something in some that this machine cannot run.
        """
        return [
            f"{short_name(op)} {kernel}"
            for (op, kernel), results in text.by_kernel(self.results).items()
            if text.is_not_checked(results)
        ]

    @property
    def assumes(self) -> list[str]:
        """What the failures show the kernels to take for granted, as `assume=` takes it."""
        return text.merged_assumptions(self.results)

    @property
    def conclusion(self) -> str:
        """A line for each kernel, such as "right on contiguous inputs; assumes ..."."""
        return "\n".join(map(text.conclusion, text.by_kernel(self.results).values()))

    def __bool__(self) -> bool:
        return self.ok  # So that `assert verify(...)` can fail.

    def __str__(self) -> str:
        return f"{text.overview(self.results)}\n{self.details()}"

    def details(self) -> str:
        """All that follows the conclusions and the line for each result."""
        return text.details(self.results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to `path` as JSON. Raises ValueError if that cannot be written."""
        results = [{**asdict(result), "status": result.status} for result in self.results]
        files.save(path, "verify", {"ok": self.ok, "results": results})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read what `save` or `--json` wrote at `path`. Raises ValueError for any other file."""
        return files.load(path, "verify", cls)
