"""What a load does to weights reads nothing, and gives what plain torch gives when it is read at last."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from torchspill import Manager

from support import THOROUGH, assert_same_bits, inside

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    generator, path = torch.Generator().manual_seed(0), tmp_path_factory.mktemp("in") / "weights.safetensors"
    tensors = {name: torch.randn(6, 50, 66, generator=generator) for name in "ab"}
    save_file({"a": tensors["a"], "b": tensors["b"].bfloat16(), "_": torch.ones(3)}, path)
    return path


def changed(draw, tensors):
    """One step, taken on each of the tensors."""
    rank, shape = tensors[0].dim(), tensors[0].shape
    dim, dtype = draw(st.integers(-rank, rank - 1)), draw(st.sampled_from(DTYPES))
    order, start, step = (
        draw(st.permutations(range(rank))),
        draw(st.integers(0, shape[dim] // 3)),
        draw(st.integers(1, 2)),
    )

    def padded(tensor):
        whole = tensor.new_zeros((len(tensor) + 2, *tensor.shape[1:]), dtype=dtype)
        whole[1:-1].copy_(tensor)
        return whole

    change = draw(
        st.sampled_from(
            [
                lambda t: t.to(dtype),
                lambda t: t.clone(),
                lambda t: t.permute(order),
                lambda t: t.permute(order).contiguous(),
                lambda t: t.transpose(0, dim)[start::step].transpose(0, dim),
                lambda t: torch.cat([t, t.narrow(dim, 0, start + 1)], dim),
                lambda t: torch.stack([t, t], dim) if rank < 5 else t,
                padded,
            ]
        )
    )
    return [change(tensor) for tensor in tensors]


@settings(max_examples=400 if THOROUGH else 40)
@given(data=st.data(), name=st.sampled_from("ab"), budget=st.sampled_from(["256KiB", "64MiB"]))
def test_any_chain_gives_plain_values_and_strides(path, data, name, budget):
    manager = Manager(budget)
    with pytest.MonkeyPatch.context() as patch:
        inside.poison_freed_ram(patch)
        tensors = [load_file(path)[name], inside.read_in_place(manager, path)[name]]
        for _ in range(data.draw(st.integers(1, 4))):
            tensors = changed(data.draw, tensors)
        plain, ours = tensors
        assert all(
            n == 1 or a == b for n, a, b in zip(plain.shape, plain.stride(), ours.stride(), strict=True)
        )
        assert_same_bits(ours, plain)
        if plain.is_contiguous():
            assert_same_bits(ours.neg_(), plain.neg_())
    inside.assert_ledger_matches_blocks(manager)


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: b.float(),
        lambda a, b: a.transpose(1, 2).contiguous(),
        lambda a, b: a.view(6, 25, 2, 66).transpose(1, 2).reshape(300, 66).half(),
        lambda a, b: torch.cat([torch.stack(a.unbind()), torch.stack(b.float().unbind())], dim=1),
        lambda a, b: a.new_zeros(4, 50, 66)[:3].copy_(a.chunk(2)[1]),
    ],
)
def test_nothing_moves_until_it_is_used(path, change):
    manager, plain = Manager("64KiB"), load_file(path)
    ours = inside.read_in_place(manager, path)
    result, expected = change(ours["a"], ours["b"]), change(plain["a"], plain["b"])
    assert manager.stats().bytes_read == 0
    assert torch.equal(result, expected)
    assert manager.stats().bytes_read > 0 and manager.stats().bytes_written == 0


def test_a_copy_keeps_its_values_when_its_original_changes(path):
    weight, plain = inside.read_in_place(Manager("64KiB"), path)["a"], load_file(path)["a"]
    before = weight.clone()
    weight.mul_(2)
    assert_same_bits(
        [before, weight, weight.clone(), load_file(path)["a"]], [plain, plain * 2, plain * 2, plain]
    )


def test_assigning_again_and_again(path):
    ours, plain = inside.read_in_place(Manager("64KiB"), path), load_file(path)
    for tensors in (ours, plain):
        for turn in range(500):
            tensors["ab"[turn % 2]][turn % 6].copy_(tensors["ba"[turn % 2]][turn % 5])
    assert_same_bits(ours, plain)


@pytest.mark.parametrize("shape", [(8, 64, 192), (64, 50, 90)])
def test_a_transposed_stack_is_read_about_once(shape, tmp_path, monkeypatch):
    save_file({"stack": (plain := torch.randn(shape))}, tmp_path / "stack.safetensors")
    ours, counts = inside.read_in_place(Manager("4MiB"), tmp_path / "stack.safetensors")["stack"], []
    inside.intercept_disk(monkeypatch, "read", lambda move, *args: counts.append(move(*args)) or counts[-1])
    assert_same_bits(list(ours.mT.contiguous().sum(dim=2)), list(plain.mT.contiguous().sum(dim=2)))
    assert plain.nbytes <= sum(counts) < 1.6 * plain.nbytes
