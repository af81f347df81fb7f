"""Act on a library when it is imported, so that the emulator need not import it first."""

import functools
import importlib.abc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from opstrata.emulator._base.patching import Patch, patched


@contextmanager
def finding(finder: importlib.abc.MetaPathFinder) -> Iterator[None]:
    """Within the block, imports ask this finder first."""
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)


@contextmanager
def patched_on_import(name: str, make_patches: Callable[[Any], list[Patch]]) -> Iterator[None]:
    """Within the block, each module of this name has the patches that are made for it."""
    with ExitStack() as stack:
        patch = on_import(name, lambda module: stack.enter_context(patched(make_patches(module))))
        stack.enter_context(patch)
        yield


@contextmanager
def on_import(name: str, then: Callable[[ModuleType], object]) -> Iterator[None]:
    """Call `then` with each module of this name, in any package, that is or becomes imported."""
    for loaded in _loaded_names(name, len(sys.modules), next(reversed(sys.modules))):
        if isinstance(module := sys.modules.get(loaded), ModuleType):
            then(module)
    with finding(_Watcher(name, then)):
        yield


@functools.lru_cache(maxsize=32)
def _loaded_names(name: str, count: int, latest: str) -> list[str]:
    """`count` and `latest` show that nothing was imported since: verify starts a block per case."""
    return [loaded for loaded in list(sys.modules) if _is_named(loaded, name)]


def _is_named(full_name: str, name: str) -> bool:
    return full_name == name or full_name.endswith("." + name)


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self.name, self.then = name, then

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _is_named(fullname, self.name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(fullname, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _WatchedLoader(spec.loader, self)
                return spec
        return None


class _WatchedLoader(importlib.abc.Loader):
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.then(module)
