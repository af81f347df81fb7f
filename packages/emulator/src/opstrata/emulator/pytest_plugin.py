"""`pytest --emulate-gpu h100`: run a project's GPU tests, as they are, on the emulator.

Without that flag it starts nothing, and only skips a test that raises `Unsupported`.
"""

from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from opstrata.emulator._base.findings import KernelFault, Unsupported
from opstrata.emulator._runtime.session import Session, hazard_key
from opstrata.emulator._session.api import Options
from opstrata.emulator._session.process import process_wide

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
    from opstrata.emulator._base.building import BuildError
    from opstrata.emulator._engine.build import built_machine

    try:
        built_machine()
    except BuildError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    """A fault fails a test, and what could not be emulated skips it, whatever it made of either."""
    report = yield
    raised = None if call.excinfo is None else call.excinfo.value
    faults, reasons = _take_news(item.config)
    if isinstance(raised, KernelFault):
        return report
    if faults:
        _fail(report, faults[0])
    elif isinstance(raised, Unsupported) or reasons:
        reason = raised if isinstance(raised, Unsupported) else reasons[0]
        _skip(report, str(item.path), (item.location[1] or 0) + 1, reason)
    return report


def _fail(report: Any, fault: KernelFault) -> None:
    afterwards = f"\n\n{report.longreprtext}" if report.failed else ""
    report.outcome, report.longrepr = (
        "failed",
        f"KernelFault, which was caught: {fault}{afterwards}",
    )
    vars(report).pop("wasxfail", None)


def _skip(report: Any, file: str, line: int, reason: BaseException) -> None:
    report.outcome, report.longrepr = "skipped", (file, line, f"Skipped: not emulated: {reason}")
    vars(report).pop("wasxfail", None)


def _take_news(config: pytest.Config) -> tuple[list[KernelFault], list[Unsupported]]:
    if _EMULATION not in config.stash:
        return [], []
    session = config.stash[_EMULATION].session
    faults, session.gpu.faults = session.gpu.faults, []
    return faults, session.take_unsupported()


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
        if faults:
            _fail(report, faults[0])
        elif reasons and report.failed:
            _skip(report, str(collector.path), 1, reasons[0])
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
