"""Bugs from public trackers are caught from an example on which the kernel is right."""

from functools import partial

import pytest
from reported import REPORTED

from opstrata.verify import verify

pytestmark = pytest.mark.sampled(4)

# For each, the kind of the failure that shows it, and a word of that failure's case.
SHOWN_BY = {
    "values_outside_window": ("wrong values", "v:stale"),
    "unmasked_scale_tail": ("out of bounds", "x_dim1="),
    "value_ignores_tile": ("wrong values", "counts:"),
    "assumed_row_stride": ("out of bounds", "logits:padded"),
    "last_dim_as_channel_size": ("out of bounds", "split"),
    "int32_row_offset": ("out of bounds", "overflow@"),
    "both_states_empty": ("wrong values", "a_lse:-inf-row b_lse:-inf-row"),
    "tanh_by_exponentials": ("wrong values", "x:outliers"),
    "batch_on_short_grid_axis": ("launch limit", "grid@"),
    "mask_reaches_next_group": ("overlapping writes", "x_dim1="),
}
IN_PLAIN_RUN = ("value_ignores_tile", "last_dim_as_channel_size", "both_states_empty")


def verified(name, fixed):
    bug = REPORTED[name]
    return verify(partial(bug.launcher, fixed=fixed), example=bug.example, reference=bug.reference)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in IN_PLAIN_RUN else pytest.mark.exhaustive) for n in REPORTED],
)
def test_the_bug_is_caught_for_its_own_reason(name):
    kind, word = SHOWN_BY[name]
    report = verified(name, fixed=False)
    assert any(each.kind == kind and word in each.case for each in report.failures), report


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REPORTED)
def test_the_mended_kernel_passes(name):
    report = verified(name, fixed=True)
    assert report.ok, report
