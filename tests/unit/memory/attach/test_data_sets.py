"""A data set is not the model's, and takes none of its budget."""

import numpy as np
import torch

import torchspill

from support import MIB
from support.inside import pretend_free_ram
from support.models import MLP
from support.training import train


def test_batches_that_are_slices_of_one_do_not_make_a_model_spill():
    model, data = MLP(), torch.randn(30_000, 96)
    manager = torchspill.manage(model, "1280KiB")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for batch in data[:128].split(32):
        loss = model(batch).sum()
        assert manager.stats().shared_bytes < 4 * batch.nbytes
        loss.backward()
        optimizer.step()
    assert manager.stats().bytes_written == 0 and manager.stats().peak_bytes["cpu"] > 640 * 1024


def test_auto_gives_way_to_shared_memory_but_not_to_a_mapped_file(monkeypatch, tmp_path):
    pretend_free_ram(monkeypatch, 2000 * MIB)
    model, path = MLP(), tmp_path / "data"
    manager = torchspill.manage(model)
    train(model, steps=1)
    before = manager.stats().budget_bytes["cpu"]
    with open(path, "wb") as file:
        file.truncate(300 * MIB)
    mapped = np.memmap(path, mode="r")
    assert not mapped[::4096].any()
    train(model, steps=1)
    assert manager.stats().budget_bytes["cpu"] > before - 100 * MIB
    shared = torch.empty(300 * MIB, dtype=torch.uint8).share_memory_()
    train(model, steps=1)
    assert manager.stats().budget_bytes["cpu"] < before - 0.9 * shared.nbytes
