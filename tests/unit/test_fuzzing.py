"""Any change to what we parse of a file gives a FormatError or a harmless load, and nothing else."""

import copy
import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import torchspill
from torchspill import FormatError
from torchspill.quant import load_safetensors, save_safetensors

from support import assert_same_bits, inside
from support.models import MLP
from support.training import OPTIMIZERS, train

METADATA_KEY = "torchspill.quantized"
WORDS = st.sampled_from(["", "..", "/", "float64", "int4", "Q8_0", "Tensor", "QTensor", "ScaledTensor", "\0"])
NUMBERS = st.integers(-2, 130) | st.sampled_from([2**31, 2**63, 2**70, 0.5, float("nan")])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def places_in(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ():
        yield tree, key
        yield from places_in(tree[key])


def changed(tree, data):
    """With one value replaced, removed, or taken from elsewhere in the tree."""
    places = st.sampled_from(range(len(found := list(places_in(tree := copy.deepcopy(tree))))))
    (holder, key), (other, other_key) = found[data.draw(places)], found[data.draw(places)]
    how = data.draw(st.sampled_from(["replace", "replace", "remove", "take"]))
    if how == "remove":
        del holder[key]
    else:
        holder[key] = data.draw(VALUES) if how == "replace" else copy.deepcopy(other[other_key])
    return tree


def quantized_model():
    model = MLP(64, 3)
    for layer, format in zip(list(model)[::2], ("q4_0", "int4"), strict=False):
        torchspill.nn.quantize_model(layer, format)
    return model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("fuzzed"), MLP(8, 1)
    train(model, optimizers := OPTIMIZERS["adamw"](model.parameters()), steps=1)
    torchspill.save_checkpoint(folder / "whole", model, optimizers, {"rng": torch.ones(3)})
    shutil.copytree(folder / "whole", folder / "changed")
    save_safetensors(folder / "whole.safetensors", quantized_model().state_dict())
    return folder


@settings(max_examples=300)
@given(st.data())
def test_a_checkpoints_manifest(files, data):
    inside.write_manifest(files / "changed", changed(inside.read_manifest(files / "whole"), data))
    model = MLP(8, 1)
    before = copy.deepcopy(model.state_dict())
    try:
        torchspill.load_checkpoint(files / "changed", model, OPTIMIZERS["adamw"](model.parameters()))
    except FormatError as error:
        assert "changed" in str(error)
        assert_same_bits(model.state_dict(), before)


@settings(max_examples=200)
@given(st.data())
def test_the_description_of_quantized_tensors(files, data):
    with safe_open(files / "whole.safetensors", "pt") as file:
        description = changed(json.loads(file.metadata()[METADATA_KEY]), data)
    path = files / "changed.safetensors"
    save_file(load_file(files / "whole.safetensors"), path, {METADATA_KEY: json.dumps(description)})
    try:
        tensors = load_safetensors(path)
    except FormatError as error:
        assert path.name in str(error)
    else:
        assert all(t.dequantize().shape == t.shape for t in tensors.values() if hasattr(t, "qdata"))


@given(st.data())
def test_an_index_of_shards(files, data):
    path = files / "index.json"
    path.write_text(json.dumps(changed({"weight_map": {"a": "one", "b": "two"}}, data)))
    try:
        names = inside.shard_names(path)
    except FormatError as error:
        assert path.name in str(error)
    else:
        assert all((files / name).resolve().is_relative_to(files) for name in names)
