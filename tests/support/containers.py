"""Three tensors that are used in the order A B C C B A."""

import torch

from torchspill.memory import HeapSTContainer, QueueSTContainer, StatefulTensor, TensorState

EXPECTED_VICTIMS = {QueueSTContainer: [2, 3, 1, 2, 3, 2], HeapSTContainer: [3, 1, 2, None, 3, 2]}


def victims_of_a_forward_and_backward(container_class, fast, slow):
    a, b, c = (StatefulTensor(torch.ones(size, device=fast)) for size in (1, 2, 3))
    container = container_class({a: [0, 5], b: [1, 4], c: [2, 3]}, 6, device=fast)
    container.create([a, b, c])
    victims = []
    for step, tensor in enumerate([a, b, c, c, b, a]):
        tensor.trans_state(TensorState.COMPUTE)
        victim = container.pop()
        if victim is not None:
            victim.move_to(slow)
        victims.append(victim and victim.payload.size(0))
        tensor.move_to(fast)
        container.push(tensor, step)
        tensor.trans_state(TensorState.HOLD)
    return victims
