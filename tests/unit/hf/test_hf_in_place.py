"""Weights that have not changed are read from the files that they came from."""

import copy
import ctypes
import os
import shutil

import peft
import pytest
import torch
import transformers

from torchspill import Manager, SpillError
from torchspill.hf import from_pretrained
from torchspill.quant import QTensor, save_safetensors

from support import assert_paged_within_budget, assert_same_bits, inside
from support.models import MODELS

TOKENS = torch.arange(3, 19)[None]
Plain = transformers.AutoModelForCausalLM


def saved(folder, name="llama", seed=0, **options):
    torch.manual_seed(seed)
    MODELS[name]().net.bfloat16().save_pretrained(folder, **options)
    return folder


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def tiny_bytes(model):
    """What is under a page is read at once, and takes up to two if it has to make way."""
    return sum(8192 for each in model.parameters() if each.nbytes < 4096)


def trained(model, tokens=TOKENS):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(
    ("name", "shard", "dtype"), [("llama", "1GB", "auto"), ("mixtral", "40kB", "float32")]
)
def test_loading_moves_nothing_and_running_writes_nothing(name, shard, dtype, tmp_path):
    manager = Manager("96KiB")
    model = from_pretrained(saved(tmp_path, name, max_shard_size=shard), manager, dtype=dtype)
    assert manager.stats().bytes_read == 0
    for _ in range(3):
        assert_same_bits(logits(model), logits(Plain.from_pretrained(tmp_path, dtype=dtype)))
    assert_paged_within_budget(manager)
    assert manager.stats().peak_bytes["disk"] <= tiny_bytes(model)
    assert manager.stats().compute_steps_foreseen > 0
    assert f"read in place from {tmp_path}" in manager.report()


def test_training_leaves_the_file_alone(tmp_path):
    before = (path := saved(tmp_path) / "model.safetensors").read_bytes()
    model = trained(from_pretrained(tmp_path, manager := Manager("128KiB")))
    assert_same_bits(model.state_dict(), trained(Plain.from_pretrained(tmp_path)).state_dict())
    assert manager.stats().bytes_written > 0 and path.read_bytes() == before


def test_a_model_that_fits_comes_to_stay_in_place(tmp_path):
    model = from_pretrained(saved(tmp_path), manager := Manager("64MiB"), dtype=torch.float32)
    logits(model)
    assert all(inside.is_in_place(each) for each in model.model.layers.parameters())
    logits(model)
    logits(model)
    before = manager.stats().bytes_read
    assert_same_bits(logits(model), logits(Plain.from_pretrained(tmp_path, dtype=torch.float32)))
    assert manager.stats().bytes_read == before
    inside.assert_ledger_matches_blocks(manager)


def test_weights_that_make_way_are_written_only_if_they_have_changed(tmp_path):
    models = from_pretrained(saved(tmp_path), manager := Manager("64MiB")), Plain.from_pretrained(tmp_path)
    for model in models:
        logits(model)
        (changed := model.model.layers[0].mlp.up_proj.weight).data[-1, -1] += 1
    inside.evict_all(manager)
    assert changed.nbytes <= manager.stats().bytes_written <= changed.nbytes + tiny_bytes(model)
    assert_same_bits(*(model.state_dict() for model in models))


def delete(folder, model):
    shutil.rmtree(folder)


def move(folder, model):
    (folder / "model.safetensors").rename(folder / "elsewhere")


def link_and_protect(folder, model):
    os.link(folder / "model.safetensors", folder / "backup")
    (folder / "backup").chmod(0o400)
    logits(model)
    (folder / "backup").chmod(0o400)
    os.link(folder / "backup", folder / "another")
    (folder / "another").unlink()


def save_another_over_it(folder, model):
    saved(folder, seed=1)


def save_it_over_itself(folder, model):
    expected = logits(model)
    model.save_pretrained(folder)
    assert_same_bits(logits(Plain.from_pretrained(folder)), expected)


@pytest.mark.parametrize("act", [delete, move, link_and_protect, save_another_over_it, save_it_over_itself])
def test_what_people_do_to_a_folder_is_harmless(act, tmp_path):
    expected = logits(Plain.from_pretrained(folder := saved(tmp_path / "model")))
    model = from_pretrained(folder, manager := Manager("96KiB"))
    act(folder, model)
    assert_same_bits(logits(model), expected)
    assert_paged_within_budget(manager)


@pytest.mark.parametrize("share", [0.5, 0.75])
def test_addresses_hold_while_a_model_that_was_never_used_is_saved(share, tmp_path):
    sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    (plain := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, Manager(int(share * (tmp_path / "model.safetensors").stat().st_size)))
    addresses = {name: each.data_ptr() for name, each in model.state_dict().items()}
    for name, each in plain.state_dict().items():
        assert ctypes.string_at(addresses[name], each.nbytes) == each.numpy().tobytes(), name
    model.save_pretrained(tmp_path)
    assert_same_bits(Plain.from_pretrained(tmp_path).state_dict(), plain.state_dict())


def test_copies_and_casts_of_a_base_that_has_run_write_nothing(tmp_path):
    model, plain = (
        from_pretrained(saved(tmp_path), manager := Manager("128KiB")),
        Plain.from_pretrained(tmp_path),
    )
    for each in (model, plain):
        logits(each)
        each.lm_head.weight.data[3] += 1
    assert_same_bits(logits(copy.deepcopy(model).float()), logits(plain.float()))
    assert manager.stats().bytes_written <= 4 * model.lm_head.weight.nbytes + 3 * tiny_bytes(model)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(bytes(20_000))


def overwrite_and_keep_its_time(path):
    before = path.stat()
    path.chmod(0o600)
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 5000)


@pytest.mark.parametrize("change", [overwrite, overwrite_and_keep_its_time, truncate])
def test_a_file_that_changes_is_named_unless_it_was_copied(change, tmp_path):
    expected = logits(Plain.from_pretrained(saved(tmp_path)))
    model = from_pretrained(tmp_path, manager := Manager("96KiB"))
    copied = from_pretrained(tmp_path, copier := Manager("96KiB"), in_place=False)
    logits(model)
    change(tmp_path / "model.safetensors")
    for _ in range(2):
        with pytest.raises(SpillError, match=f"{tmp_path}/model.safetensors has changed.*in_place=False"):
            logits(model)
    assert manager.stats().pinned_bytes == 0
    assert_same_bits(logits(copied), expected)
    assert "copied from" in copier.report() and copier.stats().bytes_written > 0


@pytest.mark.parametrize("budget", ["96KiB", "64MiB"])
def test_a_pickle_is_copied_since_torch_save_writes_over_it(budget, tmp_path):
    plain, path = Plain.from_pretrained(saved(tmp_path)), tmp_path / "pytorch_model.bin"
    torch.save(plain.state_dict(), path)
    insisting = from_pretrained(tmp_path, manager := Manager(budget), use_safetensors=False, in_place=True)
    assert_same_bits(logits(insisting), logits(plain))
    assert manager.stats().bytes_written == 0 and "read in place" in manager.report()

    model = from_pretrained(tmp_path, manager := Manager(budget), use_safetensors=False)
    torch.save({}, path)
    assert_same_bits(model.state_dict(), plain.state_dict())
    assert f"copied from {path}: torch.save would write over it" in manager.report()


def test_a_file_on_a_network_is_copied_with_its_adapter(tmp_path, monkeypatch):
    config = peft.LoraConfig(r=64, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(Plain.from_pretrained(saved(tmp_path)), config).save_pretrained(tmp_path)
    expected = logits(Plain.from_pretrained(tmp_path, dtype=torch.float32))
    inside.pretend_file_system(monkeypatch, "nfs4")
    model = from_pretrained(tmp_path, manager := Manager("128KiB"), dtype=torch.float32)
    for path in tmp_path.glob("*.safetensors"):
        truncate(path)
    assert_same_bits(logits(model), expected)
    assert "on nfs4" in manager.report() and "in_place=True" in manager.report()


def test_a_file_system_that_refuses_direct_reads(tmp_path, monkeypatch):
    expected, refusals = (
        logits(Plain.from_pretrained(saved(tmp_path))),
        iter([OSError(22, "Invalid argument")]),
    )

    def refuse_once():
        for error in refusals:
            raise error

    inside.before_disk(monkeypatch, "read", refuse_once)
    assert_same_bits(logits(from_pretrained(tmp_path, Manager("96KiB"))), expected)


def test_a_disk_that_fails_is_named_and_may_recover(tmp_path):
    model = from_pretrained(saved(tmp_path), Manager("96KiB"))
    with pytest.MonkeyPatch.context() as patch:
        inside.fail_disk(patch, "read", OSError(5, "Input/output error"))
        with pytest.raises(SpillError, match=f"Cannot read the weights in {tmp_path}.*Input/output"):
            logits(model)
    assert_same_bits(logits(model), logits(Plain.from_pretrained(tmp_path)))


def test_closing_frees_the_model_from_its_file(tmp_path):
    expected = logits(Plain.from_pretrained(saved(tmp_path)))
    model = from_pretrained(tmp_path, manager := Manager("96KiB"))
    logits(model)
    before = len(os.listdir("/proc/self/fd"))
    manager.close()
    assert len(os.listdir("/proc/self/fd")) <= before - 2  # That file, and the spill file.
    truncate(tmp_path / "model.safetensors")
    assert_same_bits(logits(model), expected)


def test_quantizing_never_stores_the_dense_weights(tmp_path):
    size = (saved(tmp_path) / "model.safetensors").stat().st_size
    model = from_pretrained(tmp_path, manager := Manager(size), "q4_0", dtype=torch.float32)
    assert manager.stats().bytes_written == 0
    assert inside.is_in_place(model.model.layers[0].mlp.up_proj.weight.qdata)


def test_skip_expands_a_stack_that_is_packed_in_the_file(tmp_path):
    packed = from_pretrained(saved(tmp_path, "mixtral"), Manager("1MiB"), "q8_0", dtype=torch.float32)
    save_safetensors(tmp_path / "model.safetensors", packed.state_dict())
    model = from_pretrained(tmp_path, Manager("1MiB"), skip="gate_up_proj", dtype=torch.float32)
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, packed))
    assert isinstance(theirs.gate_up_proj, QTensor) and not isinstance(ours.gate_up_proj, QTensor)
    assert_same_bits(ours.gate_up_proj, theirs.gate_up_proj.dequantize())


def test_in_place_is_checked(tmp_path):
    with pytest.raises(ValueError, match="in_place"):
        from_pretrained(tmp_path, Manager("1MiB"), in_place="yes")


@pytest.mark.parametrize("quantize", ["q4_0", None])
@pytest.mark.sampled(2)
def test_budgets_around_the_models_size_are_kept(quantize, tmp_path):
    sizes = {"vocab_size": 3000, "hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2)).save_pretrained(
        tmp_path
    )
    size = (tmp_path / "model.safetensors").stat().st_size // (1 if quantize is None else 7)
    for share in (0.9, 1.02, 1.1, 1.5, 2.5):
        model = from_pretrained(tmp_path, manager := Manager(int(share * size)), quantize)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        trained(model, torch.arange(0, 3000, 30)[None])
        assert manager.stats().peak_bytes["cpu"] <= manager.stats().budget_bytes["cpu"], share
        inside.assert_ledger_matches_blocks(manager)
