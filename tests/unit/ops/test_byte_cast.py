import gc

import pytest
import torch

import torchspill
from torchspill import ops

from support import evict_all, is_paged, paged

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.bool, torch.uint8, torch.int8, torch.complex64, torch.float8_e4m3fn, torch.uint16]


@pytest.fixture(params=["compiled", "everyday", "reference"])
def cast(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setenv("TORCHSPILL_KERNELS", "reference")
    return (ops.UtilsBuilder().load() if request.param == "compiled" else ops).cast_to_byte_tensor


def assert_aliases(alias, tensor):
    assert (alias.dtype, alias.shape, alias.device) == (torch.uint8, (tensor.nbytes,), tensor.device)
    assert alias.data_ptr() == tensor.data_ptr()


def test_every_dtype_and_shape(cast):
    for dtype in DTYPES:
        whole = torch.ones(6, 5).to(dtype)
        for tensor in (
            whole,
            whole[2:4],
            whole[1, 1],
            whole[:0],
            whole[3:4, 2],
            whole[None, 1:2].permute(1, 0, 2),
        ):
            assert_aliases(cast(tensor), tensor)
    assert_aliases(cast(parameter := torch.nn.Parameter(torch.ones(3))), parameter)


@pytest.mark.parametrize("count", [0, 1, 8, 15])
def test_a_list_gives_a_list(cast, count):
    tensors = [torch.randn(4), *[torch.randn(3, 2)] * count][:count]
    aliases = cast(tensors)
    assert isinstance(aliases, list)
    for pair in zip(aliases, tensors, strict=True):
        assert_aliases(*pair)


def test_the_alias_shares_writes_and_keeps_the_storage(cast):
    tensor = torch.arange(1 << 20, dtype=torch.int32)
    alias, expected = cast(tensor), tensor.numpy().copy()
    alias[:4], expected[0] = 255, -1
    assert tensor[0] == -1
    del tensor
    gc.collect()
    assert alias.numpy().tobytes() == expected.tobytes()


def test_a_paged_tensor_gives_a_paged_alias(cast, manager):
    tensor = paged(manager, torch.ones(200_000))
    cast(tensor).zero_()
    evict_all(manager)
    assert is_paged(cast(tensor)) and set(tensor.tolist()) == {0} and manager.stats().bytes_written > 0


def test_what_has_no_bytes_to_give(cast):
    with pytest.raises(ValueError, match=r"contiguous.*\[1, 3\]"):
        cast([torch.ones(2), torch.ones(2, 3).t()])
    with pytest.raises(ValueError, match="resolve_conj"):
        cast(torch.ones(2, dtype=torch.complex64).conj())
    with pytest.raises(TypeError, match="not str"):
        cast("bytes")


def test_the_accelerator():
    accelerator, on_gpu = torchspill.get_accelerator(), torch.cuda.is_available()
    names = accelerator.device_name(), accelerator.device_name(0), accelerator.communication_backend_name()
    assert names == (("cuda", "cuda:0", "nccl") if on_gpu else ("cpu", "cpu", "gloo"))
    pinned = accelerator.pin_memory(torch.ones(3))
    accelerator.synchronize()
    assert pinned.is_pinned() == on_gpu
    assert_aliases(ops.cast_to_byte_tensor(pinned), pinned)
    assert 0 < accelerator.available_memory() <= accelerator.total_memory()
    assert accelerator.memory_allocated() <= accelerator.max_memory_allocated()
    assert ops.get_arch_info() == ops._get_arch_info() and bool(ops.get_arch_info()) == on_gpu
