"""Run a Python program on an emulated GPU: `python -m opstrata.emulator --gpu h100 script.py`."""

import argparse
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from opstrata.emulator._base.findings import KernelFault, Unsupported, finding_of
from opstrata.emulator._runtime.news import Gap, News
from opstrata.emulator._runtime.session import Session
from opstrata.emulator._session.blame import gap_behind
from opstrata.emulator._session.endings import before_immediate_exit, before_termination
from opstrata.emulator._session.options import AUTOTUNE_MODES, Options, find_platform
from opstrata.emulator._session.process import process_wide, record_ending
from opstrata.emulator._session.program import finish_as_python_would, print_traceback, run_as_main
from opstrata.emulator._session.report import ReportFile

_UNSUPPORTED = 77  # What test harnesses take for "skipped".


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m opstrata.emulator",
        description="Run a Python program on an emulated GPU, with each Triton launch checked.",
        epilog="The exit status is the program's. It is 1 after a kernel fault, even one that the "
        f"program swallowed, and {_UNSUPPORTED} if the emulator could not run something and the "
        "program did not fail for a reason of its own.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpu", default="h100", help="a100, h100 (default), h200, b200 or mi300x")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="how many GPUs")
    parser.add_argument("--strict", action="store_true", help="make each hazard a fault")
    parser.add_argument("--compile", action="store_true", help="also build each launch for the GPU")
    parser.add_argument(
        "--autotune",
        choices=AUTOTUNE_MODES,
        default="all",
        help="run and compare all of an autotuner's configs (default), or run only the first",
    )
    parser.add_argument(
        "--extension",
        action="append",
        default=[],
        metavar="NAME",
        help="stand in for this CUDA extension: a module, torch.ops.NAMESPACE, or "
        "FUNCTION=VALUE to give one of its queries an answer",
    )
    parser.add_argument(
        "--preset",
        metavar="NAME",
        help="what an engine needs in place of its extensions: vllm, sglang, tokenspeed, or the "
        "path of your own preset's file",
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="KIND:KERNEL",
        help="list this fault and go on, as in missing_barrier:_topk_*",
    )
    parser.add_argument(
        "--report", metavar="FILE", help="write the launches and findings of all processes as JSON"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", help="a script, or with -m a module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    return parser


def main() -> int:
    """Returns the exit status."""
    parser = _parser()
    given = parser.parse_args()
    if not given.is_module and not Path(given.program).exists():
        parser.error(f"there is no file {given.program}")
    try:
        options = Options(
            given.gpu,
            given.devices,
            given.strict,
            given.compile,
            tuple(given.extension),
            tuple(given.allow),
            given.preset,
            given.autotune,
        ).checked()
        report = (
            None if given.report is None else ReportFile(given.report, find_platform(given.gpu))
        )
    except ValueError as error:
        parser.error(str(error))

    sys.argv = [given.program, *given.arguments]
    with process_wide(options) as session:
        return _Command(session, report).run(given.program, given.is_module)


class _Command:
    """One run of a program, from its first line to the emulator's last words."""

    def __init__(self, session: Session, report: ReportFile | None) -> None:
        self._session, self._report = session, report
        self._process = os.getpid()
        self._ending: BaseException | None = None  # What the program's main thread raised.

    def run(self, program: str, is_module: bool) -> int:
        """Returns the exit status."""
        on_signal = nullcontext() if self._report is None else before_termination(self._conclude)
        with on_signal, before_immediate_exit(self._exit_at_once):
            try:
                run_as_main(program, is_module)
            except BaseException as error:
                self._ending = error
            if os.getpid() != self._process:
                return self._leave_forked_child()
            if isinstance(self._ending, Exception):
                print_traceback(self._ending)
            elif isinstance(self._ending, SystemExit):
                if not isinstance(self._ending.code, int | None):
                    print(self._ending.code, file=sys.stderr)
            try:
                finish_as_python_would()
            finally:
                status = self._conclude()
        if self._ending is not None and not isinstance(self._ending, Exception | SystemExit):
            raise self._ending  # After Ctrl-C, Python lets the signal end the process.
        return status

    def _leave_forked_child(self) -> int:
        """The last words and the report are its parent's."""
        if self._ending is not None:
            record_ending(self._session, self._ending)
            raise self._ending
        return 0

    def _exit_at_once(self, status: int) -> int:
        self._ending = SystemExit(status)
        return self._conclude()

    def _conclude(self) -> int:
        """Print what was found and write the report. Returns the exit status."""
        news, ending = self._session.take_news(), self._ending
        # One from the program's own block, or from a process of its own, was not recorded here.
        if isinstance(ending, KernelFault):
            news.add(News(faults=[finding_of(ending)]))
        if isinstance(ending, Unsupported) and all(gap.reason != str(ending) for gap in news.gaps):
            news.gaps.append(Gap(str(ending)))
        status = _status(news, ending)
        if self._report is not None:
            try:
                self._report.write(news)
            except ValueError as error:
                print(error, file=sys.stderr)
                status = status or 1
        _print_last_words(news, ending, has_failed=bool(status))
        return status


def _status(news: News, ending: BaseException | None) -> int:
    if news.faults:
        return 1
    if isinstance(ending, SystemExit):
        if ending.code not in (None, 0):
            return ending.code if isinstance(ending.code, int) else 1
    elif ending is not None:
        return 1 if gap_behind(ending, news) is None else _UNSUPPORTED
    return _UNSUPPORTED if news.gaps else 0


def _print_last_words(news: News, ending: BaseException | None, has_failed: bool) -> None:
    lines = [f"hazard: {hazard}" for hazard in news.hazards]
    lines += [f"allowed fault: {fault}" for fault in news.allowed_faults]
    lines += [f"KernelFault: {fault}" for fault in news.faults if str(fault) != str(ending)]
    lines += [f"Unsupported: {gap}" for gap in news.gaps]
    if has_failed:
        lines += [f"hint: {hint}" for hint in news.hints]
    for line in lines:
        print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
