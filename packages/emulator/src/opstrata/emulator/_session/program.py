"""Run a script or a module as `python` itself would, in this process."""

import atexit
import builtins
import pkgutil
import runpy
import sys
import threading
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def run_as_main(program: str, is_module: bool) -> None:
    """The program stays `__main__` afterwards, since its threads and exit handlers may pickle.

    runpy's public functions put the old one back. `_run_module_as_main` is what Python calls.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if is_module:
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
        return
    path = Path(program).absolute()  # Triton reads a kernel's source, perhaps after a chdir.
    if pkgutil.get_importer(str(path)) is not None:  # A folder or a zip file.
        sys.path[0] = str(path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    sys.path[0] = str(path.resolve().parent)
    main.__file__, main.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    exec(compile(path.read_bytes(), path, "exec"), vars(main))


def print_traceback(error: BaseException) -> None:
    """For what the caller of `run_as_main` has caught: from the program's first frame on."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    for own in (globals(), vars(runpy)):
        while frames is not None and frames.tb_frame.f_globals is own:
            frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def finish_as_python_would() -> None:
    """Wait for the program's threads and run its exit handlers, while they still have the GPU.

    Python does both only once the exit status is settled, and has no public name for either.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
