"""Indices, lengths and offsets get hard values, but only those that the reference means to take."""

from functools import partial

import launchers
import pytest
import torch
from launchers import randn

from opstrata.verify import verify

pytestmark = pytest.mark.sampled(6)

SCATTER = randn(5, 24), randn(40, 24), torch.tensor([7, 30, 2, 11, 19])
SEGMENTS = randn(100), torch.tensor([0, 11, 50, 57, 100], dtype=torch.int32), 43
PAGES = (
    randn(20, 8),
    torch.tensor([[4, 9, 1, 15], [7, 0, 12, 3], [18, 6, 10, 2]]),
    torch.tensor([20, 5, 13]),
)


def failures(launcher, variant, example, reference, **options):
    function = partial(launcher, variant=variant)
    report = verify(function, example=example, reference=reference, assume="contiguous", **options)
    assert not report.not_checked
    return report.failures


@pytest.mark.parametrize(
    ("launcher", "example", "reference"),
    [
        (launchers.scatter, SCATTER, launchers.scatter_skipping),
        (launchers.segment_sums, SEGMENTS, launchers.segment_sums_reference),
        (launchers.paged_sums, PAGES, launchers.paged_sums_reference),
    ],
    ids=["slots", "offsets", "pages"],
)
def test_a_right_kernel_passes_at_every_size(launcher, example, reference):
    assert not failures(launcher, None, example, reference)


@pytest.mark.parametrize(
    ("variant", "word"),
    [
        ("no_padding", "padding"),
        ("no_last_slot", "slots:last"),
        ("int32_slot", "overflow@cache_dim0"),
    ],
)
def test_a_slot_may_be_padding_the_last_one_or_far_away(variant, word):
    found = failures(launchers.scatter, variant, SCATTER, launchers.scatter_skipping, quick=True)
    assert any(word in failure.case for failure in found), found


@pytest.mark.parametrize("reference", [launchers.scatter_wrapping, launchers.scatter_in_a_loop])
def test_an_index_that_merely_wraps_round_is_no_padding(reference):
    assert not failures(launchers.scatter, "no_padding", SCATTER, reference, quick=True)


@pytest.mark.parametrize(
    ("variant", "words"),
    [("never_empty", ("zero", "repeated", "last")), ("drops_a_full_block", ("edges",))],
)
def test_a_segment_may_be_empty_or_end_at_a_block(variant, words):
    reference = launchers.segment_sums_reference
    found = failures(launchers.segment_sums, variant, SEGMENTS, reference, quick=True)
    assert any(failure.case.endswith(words) for failure in found), found


def test_offsets_keep_their_total_and_the_longest_length_follows():
    seen = []

    def watched(x, offsets, longest):
        assert offsets[0] == 0
        seen.append((offsets[-1] == len(x), offsets.diff().max() == longest, len(offsets)))
        return launchers.segment_sums_reference(x, offsets, longest)

    assert verify(watched, example=SEGMENTS, reference=launchers.segment_sums_reference).ok
    assert all(has_total and is_longest for has_total, is_longest, _ in seen)
    assert len({count for *_, count in seen}) > 5


@pytest.mark.parametrize(
    ("variant", "word"),
    [
        ("never_full", "lengths:last"),
        ("loads_whole_pages", "cache:stale"),
        ("loads_every_page", "table:stale"),
    ],
)
def test_a_sequence_may_fill_its_table_and_what_it_does_not_use_may_be_stale(variant, word):
    reference = launchers.paged_sums_reference
    assert not failures(launchers.paged_sums, variant, PAGES, reference, case="plain")
    assert failures(launchers.paged_sums, variant, PAGES, reference, case=word)
    assert failures(launchers.paged_sums, variant, PAGES, reference, quick=True)


def test_a_length_never_passes_what_the_table_holds():
    def watched(cache, table, lengths):
        seen.append((lengths.max() if len(lengths) else 0) - table.shape[1] * cache.shape[1])
        return launchers.paged_sums_reference(cache, table, lengths)

    seen = []
    assert verify(watched, example=PAGES, reference=launchers.paged_sums_reference).ok
    assert max(seen) == 0


def test_a_length_for_which_the_reference_gives_nan_is_not_tried():
    def mean(x, lengths):
        return x.where(torch.arange(x.shape[1]) < lengths[:, None], 0).sum(1) / lengths

    def guarded(x, lengths):
        return mean(x, lengths.clamp(min=1))

    example = randn(3, 40), torch.tensor([5, 40, 17])
    assert verify(guarded, example=example, reference=mean, quick=True).ok


def test_integers_that_depend_on_each_other_stay_as_given_and_the_report_says_so():
    def total(x, prefix, extension, whole):
        assert torch.equal(prefix + extension, whole)
        return x * whole[:, None]

    def reference(x, prefix, extension, whole):
        return x * (prefix + extension)[:, None]

    prefix, extension = torch.tensor([3, 9, 4]), torch.tensor([1, 5, 20])
    report = verify(
        total, example=(randn(3, 8), prefix, extension, prefix + extension), reference=reference
    )
    assert report.ok, report
    assert not report.results[0].refuses
    assert "prefix, extension and whole stayed as given" in str(report)
