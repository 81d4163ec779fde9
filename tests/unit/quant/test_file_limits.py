"""Headers that are too large to read."""

import json
import struct
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch

from torchspill import FormatError, TorchspillError
from torchspill.quant import load_gguf, load_safetensors, save_gguf, save_safetensors

from support import MIB

U8, STRING, ARRAY = 0, 8, 9


def head(tensors=0, keys=1):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def key(kind, name=b"k"):
    return struct.pack("<Q", len(name)) + name + struct.pack("<I", kind)


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def text(length):
    return struct.pack("<Q", length)


@pytest.mark.parametrize(
    ("pieces", "match"),
    [
        ([head() + key(STRING) + text(200 * MIB)], "bytes in its header"),
        ([head() + key(ARRAY) + array(STRING, 200), *[text(MIB), MIB] * 200], "bytes in its header"),
        ([head() + key(ARRAY) + array(U8, 200 * MIB)], "numbers"),
        (
            [head(keys=2), key(ARRAY), array(U8, 5 * MIB), 5 * MIB, key(ARRAY, b"2"), array(U8, 5 * MIB)],
            "numbers",
        ),
        ([head() + key(ARRAY) + array(STRING, 25 * MIB)], "strings"),
        ([head() + key(ARRAY) + array(ARRAY, 10 * MIB)], "arrays in"),
        ([head() + key(ARRAY) + array(ARRAY, 1) * 17], "nested"),
        ([head(keys=10 * MIB)], "keys"),
        ([head(tensors=5 * MIB, keys=0)], "tensors"),
        ([head() + text(100 * MIB)], "name"),
        ([head(tensors=1, keys=0) + key(10 * MIB)], "dimensions"),
    ],
)
def test_a_gguf_header_is_refused_before_memory_is_spent(pieces, match, tmp_path):
    """A number among the pieces is so many zeros, and zeros fill the rest."""
    with open(tmp_path / "large", "wb") as file:
        for piece in pieces:
            file.seek(piece, 1) if isinstance(piece, int) else file.write(piece)
        file.truncate(210 * MIB)
    save_gguf(tmp_path / "for the imports", {})
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=f"large: it has at least .*{match}.*over the limit of"):
            load_gguf(tmp_path / "large")
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_the_largest_real_vocabulary_is_read(tmp_path):
    merges = (text(5) + b"ab cd") * 800_000
    types = key(ARRAY, b"types") + array(U8, 300_000) + b"\1" * 300_000
    (tmp_path / "file").write_bytes(head(keys=2) + key(ARRAY) + array(STRING, 800_000) + merges + types)
    assert load_gguf(tmp_path / "file")[1] == {"k": ["ab cd"] * 800_000, "types": [1] * 300_000}


@pytest.mark.parametrize(
    ("tensors", "metadata", "match"),
    [
        ({}, {"k": np.zeros((10_000, 1000), np.uint8)}, "10,000,000 numbers.*as tensors"),
        ({}, {"k": json.loads("[" * 17 + "1" + "]" * 17)}, "nested"),
        ({}, {"GGUF.version": 3}, "reserved.*another name"),
        ({"a" * 70_000: torch.ones(1)}, {}, "bytes in a name"),
        ({"\udc80": torch.ones(1)}, {}, "not UTF-8"),
    ],
)
def test_what_would_be_refused_is_not_saved(tensors, metadata, match, tmp_path):
    save_gguf(tmp_path / "file", {}, {"earlier": 1})
    with pytest.raises(TorchspillError, match=match):
        save_gguf(tmp_path / "file", tensors, metadata)
    assert [load_gguf(path)[1] for path in tmp_path.iterdir()] == [{"earlier": 1}]


def test_a_safetensors_header_has_limits(tmp_path):
    path = tmp_path / "file"
    with open(path, "wb") as file:
        file.write(text(200 * MIB) + b"{")
        file.truncate(210 * MIB)
    with pytest.raises(FormatError, match="too large"):
        load_safetensors(path)
    safetensors.torch.save_file(
        {"a": torch.ones(1)}, path, {"torchspill.quantized": "[" + "[]," * MIB + "[]]"}
    )
    with pytest.raises(FormatError, match="too long to describe its 1 tensors"):
        load_safetensors(path)
    header = b'{"a":{"dtype":"U8","data_offsets":[0,0],"shape":[' + b"0," * 3 * MIB + b"0]}}"
    path.write_bytes(text(len(header)) + header)
    with pytest.raises(FormatError, match="values, over the limit"):
        load_safetensors(path)
    with pytest.raises(TorchspillError, match=r"values, over the limit.*several files"):
        save_safetensors(path, {"," * 3 * MIB: torch.ones(1)})
    with pytest.raises(TorchspillError, match=r"100,000,000 bytes.*several files"):
        save_safetensors(path, {"a" * 100_000_000: torch.ones(1)})
