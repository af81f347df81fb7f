"""Run a Python program on an emulated GPU: `python -m opstrata.emulator --gpu h100 script.py`."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._session.api import Options
from opstrata.emulator._session.process import print_findings, process_wide

_UNSUPPORTED = 77  # What test harnesses take for "skipped".


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m opstrata.emulator",
        description="Run a Python program on an emulated GPU, with each Triton launch checked.",
        epilog="The exit status is the program's. It is 1 after a kernel fault, even one that the "
        f"program swallowed, and {_UNSUPPORTED} if the emulator could not run something.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpu", default="h100", help="a100, h100 (default), h200, b200 or mi300x")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="how many GPUs")
    parser.add_argument("--strict", action="store_true", help="make each hazard a fault")
    parser.add_argument("--compile", action="store_true", help="also build each launch for the GPU")
    parser.add_argument(
        "--extension",
        action="append",
        default=[],
        metavar="NAME",
        help="stand in for this CUDA extension: a module, torch.ops.NAMESPACE, or "
        "FUNCTION=VALUE to give one of its queries an answer",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", help="a script, or with -m a module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    return parser


def main() -> object:
    """Returns the exit status."""
    parser = _parser()
    given = parser.parse_args()
    options = Options(given.gpu, given.devices, given.strict, given.compile, tuple(given.extension))
    if not given.is_module and not Path(given.program).exists():
        parser.error(f"there is no file {given.program}")
    try:
        options.checked()
    except ValueError as error:
        parser.error(str(error))

    sys.argv = [given.program, *given.arguments]
    status: object = 0
    shown = None
    with process_wide(options) as session:
        try:
            _run(given.program, given.is_module)
        except SystemExit as exit_:
            status = exit_.code
        except Unsupported as error:
            session.unsupported.append(error)
        except Exception as error:
            traceback.print_exc()
            status, shown = 1, error
        reasons = session.take_unsupported()
    print_findings(session, shown)
    for reason in dict.fromkeys(map(str, reasons)):
        print(f"Unsupported: {reason}", file=sys.stderr)
    if session.gpu.faults:
        return 1
    return _UNSUPPORTED if reasons else status


def _run(program: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(program).resolve().parent)  # As `python script.py` has it.
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    sys.exit(main())  # type: ignore[arg-type]
