"""The huge pages of an evicted block go to the next block of that size, in whatever tensor."""

import pytest
import torch

from torchspill import Manager

from support import MIB, assert_paged_within_budget, assert_same_bits, inside, paged


@pytest.mark.parametrize("fail", [False, True])
def test_values_survive_their_pages_moving(fail, monkeypatch):
    inside.poison_freed_ram(monkeypatch)
    moves, manager = inside.count_page_moves(monkeypatch, fail=fail), Manager("32MiB")
    plain, vector = [torch.randn(rows, 1024) for rows in (2048, 2500, 1536) * 2], torch.randn(1024)
    ours = [paged(manager, each) for each in plain]
    for turn in range(3):
        inside.begin_pass(manager)
        for mine, theirs in zip(ours, plain, strict=True):
            assert_same_bits(mine @ vector, theirs @ vector)
            assert not (torch.zeros_like(mine) @ vector).any()
            for each in (mine, theirs):
                each[turn::700] = turn
    assert_same_bits(ours, plain)
    assert_paged_within_budget(manager)
    inside.assert_ledger_matches_blocks(manager)
    assert set(moves) == {2 * MIB} and (len(moves) <= 4 if fail else len(moves) > 20)
