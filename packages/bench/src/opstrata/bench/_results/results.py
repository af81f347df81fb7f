"""What `benchmark` returns."""

from dataclasses import asdict, dataclass

from opstrata.bench._results.records import Measurements
from opstrata.bench._results.terminal import as_text
from opstrata.harness import files, writing


@dataclass(frozen=True)
class Results(Measurements):
    """What a benchmark measured. `str()` gives it as the command does.

    Attributes:
        cases: One for each op, dtype and shape.
        hardware: The facts about the device.
        versions: Those of Python, torch, Triton and opstrata.
        notes: What was left out, and why.
    """

    @property
    def ok(self) -> bool:
        """False if any kernel was wrong."""
        return all(row.status != "wrong" for case in self.cases for row in case.rows)

    def save(self, path: writing.PathLike) -> None:
        """Write it to `path` as JSON. Raises ValueError if that cannot be written."""
        files.save(path, "results", asdict(self, dict_factory=_saved_fields))

    @classmethod
    def load(cls, path: writing.PathLike) -> "Results":
        """What `save` wrote to `path`. Raises ValueError for any other file."""
        return files.load(path, "results", cls)

    def __str__(self) -> str:
        return as_text(self)


def _saved_fields(fields: list[tuple[str, object]]) -> dict[str, object]:
    """For `asdict`. No estimate is saved, and a later addition only if it holds something."""
    return {
        name: value
        for name, value in fields
        if name != "estimates" and (value or name not in ("rounds_us", "was_busy"))
    }
