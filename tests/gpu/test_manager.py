"""A model's way onto the GPU and off it, and the memory that it takes there."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import cuda, nn

import torchspill
from torchspill import BudgetError, Manager, TorchspillError

from devices import DEVICE, THREE_TIERS, assert_matches
from support import KIB, MIB, assert_paged_within_budget, assert_same_bits, evict_all, inside, is_paged
from support.manual import common_names, examples_of
from support.models import MLP, Language
from support.training import OPTIMIZERS, train


def deep():
    return MLP(96, 40)


def by_manage():
    return (model := deep()), torchspill.manage(model, THREE_TIERS, device=DEVICE)


def by_to():
    manager = torchspill.manage(model := deep(), THREE_TIERS)
    return model.to(DEVICE), manager


def by_init():
    with (manager := Manager(THREE_TIERS, device=DEVICE)).init():
        model = deep()
    return model, manager


@pytest.mark.parametrize("arrive", [by_manage, by_to, by_init])
def test_a_model_arrives_without_ever_being_whole_on_the_gpu(arrive):
    torch.manual_seed(1)
    expected = train(deep().to(DEVICE), steps=1)
    torch.manual_seed(1)
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    model, manager = arrive()
    assert cuda.max_memory_allocated() - before < 300 * KIB < manager.stats().managed_bytes["parameter"] / 4
    assert {p.device for p in model.parameters()} == {DEVICE} and all(
        is_paged(m.weight) for m in [*model][::2]
    )
    assert_same_bits(train(model, steps=1), expected)
    assert_paged_within_budget(manager)


def test_a_model_that_is_already_there_leaves_the_gpu():
    model = deep().to(DEVICE)
    values, before = copy.deepcopy(model).cpu().state_dict(), cuda.memory_allocated()
    torchspill.manage(model, THREE_TIERS)
    assert before - cuda.memory_allocated() > MIB
    assert_same_bits(model.state_dict(), values)


def test_an_optimizer_from_before_and_ties_follow_the_move():
    model = Language("gpt2", n_layer=1)
    optimizers, plain = OPTIMIZERS["adamw"](model.parameters()), copy.deepcopy(model).to(DEVICE)
    torchspill.manage(model, THREE_TIERS, device=DEVICE)
    assert model.net.lm_head.weight is model.net.transformer.wte.weight
    torch.manual_seed(1)
    expected = train(plain.eval(), steps=2)
    torch.manual_seed(1)
    assert_same_bits(train(model.eval(), optimizers, steps=2), expected)


def test_moving_back_and_changing_dtype():
    def program(model):
        return [train(model.to(where), steps=2) for where in (torch.bfloat16, "cpu", DEVICE)]

    assert_matches(MLP, program)


def test_loading_from_hugging_face(tmp_path):
    plain = Language("llama")
    plain.net.save_pretrained(tmp_path)
    model, manager = copy.deepcopy(plain), Manager(THREE_TIERS, device=DEVICE)
    model.net = torchspill.hf.from_pretrained(tmp_path, manager=manager)
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {DEVICE}
    results = []
    for each in (model, plain.eval().to(DEVICE)):
        torch.manual_seed(1)
        results.append(train(each, steps=2))
    assert_same_bits(*results)
    assert_paged_within_budget(manager)


def test_savers_get_the_updated_values(tmp_path):
    def program(model):
        train(model, "adamw-fused", steps=1)
        torch.save(model.state_dict(), tmp_path / "state.pt")
        saved = torch.load(tmp_path / "state.pt", weights_only=True)
        train(model, "adamw-fused", steps=1)
        model.net.save_pretrained(tmp_path)
        model.load_state_dict(saved)
        return saved, load_file(tmp_path / "model.safetensors"), model.net.lm_head.weight[:2].tolist()

    assert_matches(lambda: Language("gpt2"), program)


def test_a_checkpoint_resumes(tmp_path):
    def start():
        torchspill.manage(model := MLP(), THREE_TIERS, device=DEVICE)
        return model, OPTIMIZERS["adamw-fused"](model.parameters())

    first, second = start(), start()
    train(*first)
    torchspill.save_checkpoint(tmp_path / "run", *first)
    torchspill.load_checkpoint(tmp_path / "run", *second)
    moments = [state["exp_avg"] for state in second[1][0].state.values()]
    assert all(is_paged(moment) and moment.device == DEVICE for moment in moments)
    results = []
    for each in (first, second):
        torch.manual_seed(1)
        results.append((train(*each), each[0].state_dict()))
    assert_same_bits(*results)


def test_closing_gives_ordinary_tensors_back():
    model, manager = assert_matches(MLP)
    values = {name: tensor.cpu().tolist() for name, tensor in model.state_dict().items()}
    manager.close()
    assert all(type(p) is nn.Parameter and p.device == DEVICE for p in model.parameters())
    assert {name: tensor.tolist() for name, tensor in model.state_dict().items()} == values
    assert manager.stats().page_locked_bytes == manager.stats().used_bytes["cuda"] == 0


def test_resident_gives_an_address_on_the_gpu():
    model, manager = by_manage()
    weight, expected = model[0].weight, model[0].weight.tolist()
    evict_all(manager)
    with pytest.raises(TorchspillError, match="resident"):
        weight.data_ptr()
    with manager.resident(weight), torch.no_grad():
        storage = torch._C._construct_storage_from_data_pointer(weight.data_ptr(), DEVICE, weight.nbytes)
        torch.empty(0, device=DEVICE).set_(storage).neg_()
    evict_all(manager)
    assert (-weight).tolist() == expected


def test_an_address_or_a_storage_is_the_gpus_and_a_true_alias():
    model, manager = by_manage()
    detached = model[0].weight.detach()
    storage = torch._C._construct_storage_from_data_pointer(detached.data_ptr(), DEVICE, detached.nbytes)
    assert detached.untyped_storage().data_ptr() == storage.data_ptr()
    torch.empty(0, device=DEVICE).set_(storage).fill_(2)
    storage = model[2].weight.untyped_storage()
    model[2].weight.detach().add_(1)
    assert storage.device == DEVICE
    storage.fill_(0)
    del storage, detached
    evict_all(manager)
    assert all(map(is_paged, model.parameters()))
    assert (model[0].weight == 2).all() and not model[2].weight.any()


def test_with_a_full_disk_saving_takes_no_room_on_the_gpu(tmp_path):
    model = Language("gpt2")
    expected = copy.deepcopy(model.net.state_dict())
    manager = torchspill.manage(model, {"cuda": "192KiB", "disk": "64KiB"}, device=DEVICE)
    torch.save(model.net.state_dict(), tmp_path / "state.pt")
    model.net.save_pretrained(tmp_path)
    assert manager.stats().shared_bytes == 0
    assert_same_bits(torch.load(tmp_path / "state.pt", weights_only=True), expected)
    saved = load_file(tmp_path / "model.safetensors")
    assert expected.keys() - saved.keys() == {"lm_head.weight"}
    assert_same_bits(saved, {name: expected[name] for name in saved})
    model.net.lm_head.weight.detach().zero_()
    torch.save(model.net.state_dict(), tmp_path / "state.pt")
    assert not torch.load(tmp_path / "state.pt", weights_only=True)["lm_head.weight"].any()


def test_an_rnn_that_was_flattened_gets_storages_of_its_own():
    rnn = nn.RNN(64, 64).to(DEVICE)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(rnn.parameters()).detach(), rnn.parameters())
    expected = rnn(x := torch.randn(3, 64, device=DEVICE))[0].detach()
    torchspill.manage(rnn, THREE_TIERS)
    assert inside.count_storages(rnn.parameters()) == 4
    assert_same_bits(rnn(x)[0], expected)


def test_a_budget_that_is_too_small_names_the_least():
    torchspill.manage(model := MLP(), {"cuda": "16KiB"}, device=DEVICE)
    with pytest.raises(BudgetError, match=r"GPU budget.*'0.weight'") as raised:
        model.loss()
    torchspill.manage(model := MLP(), {"cuda": raised.value.least_budget}, device=DEVICE)
    assert model.loss().isfinite()


def test_the_manuals_example(tmp_path):
    names, (example,) = common_names(), examples_of("docs/gpu.md")
    exec(example, names)
    assert names["loss"].device == DEVICE
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        evict_all(names["manager"])
    assert any(event.name.startswith("torchspill::start download") for event in profiler.events())
    names["manager"].save_timeline(tmp_path / "run.html")
    assert "GPU: up to" in (tmp_path / "run.html").read_text()


def test_a_checkpoints_extra_comes_back_on_the_cpu(tmp_path):
    model, extra = MLP(), {"average": torch.randn(32 * KIB)}
    torchspill.manage(model, {"cuda": "192KiB", "cpu": "512KiB"}, device=DEVICE)
    torchspill.save_checkpoint(tmp_path, model, extra=extra)
    loaded = torchspill.load_checkpoint(tmp_path, model)
    assert loaded["average"].is_cpu and is_paged(loaded["average"])
    assert_same_bits(loaded, extra)


def test_the_cuda_array_interface_lends_memory_while_its_object_lives():
    model, manager = by_manage()
    data = model[0].weight.data
    address, _ = data.__cuda_array_interface__["data"]
    model.loss()
    evict_all(manager)
    storage = torch._C._construct_storage_from_data_pointer(address, DEVICE, data.nbytes)
    torch.empty(0, device=DEVICE).set_(storage).fill_(2)
    assert set(data.flatten().tolist()) == {2}
    del data
    evict_all(manager)
    assert is_paged(model[0].weight)


@pytest.mark.parametrize("budget", [THREE_TIERS, "auto"])
def test_an_extension_gets_no_pointer_to_a_weight_outside_resident(budget):
    manager = torchspill.manage(model := MLP(), budget, device=DEVICE)
    for tensor in (model[0].weight, model[0].weight.t()[1]):
        # It asks for a const pointer, in C++ and with no op.
        with pytest.raises(RuntimeError, match=r"manager\.resident"):
            torch._C._is_cow_tensor(tensor)
    with manager.resident(model[0].weight):
        assert not torch._C._is_cow_tensor(model[0].weight)


def test_saving_what_all_fits_gives_the_cpus_tensors_and_moves_nothing(tmp_path):
    def program(model):
        saved = []
        for _ in range(2):
            train(model, "adamw-fused", steps=1)
            for _ in range(2):
                model.net.save_pretrained(tmp_path)
                saved.append(copy.deepcopy(load_file(tmp_path / "model.safetensors")))
                model.net.lm_head.weight.detach().mul_(0.5)
        torch.save(model.state_dict(), tmp_path / "state.pt")
        return saved, torch.load(tmp_path / "state.pt", weights_only=True)

    model, manager = assert_matches(lambda: Language("gpt2"), program, "auto", check=lambda _: None)
    assert all(tensor.is_cpu for tensor in torch.load(tmp_path / "state.pt", weights_only=True).values())
    assert all(map(inside.is_in_place, model.parameters())) and manager.stats().bytes_downloaded == 0


def test_a_save_sees_what_an_alias_has_written_since_the_last(tmp_path):
    torchspill.manage(model := nn.Linear(96, 96), device=DEVICE)
    for value in (1, 2):
        torch.from_dlpack(model.weight.detach()).fill_(value)
        torch.save(model.state_dict(), tmp_path / "state.pt")
        assert (torch.load(tmp_path / "state.pt", weights_only=True)["weight"] == value).all()
