"""Finished work, kept beside the profile until that is written, so that a run can resume."""

import glob
import hashlib
import inspect
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from opstrata.bench._results.records import CaseResult
from opstrata.bench._timing.ranks import Ranks
from opstrata.harness import files, machine
from opstrata.harness.errors import UsageError
from opstrata.harness.lookup import AnyOp

_COVERED_BY_VERSIONS = {*sys.stdlib_module_names, "torch", "triton", "sympy", "mpmath"}


@dataclass(frozen=True)
class _Entries:
    """What one journal file holds."""

    cases: dict[str, CaseResult]
    verdicts: dict[str, str]  # Empty for a kernel that passed.
    sources: dict[str, str] | None = None  # The digest of each file of code that was loaded.
    hardware: dict[str, Any] | None = None
    versions: dict[str, Any] | None = None


class Journal:
    """The cases and the verdicts that a tuning run has finished so far.

    Each rank writes a file of its own, and all start from what any of them can read.
    """

    def __init__(self, profile: Path, ranks: Ranks) -> None:
        self._pattern = glob.escape(profile.name) + ".partial*"
        self._file = profile.with_name(f"{profile.name}.partial{ranks.rank or ''}")
        self._hardware = machine.hardware(ranks.device)
        self.cases: dict[str, CaseResult] = {}
        self.verdicts: dict[str, str] = {}
        self._sources = {file: _digest_of(file) for file in _loaded_files()}
        for entries in (each for found in ranks.gather(self._read()) for each in found):
            # A kernel that was left out has not run here, so its files are not all known.
            self.cases |= {
                key: case for key, case in entries.cases.items() if _all_ran(case, entries)
            }
            self.verdicts |= {name: text for name, text in entries.verdicts.items() if not text}
            self._sources |= entries.sources or {}

    def save(self) -> None:
        for file in _loaded_files() - self._sources.keys():  # A launcher may import as it runs.
            self._sources[file] = _digest_of(file)
        setting = self._hardware, machine.versions()
        entries = _Entries(self.cases, self.verdicts, self._sources, *setting)
        files.save(self._file, "journal", asdict(entries))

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
                entries = files.load(file, "journal", _Entries)
            except UsageError as error:
                raise UsageError(f"{error}. Delete it to tune from the start") from None
            setting = entries.hardware, entries.versions
            sources = (entries.sources or {}).items()
            is_edited = any(_digest_of(source) != digest for source, digest in sources)
            if setting == (self._hardware, machine.versions()) and not is_edited:
                found.append(entries)
        return found


def _all_ran(case: CaseResult, entries: _Entries) -> bool:
    objections = set(entries.verdicts.values()) - {""}
    return all(row.status != "wrong" and row.note not in objections for row in case.rows)


def _loaded_files() -> set[str]:
    """Every module and library of this process that a kernel may come from."""
    loaded = set(torch.ops.loaded_libraries)
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] not in _COVERED_BY_VERSIONS:
            loaded.add(str(Path(file).absolute()))
    return loaded


def _digest_of(file: str) -> str:
    """Empty for what is no readable file. A compiled library goes by its size and its date."""
    path = Path(file)
    try:
        if not path.is_file():
            return ""
        if path.suffix == ".py":
            return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        return f"{path.stat().st_size} {path.stat().st_mtime_ns}"
    except OSError:
        return ""


def code_digest(op: AnyOp) -> str:
    """Changes with the names of the op's kernels, and with the files that register them."""
    digest = hashlib.sha256()
    for name, kernel in op.kernels.items():
        code = getattr(inspect.unwrap(kernel.function), "__code__", None)
        file = Path(code.co_filename if code else "")
        digest.update(name.encode() + (file.read_bytes() if file.is_file() else b""))
    return digest.hexdigest()[:16]
