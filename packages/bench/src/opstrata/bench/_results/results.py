"""What `benchmark` returns."""

from dataclasses import asdict, dataclass

from opstrata.bench._results.records import Measurements
from opstrata.bench._results.terminal import as_text
from opstrata.verify import _files
from opstrata.verify._records import read_record


@dataclass(frozen=True)
class Results(Measurements):
    """The cases of one run, with the hardware and versions that they were measured on."""

    @property
    def ok(self) -> bool:
        """False if any kernel was wrong."""
        return all(row.status != "wrong" for case in self.cases for row in case.rows)

    def save(self, path: _files.PathLike) -> None:
        _files.save(path, "results", asdict(self))

    @classmethod
    def load(cls, path: _files.PathLike) -> "Results":
        return read_record(cls, _files.load(path, "results"), path)

    def __str__(self) -> str:
        return as_text(self)
