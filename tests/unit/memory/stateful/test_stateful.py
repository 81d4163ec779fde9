import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchspill.memory import Ledger, StatefulTensor, TensorState

LIVE_STATES = [state for state in TensorState if state is not TensorState.FREE]


def test_wraps_without_a_copy():
    tensor = torch.zeros(2, 3, dtype=torch.float16)
    stateful = StatefulTensor(tensor)
    assert stateful.payload is tensor
    assert (stateful.state, stateful.tier, stateful.payload_size) == (TensorState.HOLD, "cpu", 12)
    assert (stateful.device, stateful.dtype, stateful.shape) == (tensor.device, tensor.dtype, tensor.shape)
    assert stateful.data_ptr() == tensor.data_ptr()
    assert len({stateful, StatefulTensor(tensor)}) == 2
    for name in ("payload", "payload_size", "state"):
        with pytest.raises(AttributeError):
            setattr(stateful, name, None)


@pytest.mark.parametrize("free", [StatefulTensor.set_null, lambda t: t.trans_state(TensorState.FREE)])
def test_free_has_no_payload(free):
    stateful = StatefulTensor(torch.ones(3))
    free(stateful)
    assert stateful.is_null() and stateful.state is TensorState.FREE
    assert (stateful.payload, stateful.payload_size, stateful.data_ptr()) == (None, 0, 0)


@pytest.mark.parametrize("first", LIVE_STATES)
@pytest.mark.parametrize("second", LIVE_STATES)
def test_any_live_state_may_become_any_other(first, second):
    stateful = StatefulTensor(torch.ones(3), first)
    stateful.trans_state(second)
    assert stateful.state is second


@pytest.mark.parametrize(
    "misuse",
    [
        lambda free: StatefulTensor(None),
        lambda free: StatefulTensor(torch.ones(1), TensorState.FREE),
        lambda free: StatefulTensor([1.0]),
        lambda free: StatefulTensor(torch.ones(1), "HOLD"),
        lambda free: free.trans_state(TensorState.HOLD),
        lambda free: free.move_to("disk"),
        lambda free: free.payload_copy(torch.ones(1)),
        lambda free: free.payload_reset(None),
        lambda free: free.shape,
        lambda free: StatefulTensor(torch.ones(1)).payload_relay(free),
        lambda free: StatefulTensor(torch.ones(4)).payload_copy(torch.ones(1)),
        lambda free: StatefulTensor(torch.ones(4).to_sparse()).move_to("disk"),
    ],
)
def test_broken_preconditions_raise(misuse):
    with pytest.raises(ValueError):
        misuse(StatefulTensor(None, TensorState.FREE))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(3_000_000.0),
        torch.arange(12).view(3, 4).t(),
        torch.arange(20.0)[3::2].bfloat16(),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(1).expand(5),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.ones(3, requires_grad=True),
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.shape)}",
)
def test_moves_keep_state_and_values(tensor):
    stateful = StatefulTensor(tensor, TensorState.HOLD_AFTER_FWD)
    for where, tier in (("disk", "disk"), ("disk", "disk"), (torch.device("cpu"), "cpu")):
        stateful.move_to(where)
        assert (stateful.tier, stateful.state) == (tier, TensorState.HOLD_AFTER_FWD)
        assert (stateful.payload.size(), stateful.payload.dtype) == (tensor.size(), tensor.dtype)
        assert stateful.payload.requires_grad == tensor.requires_grad
        assert torch.equal(stateful.payload, tensor)


def test_writes_to_a_payload_on_disk_are_kept():
    stateful = StatefulTensor(torch.zeros(4))
    stateful.move_to("disk")
    stateful.payload_copy(torch.ones(2, 2))
    stateful.payload[1:].add_(1)
    assert stateful.tier == "disk"
    stateful.move_to("cpu")
    assert stateful.payload.tolist() == [1, 2, 2, 2]


def test_reset_and_relay_leave_free():
    first, second, tensor = *(StatefulTensor(None, TensorState.FREE) for _ in range(2)), torch.ones(2)
    first.payload_reset(tensor)
    second.payload_relay(first)
    assert first.is_null() and second.payload is tensor and second.state is TensorState.HOLD


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2), st.integers(0, 2), st.sampled_from(LIVE_STATES)))
)
def test_ledger_stays_right(actions):
    ledger = Ledger()
    tensors = [StatefulTensor(torch.ones(index + 1), ledger=ledger) for index in range(3)]
    for action, index, other, state in actions:
        if action == 0:
            tensors[index] = StatefulTensor(torch.ones(other + 4), state, ledger=ledger)
        elif action == 1 or tensors[index].is_null():
            tensors[index].payload_reset(torch.ones(other, dtype=torch.int16))
        elif action == 2:
            tensors[index].trans_state(state)
        elif action == 3:
            tensors[index].set_null()
        elif action == 4:
            tensors[other].payload_relay(tensors[index])
        else:
            tensors[index].move_to("disk" if action == 5 else "cpu")
        for tier in ("cpu", "disk"):
            for held in LIVE_STATES:
                expected = sum(t.payload.nbytes for t in tensors if (t.tier, t.state) == (tier, held))
                assert ledger.total(tier, held) == expected
    tensors.clear()
    assert ledger.total() == 0
