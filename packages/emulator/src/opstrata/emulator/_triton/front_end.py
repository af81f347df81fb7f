"""Builds that differ only in their warps and stages share one run of Triton's front end."""

from collections.abc import Hashable
from typing import Any

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._triton.backend import is_emulating
from opstrata.emulator._triton.package import Triton

_LATER_OPTIONS = ("num_warps", "num_stages")
_MOST_KEPT = 32


class _WatchedOptions:
    """Notes whether a kernel asks for its warps or stages, as `tl.extra.cuda.num_warps` does."""

    def __init__(self, options: Any) -> None:
        self._options = options
        self.was_asked_for_later_option = False

    def __getattr__(self, name: str) -> Any:
        self.was_asked_for_later_option |= name in _LATER_OPTIONS
        return getattr(self._options, name)


def front_end_patch(triton: Triton) -> Patch:
    real_make_ir = triton.compiler.ASTSource.make_ir
    kept: dict[Hashable, str] = {}

    def make_ir(source: Any, target: Any, options: Any, *others: Any) -> Any:
        if not is_emulating() or triton.knobs.compilation.always_compile:
            return real_make_ir(source, target, options, *others)
        earlier = {name: each for name, each in vars(options).items() if name not in _LATER_OPTIONS}
        variables = triton.compiler.get_cache_invalidating_env_vars()
        key = source.hash(), source.fn.fn.__code__.co_filename, repr((target, earlier, variables))
        if (text := kept.get(key)) is not None:
            return triton.parse(text, context=others[-1])
        watched = _WatchedOptions(options)
        module = real_make_ir(source, target, watched, *others)
        if not watched.was_asked_for_later_option:
            kept[key] = str(module)
            for oldest in list(kept)[:-_MOST_KEPT]:
                kept.pop(oldest, None)
        return module

    return triton.compiler.ASTSource, "make_ir", make_ir
