"""Files that an earlier release wrote still open, with their values."""

import pytest
import torch
from safetensors.torch import load_file

from torchspill.quant import QTensor, ScaledTensor, load_safetensors

from support import ROOT, assert_same_bits
from support.ggml import decoded

FOLDER = ROOT / "tests" / "stored" / "quantized-1"


@pytest.mark.parametrize("file", ["packed.safetensors", "packed.pt"])
def test_quantized_tensors_of_the_first_release(file):
    is_pickle = file.endswith(".pt")
    tensors = torch.load(FOLDER / file, weights_only=True) if is_pickle else load_safetensors(FOLDER / file)
    values = load_file(FOLDER / "values.safetensors")
    assert tensors.keys() == values.keys() and len(values) == 24
    assert_same_bits(tensors.pop("source"), source := values["source"])
    assert isinstance(tensors["int8 parameter"], torch.nn.Parameter) == is_pickle
    for name, tensor in tensors.items():
        format, *traits = name.split()
        assert isinstance(tensor, ScaledTensor if "int" in format else QTensor)
        assert tensor.format.lower() == format
        assert tensor.dtype == (torch.bfloat16 if "bfloat16" in traits else torch.float32)
        assert torch.equal(tensor.dequantize(), values[name])
        stored = tensor.t() if "transposed" in traits else tensor
        assert (stored.dequantize() - source).norm() < source.norm() / 3
        if isinstance(stored, QTensor):
            torch.testing.assert_close(stored.dequantize(), decoded(stored))
    assert [tensors[name].group_size for name in ("int4", "int4 -1", "int8 128")] == [64, -1, 128]
