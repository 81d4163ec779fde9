"""Other libraries' 8-bit optimizers. `make check-8bit` installs them."""

import bitsandbytes
import pytest
import torch
from torchao.optim import AdamW8bit

from support.models import MLP
from support.training import assert_matches, train


@pytest.mark.parametrize(
    "optimizer", [bitsandbytes.optim.AdamW8bit, AdamW8bit], ids=["bitsandbytes", "torchao"]
)
def test_it_matches(optimizer):
    torch.compiler.reset()
    assert_matches(lambda: MLP(128, 4), lambda model: train(model, [optimizer(model.parameters())]), "256KiB")
