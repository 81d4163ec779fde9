"""A lookup reads only its rows, so the table need not fit the budget."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from torchspill import Manager

from support import KIB, assert_paged_within_budget, assert_same_bits, evict_all, inside, paged

LOOKUPS = [
    lambda table, rows: F.embedding(rows, table),
    lambda table, rows: F.embedding(rows.int()[None], table),
    lambda table, rows: table.index_select(0, rows),
    lambda table, rows: table.view(3000, 10, 10)[rows.expand(2, -1).t() - 3000],
    lambda table, rows: table[3:, 5:90:2].index_select(-2, rows),
    lambda table, rows: table.view(-1)[7::100].index_select(0, rows),
]


@pytest.mark.parametrize("lookup", LOOKUPS)
@settings(max_examples=25)
@given(rows=st.lists(st.integers(0, 2996), max_size=4))
def test_a_table_larger_than_the_budget(lookup, rows):
    manager, table, rows = Manager("256KiB"), torch.randn(3000, 100), torch.tensor(rows, dtype=torch.int64)
    with pytest.MonkeyPatch.context() as patch:
        inside.poison_freed_ram(patch)
        ours = paged(manager, table)
        evict_all(manager)
        assert_same_bits(lookup(ours, rows), lookup(table, rows))
    assert min(len(rows), 1) <= manager.stats().bytes_read <= 16 * KIB * len(rows)


@pytest.mark.parametrize("row", [-1, 3000])
def test_a_row_out_of_range_raises_as_ever(manager, row):
    table = paged(manager, torch.randn(3000, 100))
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([5, row]), table)
    assert manager.stats().pinned_bytes == 0


@pytest.mark.parametrize("checksums", [False, True])
def test_all_the_rows_of_a_table_larger_than_the_budget(checksums):
    manager, table, rows = (
        Manager("256KiB", checksums=checksums),
        torch.randn(3000, 100),
        torch.randperm(3000),
    )
    assert_same_bits(F.embedding(rows, paged(manager, table)), table[rows])
    assert_paged_within_budget(manager)
    assert manager.stats().bytes_read <= 1.05 * table.nbytes


def test_a_frozen_table_that_would_fit_gives_only_its_rows():
    manager, table, rows = Manager("16MiB"), torch.randn(3000, 100), torch.tensor([[7, 2500, 7, 8]])
    ours = paged(manager, table)
    evict_all(manager)
    assert_same_bits(F.embedding(rows, ours), table[rows])
    assert manager.stats().bytes_read == 3 * 400


def test_a_transposed_table_is_read_once():
    manager, table, rows = Manager("2MiB"), torch.randn(16, 20_000), torch.arange(0, 20_000, 5000)
    ours = paged(manager, table)
    evict_all(manager)
    assert_same_bits(F.embedding(rows, ours.t()), table.t()[rows])
    assert 0 < manager.stats().bytes_read <= 1.01 * table.nbytes
