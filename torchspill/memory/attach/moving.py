"""Takes a model to a manager's GPU."""

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.memory.attach.adoption import Adopter
from torchspill.memory.paged.lender import Lender
from torchspill.quant.packed import PackedTensor


def move(model: nn.Module, device: torch.device, adopter: Adopter, pager: Lender) -> bool:
    """Each tensor is adopted and goes before the next, so RAM need not spill what the GPU has room for."""
    found = {
        id(tensor): (name, is_parameter, _stored_bytes(tensor))
        for is_parameter, named in ((True, model.named_parameters()), (False, model.named_buffers()))
        for name, tensor in named
        if tensor.is_cpu and not nn.parameter.is_lazy(tensor)
    }

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) in found:
            name, is_parameter, _ = found.pop(id(tensor))
            with pager.exclusive():
                adopter.adopt_tensors([(name, tensor, is_parameter)], rename=True, spare_graphs=False)
        return tensor.to(device) if tensor.is_cpu else tensor

    if not any(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers())):
        return False
    with pager.exclusive():
        pager.expect(sum(nbytes for _, _, nbytes in found.values()), device)
    private.convert_tensors(model, convert)
    return True


def _stored_bytes(tensor: Tensor) -> int:
    parts = tensor.parts() if isinstance(tensor, PackedTensor) else [tensor]
    return sum(part.nbytes for part in parts if part.layout is torch.strided)
