"""Triton's autotuner, with no clock: it tries configs to check them, and takes the first."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opstrata.emulator._analysis.agreement import Disagreement, disagreements
from opstrata.emulator._analysis.trials import Leftovers, Trial
from opstrata.emulator._base.cost import Step
from opstrata.emulator._base.findings import Hazard, Kind
from opstrata.emulator._base.patching import Patch, patched
from opstrata.emulator._engine.saved_pages import without_modes
from opstrata.emulator._runtime.estimating import Estimation
from opstrata.emulator._runtime.session import Session, current_session
from opstrata.emulator._triton.package import Triton

_CHOSEN, _PASSED_OVER = [1.0] * 3, [float("inf")] * 3  # Times, at the three quantiles.
_ONLY_FIRST = 'with autotune="first" only its first config was estimated'


@dataclass
class _Tuning:
    """One call of an autotuned kernel. `first` is the first config that has run."""

    has_chosen: bool = False
    first: tuple[Any, Trial] | None = None
    leftovers: Leftovers = field(default_factory=Leftovers)
    estimates: dict[str, Step] = field(default_factory=dict)  # By config, during an estimate.


class _Thread(threading.local):
    tuning: _Tuning | None = None
    trial: Trial | None = None


_thread = _Thread()


def current_trial() -> Trial | None:
    """What a launch belongs to, if it is an autotuner's try of a config."""
    return _thread.trial


def tuning_patches(triton: Triton) -> list[Patch]:
    tuner_class = triton.autotuner.Autotuner
    real_run, real_bench = tuner_class.run, tuner_class._bench

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        session = current_session()
        if session is not None and session.probe.config is not None:
            return _run_one_config(session, real_run, tuner, args, kwargs)
        if session is not None and session.estimation is not None:
            return _run_best_estimated(session.estimation, real_run, tuner, args, kwargs)
        with patched([(_thread, "tuning", _Tuning())]):
            return real_run(tuner, *args, **kwargs)

    def bench(tuner: Any, *args: Any, config: Any, **meta: Any) -> Any:
        session, tuning = current_session(), _thread.tuning
        if session is None or tuning is None:
            return real_bench(tuner, *args, config=config, **meta)
        if not session.tries_each_config:
            if tuning.has_chosen or not _fits(
                triton, tuner, args, meta | config.all_kwargs(), config
            ):
                return _PASSED_OVER
            tuning.has_chosen = True
            return _CHOSEN
        if session.estimation is not None:
            return _estimate_config(
                session.estimation, tuning, real_bench, tuner, config, args, meta
            )
        trial = Trial()
        with tuning.leftovers.hidden_from(trial), patched([(_thread, "trial", trial)]):
            times = real_bench(tuner, *args, config=config, **meta)
        if trial.kernel is not None:
            with without_modes():
                _check(session, tuning, tuner, config, trial)
        return times

    return [(tuner_class, "run", run), (tuner_class, "_bench", bench)]


def _fits(triton: Triton, tuner: Any, args: Any, kwargs: dict[str, Any], config: Any) -> bool:
    """Whether the autotuner would time it. It is built, and not launched."""
    if config.pre_hook is not None:  # It may set the block of a descriptor.
        config.pre_hook(tuner.nargs | kwargs)
    try:
        tuner.fn.run(*args, **kwargs | {"warmup": True})._init_handles()
    except (
        triton.errors.OutOfResources,
        triton.module("compiler.errors").CompileTimeAssertionFailure,
    ):
        return False
    return True


def _check(session: Session, tuning: _Tuning, tuner: Any, config: Any, trial: Trial) -> None:
    """Hold the config to the first one."""
    if tuning.first is None or trial.had_other_inputs_than(tuning.first[1]):
        tuning.first = config, trial
        return
    first_config, first = tuning.first
    for found in disagreements(first, trial):
        assert trial.kernel is not None
        code, message = tuner.base_fn.__code__, _message(found, first_config, config)
        place = trial.kernel.name, code.co_filename, code.co_firstlineno
        finding = Hazard(Kind.CONFIG_MISMATCH, message, *place, tensor=found.tensor)
        if found.doubt is None:
            session.raise_unless_allowed(finding)
        else:
            session.hazard(finding)


def _message(found: Disagreement, first: Any, other: Any) -> str:
    ours, theirs = first.all_kwargs(), other.all_kwargs()
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    one, two = (", ".join(f"{name}={each.get(name)}" for name in names) for each in (ours, theirs))
    doubt = "" if found.doubt is None else f", which is safe only if {found.doubt}"
    return (
        f"offset {found.offset} of {found.tensor or 'a tensor'} is {found.values[0]:g} with {one} "
        f"and {found.values[1]:g} with {two}, and {found.elements} of its elements differ{doubt}; "
        "on a GPU the autotuner may choose either"
    )


def _run_one_config(
    session: Session, real_run: Callable[..., Any], tuner: Any, args: Any, kwargs: Any
) -> Any:
    """For a probe that names a config: try that one alone, and remember nothing.

    It is tried before it is used, as on a GPU, which is what shows a missing `restore_value`.
    """
    number, real_prune, real_bench = session.probe.config, tuner.prune_configs, tuner._bench
    assert number is not None
    chosen = []

    def prune(arguments: Any) -> Any:
        configs = list(real_prune(arguments))
        chosen.append(configs[number % len(configs)])
        session.configs.append((chosen[-1], len(configs)))
        return configs

    def bench(*args: Any, config: Any, **meta: Any) -> Any:
        return real_bench(*args, config=config, **meta) if config is chosen[-1] else _PASSED_OVER

    remembered, tuner.cache = tuner.cache, {}
    try:
        with patched([(tuner, "prune_configs", prune), (tuner, "_bench", bench)]):
            return real_run(tuner, *args, **kwargs)
    finally:
        tuner.cache = remembered


def _run_best_estimated(
    estimation: Estimation, real_run: Callable[..., Any], tuner: Any, args: Any, kwargs: Any
) -> Any:
    """Its choices last for this estimate alone, since no config has been checked."""
    tuning, before = _Tuning(), estimation.last
    remembered, tuner.cache = tuner.cache, estimation.choices.setdefault(tuner, {})
    try:
        with patched([(_thread, "tuning", tuning)]):
            returned = real_run(tuner, *args, **kwargs)
    finally:
        tuner.cache = remembered
    step = estimation.last
    if step is not None and step is not before:
        untried = len(tuner.configs) > 1 and tuning.has_chosen
        doubts = (*step.doubts, _ONLY_FIRST) if untried else step.doubts
        estimation.amend_last(configs=tuning.estimates, doubts=doubts)
    return returned


def _estimate_config(
    estimation: Estimation,
    tuning: _Tuning,
    real_bench: Callable[..., Any],
    tuner: Any,
    config: Any,
    args: Any,
    meta: Any,
) -> list[float]:
    def bench(call: Callable[[], object], **_: Any) -> list[float]:
        launches = [step for step in estimation.try_out(call) if step.lines]
        if launches:
            name = " ".join(f"{key}={value}" for key, value in config.all_kwargs().items())
            tuning.estimates[name] = launches[-1]
        return [sum(step.us for step in launches) / 1000] * 3

    with patched([(type(tuner), "do_bench", staticmethod(bench))]):
        times: list[float] = real_bench(tuner, *args, config=config, **meta)
    return times
