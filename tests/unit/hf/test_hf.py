"""torchspill.hf.from_pretrained, against transformers' own."""

import json
import os
import shutil

import peft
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


def llama(seed=0):
    torch.manual_seed(seed)
    return MODELS["llama"]().net


def save_adapter(folder, base, model=None, **options):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    model = model or transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, config).save_pretrained(folder)


def with_its_adapter(folder):
    save_adapter(folder, folder)
    return folder, {}


def an_adapter_alone(folder):
    save_adapter(folder / "adapter", folder)
    return folder / "adapter", {"adapter_name": "mine"}


def an_adapter_with_a_head(folder):
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(folder, pad_token_id=0)
    save_adapter(folder / "adapter", folder, model, task_type="SEQ_CLS")
    return folder / "adapter", {"model_class": auto, "pad_token_id": 0}


def an_adapter_in_a_subfolder(folder):
    save_adapter(folder / "inner", folder)
    return folder, {"adapter_kwargs": {"subfolder": "inner"}}


def a_sharded_variant_in_a_subfolder(folder):
    llama(1).save_pretrained(folder / "inner")
    llama(2).save_pretrained(folder / "inner", variant="other", max_shard_size="60kB")
    return folder, {"subfolder": "inner", "variant": "other"}


def weights_that_the_config_names(folder):
    llama(1).save_pretrained(folder / "inner")
    (folder / "inner" / "model.safetensors").rename(folder / "named.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "named.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, {}


def a_pickle_by_choice(folder):
    torch.save(llama(1).state_dict(), folder / "pytorch_model.bin")
    return folder, {"use_safetensors": False}


def a_config_from_elsewhere(folder):
    llama(1).save_pretrained(folder / "inner")
    (folder / "inner" / "config.json").unlink()
    return folder / "inner", {"config": str(folder), "model_class": transformers.LlamaForCausalLM}


def a_revision_in_the_cache(folder):
    repository = folder / "models--nobody--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(("main", "other")):
        llama(seed).save_pretrained(repository / "snapshots" / (str(seed) * 40))
        (repository / "refs" / revision).write_text(str(seed) * 40)
    return "nobody/tiny", {"cache_dir": folder, "revision": "other", "local_files_only": True}


@pytest.mark.parametrize(
    "arrange",
    [
        with_its_adapter,
        an_adapter_alone,
        an_adapter_with_a_head,
        an_adapter_in_a_subfolder,
        a_sharded_variant_in_a_subfolder,
        weights_that_the_config_names,
        a_pickle_by_choice,
        a_config_from_elsewhere,
        a_revision_in_the_cache,
    ],
)
def test_the_files_are_those_that_transformers_picks(arrange, tmp_path):
    (bare := llama().eval()).save_pretrained(tmp_path)
    name, options = arrange(tmp_path)
    torch.manual_seed(1)
    model = from_pretrained(name, manager := Manager("128KiB"), **options)
    torch.manual_seed(1)
    plain = options.pop("model_class", transformers.AutoModelForCausalLM).from_pretrained(name, **options)
    tokens = torch.randint(3, 90, (1, 8))
    assert_same_bits([model.state_dict(), model(tokens).logits], [plain.state_dict(), plain(tokens).logits])
    assert not torch.equal(plain(tokens).logits, bare(tokens).logits)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in plain.parameters()]
    assert all(map(is_paged, model.parameters())) and model.name_or_path == plain.name_or_path
    assert not any(map(is_paged, plain.parameters()))
    assert_paged_within_budget(manager)


def test_an_adapter_for_another_class_is_not_dropped_in_silence(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"no place.*score.*model_class="):
        from_pretrained(an_adapter_with_a_head(tmp_path)[0], Manager("128KiB"))


def test_an_adapter_is_not_dropped_in_silence_for_want_of_peft(tmp_path, monkeypatch):
    llama().save_pretrained(tmp_path)
    with_its_adapter(tmp_path)
    for module in ("utils", "integrations.peft"):
        monkeypatch.setattr(f"transformers.{module}.is_peft_available", lambda: False)
    with pytest.warns(UserWarning, match="has an adapter.*Install peft"):
        assert not hasattr(from_pretrained(tmp_path, Manager("128KiB")), "peft_config")


def test_a_pickled_adapter_loads_as_in_peft(tmp_path):
    llama().save_pretrained(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    plain = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    plain.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    model = from_pretrained(tmp_path / "adapter", Manager("128KiB"))
    assert_same_bits(model.state_dict(), base.state_dict())


def test_a_home_folder_and_an_index_with_no_metadata(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(source := llama(), tmp_path / "model", "sharded")
    index = tmp_path / "model" / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"]}))
    shutil.move(tmp_path / "model" / "config.json", tmp_path)
    model = from_pretrained("~/model", Manager("128KiB"), config="~")
    assert_same_bits(model.state_dict(), source.state_dict())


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


def swell_the_header(folder):
    header = b'{"a":{"dtype":"F32","data_offsets":[0,4],"shape":[1' + b",1" * (1 << 21) + b"]}}"
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    return "model.safetensors: its header has .* over the limit"


def leave_only_a_ranks_file(folder):
    (folder / "model.safetensors").rename(folder / "shard-00001-model-00001-of-00001.safetensors")
    return "is a distributed checkpoint|has no weights"  # The second before transformers had them.


def name_no_base(folder):
    save_adapter(folder, folder, llama())
    for name in ("config.json", "model.safetensors"):
        (folder / name).unlink()
    return "does not name its base model"


def pickle_code(folder):
    torch.save({"a": RunsCode(folder / "ran")}, folder / "pytorch_model.bin")
    return "pytorch_model.bin"


@pytest.mark.parametrize(
    ("form", "damage"),
    [
        *(("single", damage) for damage in (truncate, lose_the_weights, swell_the_header)),
        *(("single", damage) for damage in (leave_only_a_ranks_file, name_no_base)),
        *(("sharded", damage) for damage in (lose_a_shard, damage_the_index, point_outside)),
        ("pickle", pickle_code),
    ],
)
def test_damaged_models_are_refused_by_name(form, damage, tmp_path):
    save(MODELS["llama"]().net, tmp_path, form)
    with pytest.raises(FormatError, match=damage(tmp_path)):
        from_pretrained(tmp_path, Manager("128KiB"))
    assert not (tmp_path / "ran").exists()


def test_a_ranks_file_beside_the_weights_is_passed_over(tmp_path):
    (source := llama()).save_pretrained(tmp_path)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "shard-00001-model-00001-of-00001.safetensors")
    model = from_pretrained(tmp_path, manager := Manager("128KiB"))
    assert_same_bits(model.state_dict(), source.state_dict())
    assert_paged_within_budget(manager)


def test_a_transformers_that_loads_in_another_way_is_refused(tmp_path, monkeypatch):
    class Other(transformers.LlamaForCausalLM):
        _load_pretrained_model = vars(transformers.PreTrainedModel)["_load_pretrained_model"]

    llama().save_pretrained(tmp_path)
    with pytest.raises(TorchspillError, match="by a way of its own"):
        from_pretrained(tmp_path, Manager("128KiB"), model_class=Other)
    before = dict(vars(transformers.modeling_utils))
    monkeypatch.delattr(transformers.PreTrainedModel, "_load_pretrained_model")
    with pytest.raises(TorchspillError, match=r"has no _load_pretrained_model.*Install"):
        from_pretrained(tmp_path, Manager("128KiB"))
    assert vars(transformers.modeling_utils) == before


def test_a_function_that_was_imported_during_a_load_is_transformers_own_after_it(tmp_path):
    llama().save_pretrained(tmp_path)
    kept = []

    def skip(*_):
        kept.append(transformers.modeling_utils.get_checkpoint_shard_files)

    from_pretrained(tmp_path, Manager("128KiB"), "q8_0", skip=skip)
    with pytest.raises(ValueError, match="Can't find a checkpoint index"):
        kept[0](str(tmp_path), str(tmp_path / "absent.json"))


def test_skip_with_nothing_quantized_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.raises(TorchspillError, match="Pass both"):
        from_pretrained(tmp_path, Manager("128KiB"), skip="lm_head")


@pytest.mark.parametrize("option", [{"device_map": "auto"}, {"state_dict": {}}])
def test_unsupported_options_are_refused(option, tmp_path):
    with pytest.raises(TorchspillError, match=next(iter(option))):
        torchspill.hf.from_pretrained(tmp_path, Manager("128KiB"), **option)


def test_an_error_of_ours_is_not_buried_in_the_conversion_log(tmp_path, monkeypatch):
    MODELS["mixtral"]().net.save_pretrained(tmp_path)

    def stack(*args, **kwargs):
        raise torchspill.BudgetError("The disk budget is used up.", 7)

    monkeypatch.setattr(torch, "stack", stack)
    with pytest.raises(torchspill.BudgetError, match="used up"):
        from_pretrained(tmp_path, Manager("192KiB"))
