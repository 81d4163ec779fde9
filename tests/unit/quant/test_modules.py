import copy
import functools
import operator

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchspill
from torchspill.nn import Linear, Module, quantize_model
from torchspill.quant import QTensor, ScaledTensor, quantize

from support import assert_paged_within_budget, assert_same_bits, is_paged
from support.models import MLP, MODELS
from support.training import train

pytestmark = pytest.mark.filterwarnings("ignore:Some layers have a width")


class Example(Module):
    def __init__(self):
        super().__init__()
        self.linear = Linear(10, 20)
        self.t = torch.tensor(42.0)


def test_tensors_become_buffers():
    class Empty(Module):
        pass

    model = Example()
    assert not list(Empty().named_buffers()) and not list(model.parameters())
    assert (
        set(dict(model.named_buffers())) == set(model.state_dict()) == {"t", "linear.weight", "linear.bias"}
    )
    assert hasattr(model.state_dict(), "_metadata")
    model.later = None
    model.later, model.t, model.trained = torch.ones(1), torch.ones(()), nn.Parameter(torch.ones(1))
    assert list(model._buffers) == ["t", "later"] and list(model._parameters) == ["trained"]


def test_load_errors_are_torchs():
    state = Example().state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        Example().load_state_dict(state | {"linear.weight": quantize(torch.ones(20, 32), "q4_0")})
    del state["t"]
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "t".'):
        Example().load_state_dict(state)


@pytest.mark.parametrize("how", ["assigned", "loaded", "loaded with assign"])
def test_only_quantizable_names_stay_quantized(how):
    model, packed = Module(), quantize(torch.ones(16, 256), "q4_0")
    model._quantizable_buffers.add("kept")
    model.kept, model.other = torch.zeros(16, 256), torch.zeros(16, 256)
    if how == "assigned":
        model.kept = model.other = packed
    else:
        model.load_state_dict({"kept": packed, "other": packed}, assign=how != "loaded")
    assert model.state_dict()["kept"].ggml_dtype == "Q4_0" and not Module()._quantizable_buffers
    assert type(model.other) is torch.Tensor and torch.equal(model.other, torch.ones(16, 256))
    assert (model.kept.qdata.data_ptr() == packed.qdata.data_ptr()) == (how != "loaded")
    assert copy.deepcopy(model).to("meta").kept.qdata.is_meta and isinstance(model.half().cpu().kept, QTensor)
    model.float().load_state_dict({"kept": torch.full((16, 256), 0.3), "other": packed})
    assert type(model.kept) is torch.Tensor and (model.kept == 0.3).all()


def test_linear():
    torch.manual_seed(0)
    theirs = nn.Linear(64, 20)
    torch.manual_seed(0)
    frozen, trainable, x = (
        Linear(64, 20),
        Linear(64, 20, trainable=True),
        torch.randn(2, 3, 4, 64, requires_grad=True),
    )
    assert_same_bits(frozen(x), theirs(x))
    assert (
        "frozen" in repr(frozen)
        and "frozen" in Linear.__doc__.splitlines()[0]
        and "frozen" not in repr(trainable)
    )
    assert len(list(trainable.parameters())) == 2 and list(Linear(4, 4, bias=False).state_dict()) == [
        "weight"
    ]
    packed = quantize(theirs.weight, "q8_0")
    frozen.weight = packed
    nn.Sequential(trainable).load_state_dict({"0.weight": packed, "0.bias": theirs.bias})
    for layer in (frozen, trainable):
        assert "frozen, Q8_0" in repr(layer) and "weight" in layer._buffers
        torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), x)[0][0, 0, 0], packed.sum(0))


def test_ties_and_training_survive_a_quantized_load():
    model = nn.Sequential(Linear(32, 32, trainable=True), Linear(32, 32, trainable=True))
    model[1].weight = model[0].weight
    dense = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: quantize(values, "q8_0") for name, values in dense.items()})
    assert model[1].weight is model[0].weight and isinstance(model[0].weight, QTensor)
    model.load_state_dict(dense)
    assert model[1].weight is model[0].weight and model[0].weight.requires_grad
    assert_same_bits(dict(sorted(model.state_dict().items())), dict(sorted(dense.items())))
    model[0].bias = quantize(torch.ones(32), "q4_0")
    assert type(model[0].bias) is nn.Parameter and model[0].bias.sum() == 32


def test_a_model_quantized_on_meta_loads_packed():
    quantize_model(source := MLP(64), "q4_0")
    with torch.device("meta"):
        quantize_model(model := MLP(64), "q4_0")
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert_same_bits(model[0].weight.qdata, source[0].weight.qdata)


def weight_of(model, name):
    """A report names a layer, or a stack of experts."""
    named = operator.attrgetter(name)(model)
    return getattr(named, "weight", named)


def loss_and_gradients(model):
    torch.manual_seed(1)
    (loss := model.loss()).backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("llama", "q4_0"),
        ("gpt2", "q5_1"),
        ("gpt2", "int4"),
        ("t5", "q4_k"),
        ("mixtral", "int8"),
        ("encoder", "q8_0"),
        ("llama", "llm.int8"),
    ],
)
def test_a_quantized_model_is_its_dequantized_self(family, format):
    model, fresh = MODELS[family](), MODELS[family]()
    names = [name for name, _ in model.named_parameters()]
    report = quantize_model(model, format)
    assert report.formats and report.bytes_after < report.bytes_before
    assert [name for name, _ in model.named_parameters()] == names  # So the ties are the same.
    assert all(isinstance(weight_of(model, name), QTensor | ScaledTensor) for name in report.formats)
    fresh.load_state_dict(model.state_dict())
    (loss, grads), (expected_loss, expected) = loss_and_gradients(model), loss_and_gradients(fresh)
    tolerance = 2e-2 if format == "llm.int8" else 1e-4
    assert grads
    torch.testing.assert_close(
        (loss, grads),
        (expected_loss, {name: expected[name] for name in grads}),
        rtol=tolerance,
        atol=tolerance,
    )
    other = MODELS[family]()
    quantize_model(other, format)
    other.load_state_dict(copy.deepcopy(model).bfloat16().float().state_dict())
    for name in report.formats:
        assert_same_bits(weight_of(other, name).parts(), weight_of(model, name).parts())


def mixed():
    layers = {"wide": nn.Linear(256, 7), "narrow": nn.Linear(96, 8), "odd": Linear(10, 8)}
    model = nn.ModuleDict(
        {"embed": nn.Embedding(8, 256), "block": nn.ModuleDict(layers), "head": nn.Linear(256, 8)}
    )
    model.head.weight = model.embed.weight
    return model


def test_the_report_names_what_did_not_fit():
    with pytest.warns(UserWarning, match="Q5_0 for 1, such as 'block.narrow'"):
        report = quantize_model(model := mixed(), "q4k")
    assert report.fallbacks == {"block.narrow": "Q5_0", "block.odd": "unquantized"} and "block.odd" in str(
        report
    )
    assert report.formats == {"embed": "Q4_K", "head": "Q4_K", "block.wide": "Q4_K", "block.narrow": "Q5_0"}
    assert model.head.weight is model.embed.weight and model.half().head.weight is model.embed.weight
    assert quantize_model(mixed(), "int4").fallbacks == {"block.wide": "int8"}


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("head", {"block.wide", "block.narrow", "block.odd"}),
        (["block"], {"embed", "head"}),
        (("wide", "*.o*", "embed.weight"), {"block.narrow"}),
        (lambda name, module: isinstance(module, nn.Linear), set()),
    ],
)
def test_skip(skip, left):
    assert set(quantize_model(mixed(), "int8", skip=skip).formats) == left


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("linear", [torch.nn.Linear, functools.partial(torchspill.nn.Linear, trainable=True)])
@pytest.mark.parametrize(
    "compute", [lambda layer: prune.identity(layer, "weight"), parametrizations.weight_norm]
)
def test_a_layer_that_computes_its_weight_is_left_with_a_warning(linear, compute):
    model = torch.nn.Sequential(linear(32, 32), compute(linear(32, 32)))
    with pytest.warns(UserWarning, match="compute their weight.*'1'"):
        assert set(quantize_model(model, "q4_0").formats) == {"0"}
    assert not quantize_model(model, "q4_0", skip="1").formats


@pytest.mark.filterwarnings("error")
def test_a_pruned_layer_follows_the_weight_that_it_is_tied_to():
    model = torch.nn.Sequential(torch.nn.Embedding(32, 32), torch.nn.Linear(32, 32))
    model[1].weight = model[0].weight
    prune.identity(model[1], "weight")
    quantize_model(model, "q4_0")
    assert model[1].weight_orig is model[0].weight and isinstance(model[0].weight, QTensor)


def test_a_bad_weight_is_named_and_nothing_changes():
    model = mixed()
    model.block.narrow.weight.data[3, 5] = torch.inf
    with pytest.raises(ValueError, match=r"'block.narrow.weight'.*NaN or infinite"):
        quantize_model(model, "q4_0")
    assert not any(isinstance(tensor, QTensor) for tensor in model.state_dict().values())
    with pytest.raises(ValueError, match=r"MXFP4, int8"):
        quantize_model(model, "nf4")
    with pytest.warns(UserWarning, match="'haed', which names no layer"):
        quantize_model(mixed(), "q4_0", skip="haed")


@pytest.mark.parametrize("format", ["q4_0", "int4"])
@pytest.mark.parametrize("manage_first", [False, True])
def test_weights_are_paged_at_their_packed_size(format, manage_first):
    def run(manager):
        torch.manual_seed(0)
        model = MLP(width=256, depth=8)
        if manager and manage_first:
            manager.manage(model)
        report = quantize_model(model, format)
        if manager and not manage_first:
            manager.manage(model)
        return model, report, train(model)

    manager = torchspill.Manager("192KiB")
    (plain, _, expected), (model, report, actual) = run(None), run(manager)
    assert_same_bits([actual, model.state_dict()], [expected, plain.state_dict()])
    assert_paged_within_budget(manager)
    assert manager.stats().managed_bytes["parameter"] == report.bytes_after and is_paged(
        model[0].weight.qdata
    )
    manager.close()
    assert type(model[0].weight.qdata) is torch.Tensor
    assert_same_bits(model.state_dict(), plain.state_dict())
