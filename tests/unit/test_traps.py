"""Ways in which a wrapper tensor could be silently wrong."""

import copy
import pickle
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

import torchspill

from support import assert_same_bits, evict_all, is_paged, paged
from support.models import MLP, MODELS, Language
from support.training import assert_matches, train


def between_steps(change):
    """A program that trains, applies ``change(model)`` and trains on."""

    def program(model):
        history = train(model, steps=1)
        with torch.no_grad():
            outcome = change(model)
        return history, train(model, steps=2), outcome

    return program


def rebind_data(model):
    model[0].weight.data = torch.randn(96, 96) / 10
    model[2].weight.data = model[2].weight.data * 0.5
    model[4].weight.data = model[6].weight.data


def rebind_by_set(model):
    model[0].weight.set_(torch.randn(96, 96) / 10)
    model[2].weight.set_(model[4].weight.clone())
    model[6].weight.set_(torch.randn(10_000).untyped_storage(), 16, (96, 96), (96, 1))


def transpose_in_place(model):
    model[0].weight.t_()
    model[2].bias.unsqueeze_(0).squeeze_(0)


def cast(model):
    model.to(torch.bfloat16).double()


def prune_in_place(model):
    for layer in list(model)[::2]:
        layer.weight[layer.weight.abs() < 0.03] = 0
        layer.weight.data[:, 3].zero_()


def prune_with_torch(model):
    prune.l1_unstructured(model[2], "weight", 0.5)
    prune.remove(model[2], "weight")


def load_weights(model):
    model.load_state_dict(MLP().state_dict())


def assign_weights(model):
    model.held_by_the_user = MLP().state_dict()
    model.load_state_dict(model.held_by_the_user, assign=True)


def add_adapter(model):
    model[0] = nn.Sequential(model[0], nn.Linear(96, 96))
    model[2].weight = nn.Parameter(torch.randn(96, 96) / 10)


def write_through_state_dict(model):
    for tensor in model.state_dict().values():
        tensor.mul_(0.9)


@pytest.mark.parametrize(
    "change",
    [
        *(rebind_data, rebind_by_set, transpose_in_place, cast, prune_in_place, prune_with_torch),
        *(load_weights, assign_weights, add_adapter, write_through_state_dict),
    ],
)
def test_changes_mid_run_hold_and_stay_paged(change):
    model, manager = assert_matches(MLP, between_steps(change), budget="256KiB")
    assert all(map(is_paged, model.parameters()))
    assert manager.stats().managed_bytes["parameter"] >= 5 * 96 * 96 * 4


def test_ema_copy():
    def program(model):
        ema = copy.deepcopy(model)
        averaged = optim.swa_utils.AveragedModel(
            model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9)
        )

        def update():
            averaged.update_parameters(model)
            for average, current in zip(ema.state_dict().values(), model.state_dict().values(), strict=True):
                average.lerp_(current, 0.1)

        return train(model, after_step=update), ema.state_dict(), averaged.state_dict(), train(ema)

    assert_matches(MLP, program)


def test_optimizer_state_is_paged_after_it_is_loaded():
    source = MLP()
    trained = optim.AdamW(source.parameters())
    train(source, [trained])

    def program(model):
        model.optimizer = optim.AdamW(model.parameters())
        checkpoint = copy.deepcopy(trained.state_dict())
        model.optimizer.load_state_dict(checkpoint)
        history = train(model, [model.optimizer])
        model.paged = [is_paged(state["exp_avg"]) for state in model.optimizer.state.values()]
        return history

    model, _ = assert_matches(MLP, program)
    assert len(model.paged) == 12 and all(model.paged)


def test_parameters_that_view_one_flat_buffer():
    def program(model):
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        flat = torch.empty(flat.shape).copy_(flat)
        nn.utils.vector_to_parameters(flat, model.parameters())
        history = train(model, after_step=lambda: flat.mul_(0.9))
        return history, flat

    assert_matches(MLP, program)


def test_ordinary_tensors_can_alias_paged_ones(manager):
    source = paged(manager, torch.zeros(5000))
    by_data, by_set = torch.ones(1), torch.ones(1)
    by_data.data = source
    by_set.set_(source)
    array, capsule = source.numpy(), torch.from_dlpack(source)
    evict_all(manager)
    source += 1
    array += 1
    for alias in (source, by_data, by_set, array, capsule):
        assert alias.tolist() == [2.0] * 5000
    assert manager.stats().shared_bytes == 20_000 and "not paged" in manager.report()
    del by_data, by_set, array, capsule, alias
    evict_all(manager)
    assert is_paged(source) and source.sum() == 10_000


def test_a_sparse_tensor_keeps_the_values_that_it_borrowed(manager):
    sparse = torch.sparse_coo_tensor(
        torch.arange(2000)[None], paged(manager, torch.ones(2000)), (2000,), check_invariants=False
    )
    evict_all(manager)
    assert sparse.to_dense().sum() == 2000
    del sparse
    assert manager.stats().pinned_bytes == 0


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, lambda n: nn.InstanceNorm1d(n, track_running_stats=True)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_running_statistics_survive_eviction(norm, mode):
    plain, model = norm(20_000), norm(20_000)
    manager = torchspill.manage(model, budget="512KiB")
    assert is_paged(model.running_mean)
    for _ in range(2):
        evict_all(manager)
        batch = torch.randn(2, 20_000, 2)
        with mode():
            assert_same_bits(model(batch), plain(batch))
    evict_all(manager)
    assert_same_bits(model.state_dict(), plain.state_dict())


@torch.library.custom_op("tests::undeclared_write", mutates_args=())
def undeclared_write(tensor: torch.Tensor) -> torch.Tensor:
    tensor.numpy()[:] = 5
    return torch.zeros(1)


def test_another_librarys_undeclared_write_survives_eviction(manager):
    tensor = paged(manager, torch.zeros(2000))
    evict_all(manager)
    undeclared_write(tensor)
    evict_all(manager)
    assert tensor.tolist() == [5] * 2000


def test_ties_can_be_found_by_address():
    model = Language("gpt2")
    manager = torchspill.manage(model, budget="128KiB")
    tensors = model.state_dict()
    for address in (lambda t: t.untyped_storage().data_ptr(), lambda t: t.data_ptr()):
        addresses = {name: address(tensor) for name, tensor in tensors.items()}
        evict_all(manager)
        assert addresses["net.lm_head.weight"] == address(tensors["net.transformer.wte.weight"])
        assert len(set(addresses.values())) == len(tensors) - 1 and all(addresses.values())


def test_identity_attributes_hooks_and_weak_references_are_kept():
    model, calls = MLP(), []
    weight = model[0].weight
    weight.tag, reference = "decay", weakref.ref(weight)
    early = weight.register_hook(lambda gradient: calls.append("earlier"))
    weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("accumulated"))
    manager = torchspill.manage(model, budget="128KiB")
    weight.register_hook(lambda gradient: calls.append("later"))
    model.loss().backward()
    assert calls == ["earlier", "later", "accumulated"]
    assert model[0].weight is weight is reference() and weight.tag == "decay" and is_paged(weight)
    early.remove()
    manager.close()
    model.loss().backward()
    assert calls[3:] == ["later", "accumulated"]


def test_a_parameter_subclass_keeps_its_methods():
    class Tagged(nn.Parameter):
        def tag(self):
            return "mine"

    model = nn.ParameterList([Tagged(torch.ones(2000))])
    manager = torchspill.manage(model, budget="128KiB")
    assert is_paged(model[0]) and isinstance(model[0], Tagged) and model[0].tag() == "mine"
    manager.close()
    assert type(model[0]) is Tagged


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated", "ignore:.*share memory with")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm]
)
def test_reparametrizations(wrap):
    def build():
        model = MLP()
        wrap(model[2])
        return model

    model, _ = assert_matches(build)
    assert all(map(is_paged, model.parameters()))


def test_lazy_modules():
    def build():
        model = MLP()
        model[0] = nn.LazyLinear(96)
        return model

    model, _ = assert_matches(build)
    assert is_paged(model[0].weight)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
def test_second_derivatives():
    def program(model):
        model.loss().backward(create_graph=True)
        penalty = sum(parameter.grad.square().sum() for parameter in model.parameters())
        return torch.autograd.grad(penalty, list(model.parameters()))

    assert_matches(MLP, program)


def test_a_retained_graph_runs_twice():
    def program(model):
        loss = model.loss()
        loss.backward(retain_graph=True)
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_matches(MLP, program)


def test_function_transforms():
    def program(model):
        def loss(weights, row):
            return torch.func.functional_call(model, weights, (row,)).sum()

        weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
        return torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, torch.randn(3, 96))

    assert_matches(MLP, program)


def test_sparse_gradients():
    def program(model):
        optimizer = optim.SparseAdam(model.parameters())
        for _ in range(3):
            sum(table(torch.randint(200, (30,))).square().sum() for table in model).backward()
            assert model[0].weight.grad.is_sparse
            optimizer.step()
            optimizer.zero_grad()

    assert_matches(lambda: nn.ModuleList(nn.Embedding(200, 64, sparse=True) for _ in range(4)), program)


def test_a_graph_from_before_manage_is_refused():
    model = MLP()
    loss = model.loss()
    with pytest.warns(UserWarning, match="stay outside the budget"):
        torchspill.manage(model, budget="128KiB")
    with pytest.raises(torchspill.TorchspillError, match="made before"):
        loss.backward()


@pytest.mark.parametrize(
    "modify",
    [
        lambda model, output: output.add_(1),
        lambda model, output: model[2].weight.add_(1),
        lambda model, output: model.state_dict()["2.weight"].add_(1),
        lambda model, output: torch._foreach_add_([model[2].weight], 1),
    ],
)
def test_in_place_modification_is_still_an_error(modify):
    model = MLP()
    torchspill.manage(model, budget="128KiB")
    output = model(torch.randn(32, 96))
    loss = output.sum()
    with torch.no_grad():
        modify(model, output)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_saved_views_of_any_layout_are_paged():
    class Strided(MLP):
        def forward(self, hidden):
            for layer in list(self)[::2]:
                hidden = layer(hidden).tanh()
                hidden = (
                    hidden.t().sin().t()
                    + hidden[:, 1::2].cos().repeat(1, 2)
                    + hidden[:1].expand(32, 96).tan()
                )
            return hidden

    model, manager = assert_matches(Strided)
    loss = model.loss()
    evict_all(manager)
    assert manager.stats().managed_bytes["activation"] >= 12 * 32 * 96 * 4
    assert manager.stats().shared_bytes == 0 and loss.requires_grad


def test_torch_chooses_the_same_foreach_path(manager):
    from torch.optim.optimizer import _foreach_supported_types
    from torch.utils._foreach_utils import _has_foreach_support

    model = MLP()
    manager.manage(model)
    model.loss().backward()
    weight = model[0].weight
    assert type(weight) in _foreach_supported_types
    assert _has_foreach_support([weight.grad], torch.device("cpu"))


def test_autocasts_cached_casts_are_paged():
    model = MODELS["llama"]()
    manager = torchspill.manage(model, budget="128KiB")
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        model.loss()
        assert manager.stats().managed_bytes["temporary"] > 200_000
    assert manager.stats().managed_bytes["temporary"] == 0


def test_reading_values_without_an_op(manager):
    tensor = torch.randn(300, 300)
    wrapper = paged(manager, tensor)
    for view in (lambda t: t, lambda t: t[5:, 7].view(-1), lambda t: t[2, 3]):
        evict_all(manager)
        assert view(wrapper).tolist() == view(tensor).tolist()
        assert repr(view(wrapper)) == repr(view(tensor))
        assert np.array_equal(np.asarray(view(wrapper)), view(tensor).numpy())
        assert_same_bits(copy.deepcopy(view(wrapper)), view(tensor))
        restored = pickle.loads(pickle.dumps(view(wrapper)))
        assert type(restored) is torch.Tensor and torch.equal(restored, view(tensor))
    assert f"{wrapper[2, 3]:.3f}" == f"{tensor[2, 3]:.3f}"


@pytest.mark.parametrize("lead", [4, 8, 40])
@pytest.mark.filterwarnings("ignore:A tensor that borrows its memory")
def test_weights_that_are_not_aligned_stay_so(lead):
    def build():
        model = MLP(width=128)
        for layer in list(model)[::2]:
            storage = torch.UntypedStorage(lead + layer.weight.nbytes)[lead:]
            layer.weight.data = torch.empty(0).set_(storage).view(128, 128).copy_(layer.weight.data)
        return model

    def program(model):
        model.loss = partial(model.loss, rows=1)
        return train(model), pickle.loads(pickle.dumps(model[0].weight)), model[2].weight.tolist()

    model, manager = assert_matches(build, program)
    manager.close()
    assert model[0].weight.data_ptr() % 64 == lead


def test_resizing(manager):
    wrapper = paged(manager, torch.arange(2000.0))
    alias = wrapper[:10]
    wrapper.resize_(3000)[2000:] = -1
    wrapper[0] = 9
    evict_all(manager)
    assert wrapper.tolist() == [9, *range(1, 2000), *[-1] * 1000] and alias[0] == 9


def test_a_failed_overwrite_loses_nothing(manager):
    wrapper = paged(manager, torch.arange(2000, dtype=torch.int16))
    evict_all(manager)
    with pytest.raises(RuntimeError, match="overflow"):
        wrapper.fill_(1e9)
    assert wrapper.tolist() == list(range(2000))


@pytest.mark.parametrize("autocast", [False, True])
def test_composite_ops_under_inference_mode(autocast, manager):
    layer, x = nn.Linear(96, 96), torch.randn(3, 5, 96).transpose(0, 1)

    def run():
        with torch.inference_mode(), torch.autocast("cpu", enabled=autocast):
            return layer(x), torch.einsum("abk,nk->abn", x, layer.weight), torch.inner(x, layer.weight)

    expected = run()
    manager.manage(layer)
    evict_all(manager)
    assert_same_bits(run(), expected)


def test_a_parameter_made_from_a_paged_one():
    def normalize(model):
        nn.utils.parametrizations.weight_norm(model[0])
        model[2].weight = nn.Parameter(model[2].weight)
        return train(model)

    model, _ = assert_matches(MLP, normalize)
    assert all(map(is_paged, model.parameters()))
    assert not any(isinstance(value, nn.Parameter) for value in model.state_dict().values())


def test_a_learnt_query_is_an_activation_and_need_not_fit():
    class Queries(MLP):
        def forward(self, x):
            query = self[0].bias
            return super().forward(query.repeat(1024, 1) + query.new_ones(1024, 96)) + x.sum()

    assert_matches(Queries)


def test_an_input_that_is_rebound_before_backward():
    def program(model):
        x = torch.randn(32, 96)
        loss = model(x).sum()
        x.data = torch.randn(32, 96)
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_matches(MLP, program)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_argument_that_grows(manager):
    def program(tensor):
        torch.add(tensor[-6000:], 1, out=tensor[:0])
        grown = torch.mul(tensor, 2, out=torch.zeros_like(tensor[:2000]))
        evict_all(manager)
        return tensor, grown, torch.mul(tensor, 3, out=tensor[:10].new_zeros(10)[:0])

    values = torch.randn(16384)
    assert_same_bits(results := program(paged(manager, values)), program(values))
    assert is_paged(results[1])
