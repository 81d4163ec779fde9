import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchspill.memory import HeapSTContainer, QueueSTContainer, StatefulTensor, TensorState

from support import inside
from support.containers import EXPECTED_VICTIMS, victims_of_a_forward_and_backward

both = pytest.mark.parametrize("container_class", [QueueSTContainer, HeapSTContainer])


@both
def test_victims_of_a_forward_and_backward(container_class):
    assert (
        victims_of_a_forward_and_backward(container_class, "cpu", "disk") == EXPECTED_VICTIMS[container_class]
    )


@both
def test_pop_drops_what_cannot_be_evicted(container_class):
    computing, free, on_disk, held = (StatefulTensor(torch.ones(1)) for _ in range(4))
    container = container_class({}, 1, device="cpu")
    container.create([computing, free, on_disk, held])
    computing.trans_state(TensorState.COMPUTE)
    free.set_null()
    on_disk.move_to("disk")
    assert container.pop() is held and held.tier == "cpu"
    assert container.empty() and container.pop() is None


@both
def test_default_device(container_class):
    assert container_class({}, 1).device.type == ("cuda" if torch.cuda.is_available() else "cpu")


@both
@given(
    uses=st.lists(st.sets(st.integers(0, 9)).map(sorted), min_size=4, max_size=4),
    actions=st.lists(
        st.tuples(st.sampled_from(["push", "push", "pop", "create"]), st.integers(0, 3), st.integers(0, 9))
    ),
)
def test_against_a_sorted_list(container_class, uses, actions):
    tensors = [StatefulTensor(torch.ones(1)) for _ in uses]
    container = container_class(dict(zip(tensors, uses, strict=True)), 10, device="cpu")

    def key(index, step):
        return min((use for use in uses[index] if use > step), default=10) * (
            container_class is HeapSTContainer
        )

    entries = []
    for action, index, step in actions:
        if action == "create":
            container.create(tensors[:index])
            entries = [(earlier, key(earlier, -1)) for earlier in range(index)]
        elif action == "push":
            container.push(tensors[index], step)
            entries = [entry for entry in entries if entry[0] != index] + [(index, key(index, step))]
        elif entries:
            victim = max(entries, key=lambda entry: entry[1])
            entries.remove(victim)
            assert container.pop() is tensors[victim[0]]
        assert len(container) == len(entries) and container.empty() == (not entries)
        assert inside.entries_kept_by(container) <= 2 * len(tensors) + 1
