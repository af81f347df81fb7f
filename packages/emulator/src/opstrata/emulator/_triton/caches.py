"""Keep what Triton remembers under the emulator apart from what it remembers on a GPU."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from opstrata.emulator._base import gpus
from opstrata.emulator._base.patching import Patch
from opstrata.emulator._runtime.session import current_session
from opstrata.emulator._triton.backend import is_emulating
from opstrata.emulator._triton.driver import run_once
from opstrata.emulator._triton.package import Triton

_KEPT_APART = "_opstrata_emulated"


def cache_patches(triton: Triton) -> list[Patch]:
    tuner = triton.autotuner.Autotuner
    return [
        _apart(
            triton.jit.JITFunction, "device_caches", lambda f: defaultdict(f.create_binder), _scope
        ),
        _apart(tuner, "cache", lambda _: {}, _scope_of_choices),
        _hidden(tuner, "cache_results", False),  # A choice made with no timing must not be saved.
        _hidden(tuner, "do_bench", run_once),
    ]


def _scope() -> Hashable:
    """Builds last from one block to the next, for as long as this is the same."""
    session = current_session()
    assert session is not None
    arch = gpus.triton_arch(session.gpu.platform)
    return arch, is_emulating(), session.compiles


def _scope_of_choices() -> Hashable:
    """A config that was taken untried is no choice for a block that tries each."""
    session = current_session()
    assert session is not None
    return _scope(), session.tries_each_config


def _apart(
    owner: type, name: str, create: Callable[[Any], Any], scope: Callable[[], Hashable]
) -> Patch:
    """A property on the class comes before the instance's own attribute, which stays untouched."""

    def read(instance: Any) -> Any:
        kept, key = vars(instance).setdefault(_KEPT_APART, {}), scope()
        if key not in kept:
            kept[key] = create(instance)
        return kept[key]

    def write(instance: Any, value: Any) -> None:
        if name in vars(instance):
            vars(instance).setdefault(_KEPT_APART, {})[scope()] = value
        else:  # Its constructor.
            vars(instance)[name] = value

    return owner, name, property(read, write)


def _hidden(owner: type, name: str, value: Any) -> Patch:
    def write(instance: Any, own: Any) -> None:
        vars(instance)[name] = own

    return owner, name, property(lambda _: value, write)
