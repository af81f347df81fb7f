"""Finished work, kept beside the profile until that is written, so that a run can resume."""

import glob
import hashlib
import inspect
from dataclasses import asdict, dataclass
from pathlib import Path

from opstrata.bench._results.records import CaseResult
from opstrata.bench._timing.ranks import Ranks
from opstrata.verify import _files
from opstrata.verify._errors import UsageError
from opstrata.verify._lookup import AnyOp
from opstrata.verify._records import read_record


@dataclass(frozen=True)
class _Entries:
    cases: dict[str, CaseResult]
    verdicts: dict[str, str]  # Empty for a kernel that passed.


class Journal:
    """Each rank writes a file of its own, and all start from what any of them can read."""

    def __init__(self, profile: Path, ranks: Ranks) -> None:
        self._pattern = glob.escape(profile.name) + ".partial*"
        self._file = profile.with_name(f"{profile.name}.partial{ranks.rank or ''}")
        self._hardware = _files.hardware(ranks.device)
        self.cases: dict[str, CaseResult] = {}
        self.verdicts: dict[str, str] = {}
        for entries in (each for found in ranks.gather(self._read()) for each in found):
            self.cases.update(entries.cases)
            self.verdicts.update(entries.verdicts)

    def save(self) -> None:
        entries = asdict(_Entries(self.cases, self.verdicts))
        _files.save(self._file, "journal", {"hardware": self._hardware, **entries})

    def discard(self) -> None:
        for file in self._files():
            file.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        found = self._file.parent.glob(self._pattern)
        return sorted(f for f in found if f.suffix.rstrip("0123456789") == ".partial")

    def _read(self) -> list[_Entries]:
        found = []
        for file in self._files():
            try:
                document = _files.load(file, "journal")
                entries = read_record(_Entries, document, file)
            except UsageError as error:
                raise UsageError(f"{error}. Delete it to tune from the start") from None
            setting = document.get("hardware"), document.get("versions")
            if setting == (self._hardware, _files.versions()):
                found.append(entries)
        return found


def code_digest(op: AnyOp) -> str:
    """Changes when a file that defines one of the op's kernels is edited."""
    digest = hashlib.sha256()
    for name, kernel in op.kernels.items():
        code = getattr(inspect.unwrap(kernel.function), "__code__", None)
        file = Path(code.co_filename if code else "")
        digest.update(name.encode() + (file.read_bytes() if file.is_file() else b""))
    return digest.hexdigest()[:16]
