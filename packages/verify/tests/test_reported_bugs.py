"""Bugs from public trackers are caught from an example on which the kernel is right."""

from functools import partial

import pytest
import reported
import reported_2
import reported_3
import reported_4
import reported_5

from opstrata.verify import verify

pytestmark = pytest.mark.sampled(4)

SETS = reported, reported_2, reported_3, reported_4, reported_5
REPORTED = {name: bug for each in SETS for name, bug in each.REPORTED.items()}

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
    "config_overshoots_pointer": ("overlapping writes", "config#"),
    "launch_chosen_by_packed_length": ("launch limit", "overflow@"),
    "argument_of_one_is_constant": ("error", "+high=1"),
    "mask_before_zero_scale": ("wrong values", "+scale=0.0"),
    "guarded_at_one_end": ("out of bounds", "x_dim1="),
    "gradient_taken_as_dense": ("out of bounds", "backward"),
    "input_changed_and_restored": ("changed input", "+draft=None"),
    "sentinel_used_as_index": ("out of bounds", "ids:padding"),
    "index_recovered_from_value": ("wrong values", "logits:nan"),
    "pairing_style_ignored": ("wrong values", "+neox=False"),
    "head_width_for_rotary_width": ("wrong values", "+rotary_dim="),
    "tile_not_power_of_two": ("error", "x_dim1=3"),
    "candidate_buffer_full": ("wrong values", "x:negative"),
    "table_width_as_stride": ("out of bounds", "table:padded"),
    "int32_offset_in_view": ("out of bounds", "steps:far"),
    "gradient_left_in_input": ("changed input", "backward"),
    "decay_from_chunk_start": ("wrong values", "bounds_dim0="),
    "multiplier_overflows_half": ("wrong values", "x:zeros"),
    "int32_cache_slot": ("out of bounds", "overflow@"),
    "range_of_top_k": ("error", "gates_dim1=3"),
    "first_dim_as_rows": ("out of bounds", "3d"),
    "fewer_saved_states": ("out of bounds", "+chunk=128"),
    "state_longer_than_filter": ("wrong values", "state_dim2="),
    "ties_at_top_k": ("wrong values", "probs:zeros"),
    "reloaded_logit_unscaled": ("wrong values", "+scale="),
    "skipped_choice_summed": ("wrong values", "experts:padding"),
    "pairing_flag_ignored": ("wrong values", "+halves=False"),
    "range_of_head_group": ("error", "q_dim1=3"),
    "upstream_read_as_scalar": ("wrong gradient", "backward"),
    "strides_ignored": ("out of bounds", "directions:padded"),
    "sequence_shorter_than_state": ("wrong values", "state_grad_dim2="),
    "partial_sums_rounded_down": ("out of bounds", "grad_dim0="),
    "ignored_labels_in_mean": ("wrong values", "labels:padding"),
    "shared_experts_dropped": ("wrong values", "+routed="),
    "padded_columns_unmasked": ("out of bounds", "x_dim2="),
    "scale_floor_missing": ("wrong values", "x:zeros"),
}
# These may be meant, or work by luck, and so are failures only with `strict`.
HAZARDS = {
    "no_weight_gradient": "missing gradient",
    "key_heads_from_queries": "unchecked shape",
    "state_overwritten_while_read": "missing barrier",
}
IN_PLAIN_RUN = ("value_ignores_tile", "last_dim_as_channel_size", "both_states_empty")


def verified(name, fixed):
    bug = REPORTED[name]
    return verify(partial(bug.launcher, fixed=fixed), example=bug.example, reference=bug.reference)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in IN_PLAIN_RUN else pytest.mark.exhaustive) for n in SHOWN_BY],
)
def test_the_bug_is_caught_for_its_own_reason(name):
    kind, word = SHOWN_BY[name]
    report = verified(name, fixed=False)
    assert any(each.kind == kind and word in each.case for each in report.failures), report


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "kind"), HAZARDS.items())
def test_the_bug_is_a_hazard(name, kind):
    assert kind in [each.kind for each in verified(name, fixed=False).hazards]


def test_each_bug_but_one_is_listed_above():
    """That one's NaN reaches the quantised data and not their scale, which `verify` allows."""
    assert REPORTED.keys() - SHOWN_BY.keys() - HAZARDS.keys() == {"scale_ignores_nan"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REPORTED)
def test_the_mended_kernel_passes(name):
    report = verified(name, fixed=True)
    assert report.ok, report
    assert HAZARDS.get(name) not in [each.kind for each in report.hazards]
