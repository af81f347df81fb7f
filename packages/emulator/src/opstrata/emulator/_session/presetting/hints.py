"""Notice an import that fails, and that a built-in preset would have answered."""

import functools
import importlib.abc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from opstrata.emulator._base.imports import finding
from opstrata.emulator._runtime.news import News
from opstrata.emulator._runtime.session import Session
from opstrata.emulator._session.extensions import is_in, modules_in
from opstrata.emulator._session.presetting.files import BUILT_IN, load_preset, locate_preset


@contextmanager
def suggesting_presets(session: Session) -> Iterator[None]:
    """Such an import leaves a hint in the session's news, and in an error that ends the block."""
    finder = _Finder(session)
    with finding(finder):
        try:
            yield
        except ImportError as error:
            if error.name in finder.hints:
                _add_hint(error, finder.hints[error.name])
            raise


@functools.cache
def _answered_modules() -> dict[str, list[str]]:
    return {name: modules_in(load_preset(locate_preset(name)).extensions) for name in BUILT_IN}


def _add_hint(error: ImportError, hint: str) -> None:
    if hint not in str(error):
        error.msg = f"{error}; {hint}"


class _Finder(importlib.abc.MetaPathFinder):
    """It comes after the stand-ins' finder, so it is not asked for what is answered already."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._answered = _answered_modules()
        self.hints: dict[str, str] = {}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        preset = self._preset_for(fullname)
        if preset is None:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(fullname, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, lambda: self._suggest(preset, fullname))
                return spec
        self._suggest(preset, fullname)
        return None

    def _preset_for(self, module: str) -> str | None:
        """Many projects look for libraries such as flashinfer, so the engine must be in use."""
        for preset, packages in BUILT_IN.items():
            if is_in(module, self._answered[preset]):
                if is_in(module, packages) or any(each in sys.modules for each in packages):
                    return preset
        return None

    def _suggest(self, preset: str, module: str) -> str:
        self.hints[module] = (
            f"{module} cannot be imported here, and a preset stands in for it: use --preset "
            f"{preset}, pytest's --emulate-preset {preset}, or emulate(preset={preset!r})"
        )
        self._session.record(News(hints=[self.hints[module]]))
        return self.hints[module]


class _Loader(importlib.abc.Loader):
    """For an extension that is installed, which may still fail for lack of CUDA's libraries."""

    def __init__(self, loader: Any, suggest: Callable[[], str]) -> None:
        self._loader, self._suggest = loader, suggest

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        with self._suggesting():
            return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        with self._suggesting():
            self._loader.exec_module(module)

    @contextmanager
    def _suggesting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            hint = self._suggest()
            if isinstance(error, ImportError):
                _add_hint(error, hint)
            raise
