"""Each planted bug is caught for its own reason, and each correct variant passes."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from opstrata.harness.lookup import find_dtype
from opstrata.verify import verify
from opstrata.verify._running.events import Finished
from opstrata.verify._running.job import Job
from opstrata.verify._running.runner import run_job
from opstrata.verify._subject import subject_of

PLANTED = Path(__file__).with_name("planted")
for file in sorted(PLANTED.glob("planted_*.py")):
    importlib.import_module(file.stem)
planting = sys.modules["planting"]

# These show only late in a run, or belong to an op that is slow to interpret.
SLOW_BUGS = """window_too_long scores_in_half result_not_rescaled sum_not_rescaled zeros_when_wide
    masked_block_is_nan diagonal_masked_when_long tiles_assumed_square bias_in_each_split
    splits_add_without_atomics split_output_not_zeroed split_tuned_without_reset
    merge_ignores_maxima padded_keys_count tail_dropped rows_on_grid_y alpha_scales_bias"""
QUICK_CORRECT = """one_over_sqrt rounded_before_the_product ties_fall_outward by_rows ties_go_last
    half_away_from_zero one_block in_chunks"""


def params(pairs, is_quick):
    return [
        pytest.param(op, kernel, marks=[] if is_quick(kernel) else pytest.mark.exhaustive)
        for op, kernel in pairs
    ]


@pytest.mark.sampled(20)
@pytest.mark.parametrize(
    ("op", "kernel"), params(planting.BUGS, lambda name: name not in SLOW_BUGS.split())
)
def test_the_first_failure_of_a_planted_bug_gives_the_right_reason(op, kernel):
    kinds, dtype = planting.BUGS[op, kernel]
    subject, example = subject_of(op), planting.EXAMPLES.get(op)
    job = Job(
        subject,
        subject.op.kernels[kernel],
        torch.device("cpu"),
        dtypes=[find_dtype(dtype)] if dtype else [],
        example=example and subject.bind(example),
    )
    faults = (e.fault.kind.value for e in run_job(job) if isinstance(e, Finished) and e.fault)
    assert next(faults, None) in kinds


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("op", "kernel"), params(planting.CORRECT, lambda name: name in QUICK_CORRECT.split())
)
def test_a_correct_variant_passes_in_its_narrowest_dtype(op, kernel):
    example = planting.EXAMPLES.get(op)
    report = verify(op, kernel, example=example, dtype=None if example else "bf16", device="cpu")
    assert report.ok, report
    assert report.results[0].passed >= 50


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("op", "kernel"), planting.CORRECT)
def test_a_correct_variant_passes_in_the_other_dtypes_with_another_seed(op, kernel, dtype):
    report = verify(
        op, kernel, example=planting.EXAMPLES.get(op), dtype=dtype, seed=7, device="cpu"
    )
    assert report.ok, report


@pytest.mark.sampled(1)
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "kernel", "ok"),
    [
        ("planted::rms_norm", "looped", True),
        ("planted::rms_norm", "store_unmasked", False),
        ("planted::rms_norm", "last_unwritten", False),
        ("planted::softmax", "online", True),
    ],
)
def test_guard_bands_and_poison_give_the_same_verdict_on_a_gpu(op, kernel, ok):
    assert verify(op, kernel, dtype="bfloat16", device="cuda").ok is ok
