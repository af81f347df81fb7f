"""The files through which a process tells its ancestors what it finds, as it finds it.

NAME.jsonl has one record on each line, and only grows. Its first line names the writer's ancestors.
NAME.counts has a counter for each "launch" record, in their order. It is mapped into the writer's
memory, so a launch costs no system call and no space, and is counted even if the writer is killed.
"""

import array
import json
import mmap
import uuid
from pathlib import Path
from typing import Any

from opstrata.emulator._runtime.session import Launch

Record = dict[str, Any]

_COUNTERS = 2**14
_COUNTER_BYTES = 8


class Writer:
    """A new journal in `folder`."""

    def __init__(self, folder: Path, ancestors: list[str]) -> None:
        self._records = folder / f"{uuid.uuid4().hex}.jsonl"
        self._places: dict[Launch, int] = {}
        with self._records.with_suffix(".counts").open("x+b", buffering=0) as counts:
            counts.write(bytes(_COUNTERS * _COUNTER_BYTES))
            # The mapping keeps the lock, so a reader who can take it knows that no more will come.
            _try_to_lock(counts.fileno(), is_writer=True)
            self._counters = memoryview(mmap.mmap(counts.fileno(), 0)).cast("q")
        self.append({"ancestors": ancestors})

    @property
    def is_full(self) -> bool:
        return len(self._places) == _COUNTERS

    def append(self, record: Record) -> None:
        with self._records.open("a", encoding="utf-8") as records:
            records.write(json.dumps(record) + "\n")

    def count(self, launch: Launch) -> None:
        if launch not in self._places:
            self.append({"launch": [launch.kernel, launch.grid, launch.device]})
            self._places[launch] = len(self._places)
        self._counters[self._places[launch]] += 1


class Reader:
    """Follows the journal in `file`, if its writer descends from the process named `reader`."""

    def __init__(self, file: Path, reader: str) -> None:
        self._file, self._reader = file, reader
        self._position = 0
        self._counts: dict[Launch, int] = {}
        self._is_finished = False

    def read(self) -> tuple[list[Record], dict[Launch, int]]:
        """The records, and how often each launch has run, since the last call."""
        if self._is_finished:
            return [], {}
        with self._file.with_suffix(".counts").open("rb") as counts:
            self._is_finished = _try_to_lock(counts.fileno(), is_writer=False)
            records = []
            for record in self._new_records():
                if "ancestors" in record and self._reader not in record["ancestors"]:
                    self._is_finished = True
                    return [], {}
                if "launch" in record:
                    kernel, grid, device = record["launch"]
                    self._counts[Launch(kernel, tuple(grid), device)] = 0
                records.append(record)
            totals = array.array("q", counts.read(len(self._counts) * _COUNTER_BYTES))
        launches = {}
        for (launch, before), total in zip(self._counts.items(), totals, strict=True):
            if total > before:
                launches[launch] = total - before
                self._counts[launch] = total
        return records, launches

    def _new_records(self) -> list[Record]:
        with self._file.open("rb") as records:
            records.seek(self._position)
            *lines, _still_being_written = records.read().split(b"\n")
        self._position += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]


def _try_to_lock(descriptor: int, is_writer: bool) -> bool:
    import fcntl  # Only now, since pytest imports this module on any system.

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if is_writer else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
