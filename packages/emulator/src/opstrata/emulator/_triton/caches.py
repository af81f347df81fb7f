"""Keep what Triton remembers under the emulator apart from what it remembers on a GPU."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from opstrata.emulator._base import gpus
from opstrata.emulator._base.patching import Patch, patched
from opstrata.emulator._runtime.session import current_session
from opstrata.emulator._triton.backend import is_emulating
from opstrata.emulator._triton.driver import run_once
from opstrata.emulator._triton.package import Triton

_KEPT_APART = "_opstrata_emulated"


def cache_patches(triton: Triton) -> list[Patch]:
    tuner = triton.autotuner.Autotuner
    return [
        _apart(triton.jit.JITFunction, "device_caches", lambda f: defaultdict(f.create_binder)),
        _apart(tuner, "cache", lambda _: {}),
        _hidden(tuner, "cache_results", False),  # A choice made with no timing must not be saved.
        _hidden(tuner, "do_bench", run_once),
        (tuner, "run", _running_one_config(tuner.run)),
    ]


def _scope() -> Hashable:
    """Builds and choices last from one block to the next, for as long as this is the same."""
    session = current_session()
    assert session is not None
    return gpus.triton_arch(session.gpu.platform), is_emulating(), session.compiles


def _apart(owner: type, name: str, create: Callable[[Any], Any]) -> Patch:
    """A property on the class comes before the instance's own attribute, which stays untouched."""

    def read(instance: Any) -> Any:
        kept, key = vars(instance).setdefault(_KEPT_APART, {}), _scope()
        if key not in kept:
            kept[key] = create(instance)
        return kept[key]

    def write(instance: Any, value: Any) -> None:
        if name in vars(instance):
            vars(instance).setdefault(_KEPT_APART, {})[_scope()] = value
        else:  # Its constructor.
            vars(instance)[name] = value

    return owner, name, property(read, write)


def _hidden(owner: type, name: str, value: Any) -> Patch:
    def write(instance: Any, own: Any) -> None:
        vars(instance)[name] = own

    return owner, name, property(lambda _: value, write)


def _running_one_config(real_run: Callable[..., Any]) -> Callable[..., Any]:
    """Under a probe that names a config, try that one alone and remember nothing.

    It is tried before it is used, as on a GPU, which is what shows a missing `restore_value`.
    """

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        session = current_session()
        if session is None or session.probe.config is None:
            return real_run(tuner, *args, **kwargs)
        number, real_prune, real_bench = session.probe.config, tuner.prune_configs, tuner._bench
        chosen = []

        def prune(arguments: Any) -> Any:
            configs = list(real_prune(arguments))
            chosen.append(configs[number % len(configs)])
            session.configs.append((chosen[-1], len(configs)))
            return configs

        def bench(*args: Any, config: Any, **meta: Any) -> Any:
            if config is not chosen[-1]:
                return [float("inf")] * 3
            return real_bench(*args, config=config, **meta)

        remembered, tuner.cache = tuner.cache, {}
        try:
            with patched([(tuner, "prune_configs", prune), (tuner, "_bench", bench)]):
                return real_run(tuner, *args, **kwargs)
        finally:
            tuner.cache = remembered

    return run
