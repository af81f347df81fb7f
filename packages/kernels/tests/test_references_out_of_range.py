"""What an index that is out of range yields. The root tests hold the kernels to the same."""

import math

import pytest
import torch

from opstrata import kernels

WILD = [-1, -(2**40), 8, 2**32 + 1, 2**63 - 1]


def test_a_token_whose_position_is_outside_the_cache_is_not_rotated():
    query = torch.arange(24.0).view(6, 1, 4)
    quarter_turn = torch.tensor([0.0, 0.0, 1.0, 1.0]).repeat(8, 1)
    found, _ = kernels.rope(torch.tensor([7, *WILD]), query, query, quarter_turn)
    assert found[0].tolist() == [[-2, -3, 0, 1]]
    assert torch.equal(found[1:], query[1:])


@pytest.mark.parametrize("last", [0, 7, -1])
def test_a_slot_outside_the_cache_is_skipped(last):
    key, caches = torch.arange(1.0, 7.0).view(6, 1, 1), torch.zeros(2, 2, 4, 1, 1)
    kernels.write_kv_cache(key, -key, *caches, torch.tensor([*WILD, last]))
    expected = [6 * (slot == last) for slot in range(8)]
    assert caches.flatten(1).tolist() == [expected, [-x for x in expected]]


def mean_of_seen_values(table, length):
    """With equal scores. Page p holds the values 2p and 2p + 1."""
    values = torch.arange(16.0).view(8, 2, 1, 1)
    arguments = torch.ones(1, 1, 1), values, values, torch.tensor([table]), torch.tensor([length])
    return kernels.paged_attention(*arguments, scale=0.0).item()


@pytest.mark.parametrize("wild", WILD)
def test_tokens_on_a_page_outside_the_cache_are_not_seen(wild):
    assert mean_of_seen_values([3, wild, 5], 6) == (6 + 7 + 10 + 11) / 4
    assert mean_of_seen_values([wild], 2) == 0


def test_a_length_is_clamped_to_the_table():
    assert mean_of_seen_values([3, 5], 2**40) == (6 + 7 + 10 + 11) / 4
    assert mean_of_seen_values([3, 5], -3) == 0


def test_an_id_outside_the_vocabulary_is_padding():
    ids, two = torch.tensor([[*WILD, 3]]), torch.tensor([2.0])
    counts, _ = kernels.get_token_bin_counts_and_mask(ids, 8, 1)
    assert counts.tolist() == [[0, 0, 0, 1, 0, 0, 0, 0]]
    found = kernels.apply_penalties(torch.ones(1, 8), ids, ids, two, two, two)
    assert found.tolist() == [[1, 1, 1, 1 / 2 - 2 - 2, 1, 1, 1, 1]]


def test_a_row_with_nothing_but_minus_infinity_is_nan():
    assert kernels.softmax(torch.full((4,), -math.inf)).isnan().all()
