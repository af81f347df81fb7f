"""`pytest --emulate-gpu h100`: run a project's GPU tests, as they are, on the emulator.

Without that flag it starts nothing, and only skips a test that raises `Unsupported`.
"""

from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from opstrata.emulator._api import Options
from opstrata.emulator._findings import KernelFault, Unsupported
from opstrata.emulator._process import process_wide
from opstrata.emulator._session import Session, hazard_key

__all__: list[str] = []

_EMULATION = pytest.StashKey["_Emulation"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("emulator", "running GPU tests on an emulated GPU")
    group.addoption("--emulate-gpu", metavar="NAME", help="a100, h100, h200, b200 or mi300x")
    group.addoption("--emulate-devices", type=int, metavar="N", help="how many GPUs (default 1)")
    group.addoption("--emulate-strict", action="store_true", help="fail a test that has a hazard")
    group.addoption(
        "--emulate-compile",
        action="store_true",
        help="also build each launch for the real GPU, so that a kernel that would not fit fails",
    )
    group.addoption(
        "--emulate-extension",
        action="append",
        metavar="NAME",
        help="stand in for this CUDA extension: a module, torch.ops.NAMESPACE, or "
        "FUNCTION=VALUE to give one of its queries an answer",
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Libraries ask for the GPU while they are imported, so it starts before any conftest."""
    _start(early_config, early_config.known_args_namespace)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)  # For when a conftest is what loaded the plugin.


def _start(config: pytest.Config, given: Any) -> None:
    if _EMULATION in config.stash:
        return
    devices, extensions = given.emulate_devices, tuple(given.emulate_extension or ())
    if given.emulate_gpu is None:
        if devices is not None or extensions or given.emulate_strict or given.emulate_compile:
            raise pytest.UsageError("the other --emulate-* options need --emulate-gpu NAME")
        return
    devices = 1 if devices is None else devices
    options = Options(
        given.emulate_gpu, devices, given.emulate_strict, given.emulate_compile, extensions
    )
    try:
        options.checked()
    except ValueError as error:
        raise pytest.UsageError(f"--emulate-gpu: {error}") from None
    _build_machine()
    stack = ExitStack()
    config.add_cleanup(stack.close)
    emulation = config.stash[_EMULATION] = _Emulation(stack.enter_context(process_wide(options)))
    config.pluginmanager.register(emulation)


def _build_machine() -> None:
    """Now, so that the first test's time limit does not pay for it."""
    from opstrata.emulator._engine.build import BuildError, built_library

    try:
        built_library()
    except BuildError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    return (yield from _judged(item.config))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    return (yield from _judged(item.config))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    return (yield from _judged(item.config))


def _judged(config: pytest.Config) -> Generator[None, None, None]:
    """Around one phase of a test. A fault fails it, and what could not be emulated skips it,
    whatever the test made of either."""
    __tracebackhide__ = True
    raised: BaseException | None = None
    try:
        yield
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        raised = error
    faults, reasons = _take_news(config)
    if isinstance(raised, KernelFault):
        raise raised
    if faults:
        raise faults[0] from raised
    if isinstance(raised, Unsupported):
        reasons = [raised]
    if reasons:
        raise pytest.skip.Exception(f"not emulated: {reasons[0]}", _use_item_location=True)
    if raised is not None:
        raise raised


def _take_news(config: pytest.Config) -> tuple[list[KernelFault], list[Unsupported]]:
    if _EMULATION not in config.stash:
        return [], []
    session = config.stash[_EMULATION].session
    news = session.gpu.faults[:], session.unsupported[:]
    session.gpu.faults.clear()
    session.unsupported.clear()
    return news


class _Emulation:
    """The hooks that exist only under --emulate-gpu.

    Findings travel on the reports, which is how they get from pytest-xdist's workers to its head.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self._hazards: dict[str, str] = {}
        self._launch_count = 0

    def pytest_report_header(self) -> str:
        assert self.session.runtime is not None
        return f"emulated GPU: {self.session.runtime.device_count} x {self.session.gpu.platform}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        faults, reasons = _take_news(collector.config)
        if faults and not report.failed:
            report.outcome, report.longrepr, report.result = (
                "failed",
                f"KernelFault: {faults[0]}",
                [],
            )
        elif reasons and report.failed and not faults:
            report.outcome = "skipped"
            report.longrepr = str(collector.path), 1, f"Skipped: not emulated: {reasons[0]}"
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report, gpu = (yield), self.session.gpu
        report.emulated_hazards = {str(hazard_key(hazard)): str(hazard) for hazard in gpu.hazards}
        report.emulated_launches = len(gpu.launches)
        gpu.hazards.clear()
        gpu.launches.clear()
        if call.when == "teardown" and self.session.runtime is not None:
            self.session.runtime.abandon_captures()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._launch_count += getattr(report, "emulated_launches", 0)
        for key, text in getattr(report, "emulated_hazards", {}).items():
            self._hazards.setdefault(key, f"{text}\n  first in {report.nodeid}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section(f"emulated {self.session.gpu.platform.name}")
        for text in self._hazards.values():
            terminalreporter.line(f"hazard: {text}")
        terminalreporter.line(
            f"Launches checked: {self._launch_count}. Hazards: {len(self._hazards)}. "
            "Nothing ran on a GPU."
        )
