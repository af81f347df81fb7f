"""Import what a command line names: modules, files, and the objects in them."""

import functools
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from opstrata.harness.errors import UsageError, unknown
from opstrata.harness.lookup import load_catalogue


def load_modules(targets: Iterable[str]) -> list[ModuleType]:
    """Import each module name or Python file, so that its ops and kernels are registered."""
    load_catalogue()
    return [_load(target, f"--load {target}") for target in targets]


def _load(target: str, what: str) -> ModuleType:
    path = Path(target)
    is_file = path.suffix == ".py" or path.is_file()
    if is_file and not path.is_file():
        raise UsageError(f"{what}: there is no file {target}")
    folder = str(path.resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return _import_file(path.resolve()) if is_file else importlib.import_module(target)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what}: {error_in_users_code(error)}") from error


def error_in_users_code(error: BaseException) -> str:
    """The error, and the innermost line that it passed through outside the libraries."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        text = f'it exits the program ({error.code!r}); put that under `if __name__ == "__main__":`'
    libraries = {*sys.stdlib_module_names, "opstrata", "torch", "triton"}
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in libraries and not file.startswith("<"):
            return f"{text} ({file}:{line})"
    return text


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    # Triton and pickle look a function's module up by name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def names_an_object(text: str) -> bool:
    """As "kernels.py:launcher" does, and the op "acme::scale" does not."""
    return ":" in text and "::" not in text


def module_of(text: str) -> ModuleType:
    """The module of "file.py:name" or "package.module:name"."""
    return _load(text.rpartition(":")[0], text)


def find_object(text: str, modules: Sequence[ModuleType] = ()) -> Any:
    """What "file.py:name" or "package.module:name" names, or a bare name in these modules."""
    if names_an_object(text):
        modules = [module_of(text)]
    first, *rest = text.rpartition(":")[2].split(".")
    for module in modules:
        if hasattr(module, first):
            try:
                return functools.reduce(getattr, rest, getattr(module, first))
            except AttributeError as error:
                raise UsageError(f"{text}: {error}") from None
    if not modules:
        raise UsageError(f"there is nowhere to look for {text!r}; write it as FILE.py:{text}")
    public = [name for module in modules for name in vars(module) if not name.startswith("__")]
    raise unknown("name", first, public)
