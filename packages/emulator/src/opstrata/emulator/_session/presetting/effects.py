"""Put a preset into effect, and take it out again."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType

from opstrata.emulator._base.cache import cache_folder
from opstrata.emulator._base.imports import on_import
from opstrata.emulator._base.patching import variables_set
from opstrata.emulator._session.extension_ops import with_body
from opstrata.emulator._session.extensions import is_in, standing_in
from opstrata.emulator._session.preset import Preset


@contextmanager
def applied(preset: Preset, extensions: Sequence[str]) -> Iterator[None]:
    """`extensions` are the user's own, whose answers replace the preset's."""
    defaults = {name: value for name, value in preset.environment.items() if name not in os.environ}
    caches = {name: str(cache_folder(name.lower())) for name in preset.caches}
    with ExitStack() as stack:
        stack.enter_context(variables_set(defaults | caches))
        for body in preset._bodies:
            stack.enter_context(with_body(body))
        stack.enter_context(standing_in([*preset.extensions, *extensions]))
        if preset.absent:
            stack.enter_context(_hidden(preset.absent))
        for module, hook in preset._hooks:
            stack.enter_context(_after_import(module, hook))
        yield


@contextmanager
def _hidden(packages: Sequence[str]) -> Iterator[None]:
    """None in `sys.modules` makes an import raise, and `find_spec` answer None."""
    loaded = {name: module for name, module in list(sys.modules.items()) if is_in(name, packages)}
    for name in loaded:
        del sys.modules[name]
    sys.modules.update(dict.fromkeys(packages))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in packages:
            sys.modules.pop(name, None)
        sys.modules.update(loaded)


def _after_import(name: str, hook: Callable[[ModuleType], object]) -> AbstractContextManager[None]:
    def call_unless_namesake(module: ModuleType) -> None:
        if module.__name__ == name:
            hook(module)

    return on_import(name, call_unless_namesake)
