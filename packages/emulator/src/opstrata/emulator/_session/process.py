"""Emulate a GPU for a whole process, and for the Python processes that it starts."""

import atexit
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from opstrata.emulator._runtime.session import Session
from opstrata.emulator._session.api import Options

_VARIABLE = "OPSTRATA_EMULATOR_OPTIONS"
_GAP_LOG = "OPSTRATA_EMULATOR_GAP_LOG"
_CHILDREN = str(Path(__file__).with_name("_children"))

# The emulation that this process took over from its parent, if it did.
_inherited = ExitStack()


@contextmanager
def process_wide(options: Options) -> Iterator[Session]:
    _inherited.close()
    with options.started() as session, tempfile.NamedTemporaryFile(prefix="opstrata-gaps-") as log:
        session.gap_log = Path(log.name)
        with _handed_down(options, session.gap_log):
            yield session


@contextmanager
def _handed_down(options: Options, gap_log: Path) -> Iterator[None]:
    """Within the block, a new Python process starts with the same GPU."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables = {
        _VARIABLE: options.to_json(),
        _GAP_LOG: str(gap_log),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([_CHILDREN, *paths])),
    }
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def inherit() -> None:
    """Start the parent's GPU in this process, until it exits or starts one of its own."""
    if _VARIABLE not in os.environ:
        return
    session = _inherited.enter_context(Options.from_json(os.environ[_VARIABLE]).started())
    session.gap_log = Path(os.environ[_GAP_LOG])
    atexit.register(_end_inherited, session)


def _end_inherited(session: Session) -> None:
    _inherited.close()
    print_findings(session)
    if session.gpu.faults:
        sys.stdout.flush()
        os._exit(1)  # By now there is no other way to change the exit status.


def print_findings(session: Session, already_shown: BaseException | None = None) -> None:
    """The hazards, and the faults that the program swallowed."""
    for hazard in session.gpu.hazards:
        print(f"hazard: {hazard}", file=sys.stderr)
    for fault in session.gpu.faults:
        if str(fault) != str(already_shown):
            print(f"KernelFault: {fault}", file=sys.stderr, flush=True)
