"""Share one session among a tree of processes, so that each sees what its descendants find.

They have one temporary folder. Each process but the first writes a journal there, and each reads
the journals of all its descendants, so nothing is lost if a process between them is killed.
"""

import json
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opstrata.emulator._base.findings import (
    KernelFault,
    finding_from_json,
    finding_of,
    finding_to_json,
)
from opstrata.emulator._base.patching import variables_set
from opstrata.emulator._runtime.news import News
from opstrata.emulator._runtime.session import Launch, Session
from opstrata.emulator._session.journal import Reader, Record, Writer

_VARIABLE = "OPSTRATA_EMULATOR_FAMILY"


class Family:
    """This process's place in the tree. It is the session's `Relatives`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._folder: Path | None = None  # Made when the first child needs it.
        self._is_handed_down = False
        self._start_below([])

    def _start_below(self, ancestors: list[str]) -> None:
        self._name, self._ancestors = uuid.uuid4().hex, ancestors
        self._lock = threading.RLock()
        self._writer: Writer | None = None
        self._readers: dict[Path, Reader] = {}
        # The listed faults of this process and its descendants, by the names that journals use.
        self._faults: dict[str, KernelFault] = {}
        self._withdrawn: set[str] = set()

    def make_folder(self) -> None:
        with self._lock:
            if self._folder is None:
                self._folder = Path(tempfile.mkdtemp(prefix="opstrata-emulator-"))

    def remove_folder(self) -> None:
        if self._folder is not None and not self._ancestors:
            shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def handed_down(self) -> Iterator[None]:
        """Within the block, a new Python process can `join_spawning_parent`."""
        self.make_folder()
        self._is_handed_down = True
        try:
            with variables_set({_VARIABLE: self._address()}):
                yield
        finally:
            self._is_handed_down = False

    def _address(self) -> str:
        return json.dumps([str(self._folder), [*self._ancestors, self._name]])

    def join_spawning_parent(self) -> None:
        folder, ancestors = json.loads(os.environ[_VARIABLE])
        self._folder = Path(folder)
        self._start_below(ancestors)

    def join_forking_parent(self) -> None:
        self._start_below([*self._ancestors, self._name])
        if self._is_handed_down:
            os.environ[_VARIABLE] = self._address()

    def tell(self, news: News) -> None:
        self._write({"news": news.to_json()})

    def tell_launch(self, launch: Launch) -> None:
        self._write(launch)

    def tell_fault(self, fault: KernelFault) -> None:
        name = uuid.uuid4().hex
        with self._lock:
            self._faults[name] = fault
            self._write({"fault": finding_to_json(finding_of(fault)), "name": name})

    def withdraw_cleared_faults(self) -> None:
        with self._lock:
            listed = set(self._session.listed("faults"))
            for name, fault in list(self._faults.items()):
                if fault not in listed:
                    del self._faults[name]
                    self._write({"withdrawn": name})

    def _write(self, entry: Record | Launch) -> None:
        if self._folder is None or not self._ancestors:
            return
        # The folder is gone if this process has outlived the first one's session.
        with self._lock, suppress(FileNotFoundError):
            if self._writer is None or self._writer.is_full:
                self._writer = Writer(self._folder, self._ancestors)
            if isinstance(entry, Launch):
                self._writer.count(entry)
            else:
                self._writer.append(entry)

    def catch_up(self) -> None:
        if self._folder is None:
            return
        with self._lock, suppress(FileNotFoundError):
            for file in self._folder.glob("*.jsonl"):
                if file not in self._readers:
                    self._readers[file] = Reader(file, self._name)
                records, launches = self._readers[file].read()
                for record in records:
                    self._take_in(record)
                for launch, count in launches.items():
                    self._session.take_in_launches(launch, count)

    def _take_in(self, record: Record) -> None:
        faults = self._session.listed("faults")
        if "news" in record:
            self._session.take_in(News.from_json(record["news"]))
        elif "fault" in record and record["name"] not in self._withdrawn:
            fault = self._faults[record["name"]] = KernelFault(finding_from_json(record["fault"]))
            faults.append(fault)
        elif "withdrawn" in record:
            # It is remembered, since the fault itself may be in a journal that is read later.
            self._withdrawn.add(record["withdrawn"])
            if record["withdrawn"] in self._faults:
                faults.remove(self._faults.pop(record["withdrawn"]))


# Those of the sessions that are running.
_families: list[Family] = []


@contextmanager
def sharing(session: Session) -> Iterator[Family]:
    """Within the block, what a forked child finds in this session reaches this process."""
    family = Family(session)
    session.share_with(family)
    _families.append(family)
    try:
        yield family
    finally:
        _families.remove(family)
        session.catch_up()
        session.share_with(None)
        family.remove_folder()


def remove_folders() -> None:
    """For a process that is about to be killed, and so will not leave its blocks."""
    for family in _families:
        family.remove_folder()


def _before_fork() -> None:
    for family in _families:
        family.make_folder()


def _after_fork_in_child() -> None:
    for family in _families:
        family.join_forking_parent()


if hasattr(os, "register_at_fork"):  # pytest imports this on any system.
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
