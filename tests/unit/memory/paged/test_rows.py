"""A lookup in a table that is too large for the budget fetches only the rows that it reads."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from torchspill import BudgetError, Manager

from support import KIB, assert_same_bits, evict_all, inside, paged

LOOKUPS = [
    lambda table, rows: F.embedding(rows, table),
    lambda table, rows: F.embedding(rows.int()[None], table),
    lambda table, rows: table.index_select(0, rows),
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
    assert 0 < manager.stats().bytes_read <= 2 * 16 * KIB * max(len(rows), 1)


@pytest.mark.parametrize("row", [-1, 3000])
def test_a_row_out_of_range_raises_as_ever(manager, row):
    table = paged(manager, torch.randn(3000, 100))
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([5, row]), table)
    assert manager.stats().pinned_bytes == 0


def test_rows_that_do_not_fit_together_name_a_budget(manager):
    with pytest.raises(BudgetError, match="embedding") as raised:
        F.embedding(torch.arange(3000), paged(manager, torch.ones(3000, 100)))
    roomy = Manager(raised.value.least_budget)
    assert F.embedding(torch.arange(3000), paged(roomy, torch.ones(3000, 100))).sum() == 300_000
