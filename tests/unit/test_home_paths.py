"""``~`` in a path."""

import pytest
import torch
from torch import nn

from torchspill import load_checkpoint, save_checkpoint
from torchspill.cli import main
from torchspill.quant import load_gguf, load_safetensors, save_gguf, save_safetensors

from support import assert_same_bits


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.mark.parametrize(
    ("save", "load"), [(save_gguf, lambda path: load_gguf(path)[0]), (save_safetensors, load_safetensors)]
)
def test_files(save, load, home):
    tensors = {"a": torch.arange(4.0)}
    for given, place in (("~/file", home / "file"), ("~not a user", home.parent / "~not a user")):
        save(given, tensors)
        assert_same_bits([load(given), load(place)], [tensors, tensors])


def test_checkpoints_and_the_command_line(home):
    model = nn.Linear(3, 3)
    for given, place in (("~/run", home / "run"), ("~not a user", home.parent / "~not a user")):
        save_checkpoint(given, model, extra=7)
        assert load_checkpoint(given, model) == load_checkpoint(place, model) == 7
    assert main(["export", "~/run", "~", "--spill-dir=~/spill"]) == 0
    assert_same_bits(load_safetensors(home / "model.safetensors")["weight"], model.weight)
    assert not (home.parent / "~").exists()
