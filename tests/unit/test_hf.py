"""torchspill.hf.from_pretrained, against transformers' own."""

import json
import os

import pytest
import torch
import transformers

import torchspill
from torchspill import FormatError, Manager, TorchspillError
from torchspill.hf import from_pretrained

from support import assert_paged_within_budget, assert_same_bits, is_paged
from support.models import MODELS
from support.training import train


def save(model, folder, form):
    model.save_pretrained(folder, max_shard_size="60kB" if form == "sharded" else "1GB")
    if form == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")


@pytest.mark.parametrize("form", ["single", "sharded", "pickle"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "t5", "resnet"])
@pytest.mark.sampled(4)
def test_loads_and_trains_like_transformers(name, form, tmp_path):
    wrapper = MODELS[name]()
    train(wrapper, steps=1)  # So that BatchNorm's statistics are not the defaults.
    save(wrapper.net, tmp_path, form)
    manager = Manager("192KiB")
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) > 192 << 10

    results = []
    for net in (type(wrapper.net).from_pretrained(tmp_path), from_pretrained(tmp_path, manager=manager)):
        assert not net.training and net.name_or_path == str(tmp_path)
        buffers = {key: buffer.clone() for key, buffer in net.named_buffers()}
        wrapper.net = net.train()
        torch.manual_seed(1)
        results.append([buffers, train(wrapper, steps=2), net.state_dict(), len(list(net.parameters()))])
    assert_same_bits(results[1], results[0])
    assert all(map(is_paged, net.parameters()))
    assert manager.stats().managed_bytes["temporary"] == 0
    assert_paged_within_budget(manager)

    net.save_pretrained(tmp_path / "out")
    assert_same_bits(type(net).from_pretrained(tmp_path / "out").state_dict(), results[0][2])


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": torch.float32}, {"dtype": "auto"}, {"attn_implementation": "eager", "rms_norm_eps": 0.5}],
    ids=str,
)
def test_options_mean_what_they_do_in_transformers(options, tmp_path):
    source = MODELS["llama"]().net.bfloat16()
    source.generation_config.max_new_tokens = 3
    source.save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    model = from_pretrained(str(tmp_path), Manager("128KiB"), **options)
    tokens = torch.randint(3, 90, (1, 8))
    assert_same_bits(
        [model(tokens).logits, model.generate(tokens)], [plain(tokens).logits, plain.generate(tokens)]
    )
    assert model.config.to_dict() == plain.config.to_dict()


def test_a_new_head_is_initialised_as_transformers_would(tmp_path):
    MODELS["llama"]().net.save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    torch.manual_seed(1)
    plain = auto.from_pretrained(tmp_path, num_labels=30)
    torch.manual_seed(1)
    model, info = from_pretrained(
        tmp_path, Manager("128KiB"), model_class=auto, num_labels=30, output_loading_info=True
    )
    assert_same_bits(model.state_dict(), plain.state_dict())
    assert set(info["missing_keys"]) == {"score.weight"} and is_paged(model.score.weight)


class RunsCode:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def truncate(folder):
    os.truncate(folder / "model.safetensors", 5000)
    return "model.safetensors"


def lose_a_shard(folder):
    shard = next(folder.glob("model-00002-*"))
    shard.unlink()
    return shard.name


def damage_the_index(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": ')
    return "index.json"


def point_outside(folder):
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "../b.safetensors"}})
    )
    return "inside the model's folder"


def lose_the_weights(folder):
    (folder / "model.safetensors").unlink()
    return "has no weights"


def pickle_code(folder):
    torch.save({"a": RunsCode(folder / "ran")}, folder / "pytorch_model.bin")
    return "pytorch_model.bin"


@pytest.mark.parametrize(
    ("form", "damage"),
    [
        *(("single", damage) for damage in (truncate, lose_the_weights)),
        *(("sharded", damage) for damage in (lose_a_shard, damage_the_index, point_outside)),
        ("pickle", pickle_code),
    ],
)
def test_damaged_models_are_refused_by_name(form, damage, tmp_path):
    save(MODELS["llama"]().net, tmp_path, form)
    with pytest.raises(FormatError, match=damage(tmp_path)):
        from_pretrained(tmp_path, Manager("128KiB"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("option", [{"device_map": "auto"}, {"state_dict": {}}])
def test_unsupported_options_are_refused(option, tmp_path):
    with pytest.raises(TorchspillError, match=next(iter(option))):
        torchspill.hf.from_pretrained(tmp_path, Manager("128KiB"), **option)
