"""What bench needs of this package. It is outside the promises to users."""

from opstrata.verify._checks.one_call import check_call
from opstrata.verify._cuda_graph import capturing
from opstrata.verify._emulator import HAS_TRITON, can_emulate, is_emulated_gpu
from opstrata.verify._report.records import why_not_checked
from opstrata.verify._running.isolation import run_isolated
from opstrata.verify._running.job import USUAL_DTYPES, Job
from opstrata.verify._running.progress import Progress
from opstrata.verify._subject import subject_of

__all__ = [
    "HAS_TRITON",
    "USUAL_DTYPES",
    "Job",
    "Progress",
    "can_emulate",
    "capturing",
    "check_call",
    "is_emulated_gpu",
    "run_isolated",
    "subject_of",
    "why_not_checked",
]
