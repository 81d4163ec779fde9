"""Stateful tensors, containers, the byte cast and quantized modules, on the device."""

import pytest
import torch

import torchspill
from torchspill.memory import HeapSTContainer, QueueSTContainer, StatefulTensor
from torchspill.quant import QTensor, quantize

from devices import DEVICE
from support import assert_same_bits
from support.containers import EXPECTED_VICTIMS, victims_of_a_forward_and_backward


@pytest.mark.parametrize("container_class", [QueueSTContainer, HeapSTContainer])
def test_victims_of_a_forward_and_backward(container_class):
    victims = victims_of_a_forward_and_backward(container_class, DEVICE, "cpu")
    assert victims == EXPECTED_VICTIMS[container_class]


def test_a_stateful_tensor_goes_through_every_tier():
    stateful = StatefulTensor((values := torch.randn(100)).clone())
    for where, tier in ((DEVICE, DEVICE.type), ("disk", "disk"), (DEVICE, DEVICE.type), ("cpu", "cpu")):
        stateful.move_to(where)
        assert stateful.tier == tier
        assert_same_bits(stateful.payload, values)


@pytest.mark.parametrize("count", [1, 8, 15])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_the_byte_cast(dtype, count):
    on_host = torch.ones(16, 3, dtype=dtype)
    for tensor in (on_host.to(DEVICE), on_host.pin_memory()):
        aliases = torchspill.ops.cast_to_byte_tensor([tensor] * count)
        described = [(alias.data_ptr(), alias.device, alias.dtype, alias.shape) for alias in aliases]
        assert described == [(tensor.data_ptr(), tensor.device, torch.uint8, (tensor.nbytes,))] * count


def test_a_quantized_module_moves_whole():
    layer, x = torchspill.nn.Linear(256, 16), torch.randn(2, 256)
    layer.weight = quantize(layer.weight, "q4_0")
    expected = layer(x)
    layer.to(DEVICE)
    assert isinstance(layer.weight, QTensor) and layer.weight.qdata.device == layer.bias.device == DEVICE
    torch.testing.assert_close(layer(x.to(DEVICE)).cpu(), expected)
    assert_same_bits(layer.cpu()(x), expected)


def test_an_updated_stack_of_experts_multiplies_as_on_the_cpu():
    stack, ids = quantize(torch.randn(4, 24, 32), "q4_0"), torch.tensor([3, 0, 3])
    values = torch.randn(3, 1, 32), torch.randn(4, 24, 2), torch.randn(4, 2, 32)

    def run(device):
        x, lhs, rhs = leaves = [each.to(device, copy=True).requires_grad_() for each in values]
        updated, chosen = torch.baddbmm(stack.to(device), lhs, rhs), ids.to(device)
        out = torch.bmm(updated[chosen], x.mT).mT + x @ updated[chosen[0]].t() + (x[0] @ updated.mT)[:3]
        return [each.cpu() for each in (out, *torch.autograd.grad(out.sin().sum(), leaves))]

    torch.testing.assert_close(run(DEVICE), run("cpu"), rtol=1e-3, atol=1e-3)


def test_the_architecture():
    assert torchspill.ops.get_arch_info() >= 50
