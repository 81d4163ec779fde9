"""The free list of the spill file."""

from hypothesis import given
from hypothesis import strategies as st

from torchspill.memory.tiers.extents import Extents


@given(st.lists(st.one_of(st.integers(1, 9), st.integers(-20, -1))))
def test_extents_never_overlap_and_all_come_back(actions):
    extents, taken = Extents(), []
    for action in actions:
        if action > 0:
            taken.append((extents.take(action), action))
        elif taken:
            extents.give(*taken.pop(action % len(taken)))
        cells = [cell for start, size in taken for cell in range(start, start + size)]
        assert len(set(cells)) == len(cells) and extents.end == max(cells, default=-1) + 1
    for extent in taken:
        extents.give(*extent)
    assert extents.end == 0
