"""`pytest --emulate-gpu h100`: run a project's GPU tests, as they are, on the emulator.

Without that flag it starts nothing, and only skips a test that raises `Unsupported`.
"""

import sys
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from opstrata.emulator._base.findings import Hazard, KernelFault, finding_of
from opstrata.emulator._runtime.news import News
from opstrata.emulator._runtime.session import Session
from opstrata.emulator._session.blame import gap_behind
from opstrata.emulator._session.endings import before_immediate_exit, before_termination
from opstrata.emulator._session.options import AUTOTUNE_MODES, Options, find_platform
from opstrata.emulator._session.process import process_wide
from opstrata.emulator._session.report import ReportFile
from opstrata.emulator._session.suite_summary import SuiteSummary

__all__: list[str] = []

_EMULATION = pytest.StashKey["_Emulation"]()
# What a test's setup found, which is judged together with its call.
_SETUP_NEWS = pytest.StashKey[News]()
_OTHER_OPTIONS = (
    "devices",
    "strict",
    "compile",
    "autotune",
    "extension",
    "preset",
    "allow",
    "report",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("emulator", "running GPU tests on an emulated GPU")
    group.addoption("--emulate-gpu", metavar="NAME", help="a100, h100, h200, b200 or mi300x")
    group.addoption("--emulate-devices", type=int, metavar="N", help="how many GPUs (default 1)")
    group.addoption("--emulate-strict", action="store_true", help="fail a test that has a hazard")
    group.addoption(
        "--emulate-compile",
        action="store_true",
        help="also build each launch for the real GPU, so that one that would not compile fails",
    )
    group.addoption(
        "--emulate-autotune",
        choices=AUTOTUNE_MODES,
        help="run and compare all of an autotuner's configs (default), or run only the first",
    )
    group.addoption(
        "--emulate-extension",
        action="append",
        metavar="NAME",
        help="stand in for this CUDA extension: a module, torch.ops.NAMESPACE, or "
        "FUNCTION=VALUE to give one of its queries an answer",
    )
    group.addoption(
        "--emulate-preset",
        metavar="NAME",
        help="what an engine needs in place of its extensions: vllm, sglang, tokenspeed, or the "
        "path of your own preset's file",
    )
    group.addoption(
        "--emulate-allow",
        action="append",
        metavar="KIND:KERNEL",
        help="list this fault and go on, as in missing_barrier:_topk_*",
    )
    group.addoption(
        "--emulate-report",
        metavar="FILE",
        help="write the launches and findings of all processes as JSON",
    )
    parser.addini("emulate_allow", "faults to allow under --emulate-gpu, as KIND:KERNEL", "args")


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
    if given.emulate_gpu is None:
        for name in _OTHER_OPTIONS:
            value = getattr(given, f"emulate_{name}")
            if value is not None and value is not False:
                raise pytest.UsageError("the other --emulate-* options need --emulate-gpu NAME")
        return
    try:
        options = Options(
            given.emulate_gpu,
            1 if given.emulate_devices is None else given.emulate_devices,
            given.emulate_strict,
            given.emulate_compile,
            tuple(given.emulate_extension or ()),
            (*config.getini("emulate_allow"), *(given.emulate_allow or ())),
            given.emulate_preset,
            given.emulate_autotune or "all",
        ).checked()
        path = given.emulate_report
        report = None if path is None else ReportFile(path, find_platform(options.gpu))
    except ValueError as error:
        raise pytest.UsageError(f"--emulate-gpu: {error}") from None
    _build_machine()
    stack = ExitStack()
    config.add_cleanup(stack.close)
    session = stack.enter_context(process_wide(options))
    emulation = config.stash[_EMULATION] = _Emulation(config, session, report)
    config.pluginmanager.register(emulation)
    if report is not None:
        stack.enter_context(before_termination(emulation.write_report))
        stack.enter_context(before_immediate_exit(emulation.exit_at_once))
        stack.callback(emulation.write_report)  # For a run that ends before its tests begin.


def _build_machine() -> None:
    """Now, so that the first test's time limit does not pay for it."""
    from opstrata.emulator._base.building import BuildError
    from opstrata.emulator._engine.build import built_machine
    from opstrata.emulator._torch.binding import built_device

    try:
        built_machine()
        built_device()
    except BuildError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    report = yield
    raised = None if call.excinfo is None else call.excinfo.value
    news = News()
    if _EMULATION in item.config.stash:
        news = item.config.stash[_EMULATION].attach_news(report, raised)
    if call.when == "setup" and report.passed and not news.faults:
        item.stash[_SETUP_NEWS] = news  # To skip the test now would hide a failure of its call.
        return report
    if call.when == "call":
        news.add(item.stash.get(_SETUP_NEWS, News()))
        report.emulated_launches = news.launches.total()
    _judge(report, raised, news, (str(item.path), (item.location[1] or 0) + 1))
    return report


def _judge(report: Any, raised: BaseException | None, news: News, place: tuple[str, int]) -> None:
    """A fault fails a test. What could not be emulated skips it, unless it fails of itself."""
    if isinstance(raised, KernelFault):
        return
    if news.faults:
        _fail(report, news.faults[0])
    elif raised is None:
        if news.gaps:
            _skip(report, place, news.gaps[0].reason)
    elif (reason := gap_behind(raised, news)) is not None:
        _skip(report, place, reason)
    elif news.gaps and report.failed:
        title, text = "Unsupported, which was caught", "\n".join(map(str, news.gaps))
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection(title, text)
        else:
            report.sections.append((title, text))


def _fail(report: Any, fault: Hazard) -> None:
    afterwards = f"\n\n{report.longreprtext}" if report.failed else ""
    report.outcome, report.longrepr = (
        "failed",
        f"KernelFault, which was caught: {fault}{afterwards}",
    )
    vars(report).pop("wasxfail", None)


def _skip(report: Any, place: tuple[str, int], reason: str) -> None:
    report.outcome, report.longrepr = "skipped", (*place, f"Skipped: not emulated: {reason}")
    vars(report).pop("wasxfail", None)


class _Emulation:
    """The hooks that exist only under --emulate-gpu.

    News travels on the tests' reports, which is how it gets from pytest-xdist's workers to its
    head. What a worker finds outside its tests follows when it ends.
    """

    def __init__(self, config: pytest.Config, session: Session, report: ReportFile | None) -> None:
        self._config, self._session, self._report = config, session, report
        self._summary = SuiteSummary()
        self._outside_tests = News()

    @property
    def _is_worker(self) -> bool:
        return hasattr(self._config, "workerinput")

    def attach_news(self, report: Any, raised: BaseException | None) -> News:
        """Take what happened in one phase of a test, and put it on that phase's report."""
        news = self._session.take_news()
        if isinstance(raised, KernelFault):  # It may be from a block of the test's own.
            news.add(News(faults=[finding_of(raised)]))
        report.emulated_news = news.to_json()
        if report.when == "teardown" and self._session.runtime is not None:
            self._session.runtime.abandon_captures()
        return news

    def write_report(self) -> bool:
        """Unless none is wanted, or it is written already. False if that fails."""
        if self._report is None or self._is_worker:
            return True
        self._gather_outside_tests()
        try:
            self._report.write(self._summary.news)
        except ValueError as error:
            print(error, file=sys.stderr)
            return False
        finally:
            self._report = None
        return True

    def exit_at_once(self, status: int) -> int:
        """That is how a watchdog, such as pytest-timeout's thread, ends a run."""
        self.write_report()
        return status

    def _gather_outside_tests(self) -> None:
        self._outside_tests.add(self._session.take_news())
        self._summary.add(self._outside_tests, test=None)
        self._outside_tests = News()

    def pytest_report_header(self) -> str:
        assert self._session.runtime is not None
        return f"emulated GPU: {self._session.runtime.device_count} x {self._session.gpu.platform}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        news = self._session.take_news()
        self._outside_tests.add(news)
        call = getattr(report, "call", None)
        raised = None if call is None or call.excinfo is None else call.excinfo.value
        if news.faults or report.failed:
            _judge(report, raised, news, (str(collector.path), 1))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "emulated_news"):
            self._summary.add(News.from_json(report.emulated_news), report.nodeid)
        if report.when == "call":
            is_whole_test = not hasattr(report, "context")  # As a subtest's report has.
            launches = getattr(report, "emulated_launches", 0)
            has_passed = report.passed and not hasattr(report, "wasxfail")
            self._summary.count_call(report.nodeid, launches, has_passed and is_whole_test)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})  # A worker that crashed has none.
        if "emulated_news" in output:
            self._outside_tests.add(News.from_json(output.pop("emulated_news")))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """This comes after the last fixtures have been torn down."""
        self._outside_tests.add(self._session.take_news())
        if self._is_worker:
            self._config.workeroutput["emulated_news"] = self._outside_tests.to_json()  # type: ignore[attr-defined]
            return
        has_stray_faults = bool(self._outside_tests.faults)
        self._gather_outside_tests()
        is_written = self.write_report()
        if session.exitstatus == pytest.ExitCode.OK and (has_stray_faults or not is_written):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        terminalreporter.section(f"emulated {self._session.gpu.platform.name}")
        for line in self._summary.lines(has_failed=exitstatus != pytest.ExitCode.OK):
            terminalreporter.line(line)
