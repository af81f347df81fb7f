"""Emulate a GPU for a whole process, and for the Python processes that it starts."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from opstrata.emulator._base.patching import patched, variables_set
from opstrata.emulator._runtime.news import News
from opstrata.emulator._runtime.session import Session, report_races
from opstrata.emulator._session.blame import unsupported_in
from opstrata.emulator._session.family import Family, sharing
from opstrata.emulator._session.options import Options

_VARIABLE = "OPSTRATA_EMULATOR_OPTIONS"
_CHILDREN = str(Path(__file__).with_name("_children"))

# The emulation that this process took over from its parent, if it did.
_inherited = ExitStack()


@contextmanager
def process_wide(options: Options) -> Iterator[Session]:
    """The first process of a tree: what it and its children find goes no further up."""
    atexit.unregister(_end_inherited)
    _inherited.close()
    with (
        options.started() as session,
        sharing(session) as family,
        _handed_down(options, session, family),
    ):
        yield session


@contextmanager
def _handed_down(options: Options, session: Session, family: Family) -> Iterator[None]:
    """Within the block, a new Python process starts with the same GPU."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables = {
        _VARIABLE: options.to_json(),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([_CHILDREN, *paths])),
    }
    with variables_set(variables), family.handed_down(), _watching_workers(session):
        yield


def inherit() -> None:
    """Start the parent's GPU in this process, until it exits or starts one of its own."""
    if _VARIABLE not in os.environ:
        return
    session = _inherited.enter_context(Options.from_json(os.environ[_VARIABLE]).started())
    family = _inherited.enter_context(sharing(session))
    family.join_spawning_parent()
    _inherited.enter_context(family.handed_down())
    _inherited.enter_context(_watching_workers(session))
    atexit.register(_end_inherited, session)


def _end_inherited(session: Session) -> None:
    """This was registered before the program began, so it runs after the program's handlers."""
    uncaught = getattr(sys, "last_value", None)
    if uncaught is not None:
        record_ending(session, uncaught)
    _inherited.close()
    for fault in session.gpu.faults:
        if str(fault) != str(uncaught):
            print(f"KernelFault: {fault}", file=sys.stderr, flush=True)
    if session.gpu.faults:
        sys.stdout.flush()
        os._exit(1)  # By now there is no other way to change the exit status.


def record_ending(session: Session, error: BaseException) -> None:
    """Let the ancestors know, if this child is ending on something that is unsupported."""
    if isinstance(error, SystemExit) and not error.code:
        return
    if (cause := unsupported_in(error)) is not None:
        session.record(News(fatal_gaps=[str(cause)]))


@contextmanager
def _watching_workers(session: Session) -> Iterator[None]:
    """multiprocessing prints what ends a worker, and has no public hook that is shown it."""
    real_bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]

    def bootstrap(worker: Any, *args: Any, **kwargs: Any) -> Any:
        real_run = worker.run

        def run() -> None:
            try:
                real_run()
            except BaseException as error:
                record_ending(session, error)
                raise
            report_races()  # A forked worker never leaves its block.

        worker.run = run
        return real_bootstrap(worker, *args, **kwargs)

    with patched([(BaseProcess, "_bootstrap", bootstrap)]):
        yield
