"""Inside ``manager.init()``, other libraries' own loaders give paged weights."""

import contextlib
import copy
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import diffusers
import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import torchspill

from support import KIB, assert_paged_within_budget, assert_same_bits, is_paged
from support.models import MLP, Language
from support.training import train

FLUX = {"in_channels": 16, "num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
FLUX |= {
    "attention_head_dim": 32,
    "joint_attention_dim": 32,
    "pooled_projection_dim": 32,
    "axes_dims_rope": (8, 12, 12),
}


def inside(manager):
    return manager.init() if manager else contextlib.nullcontext()


def assert_is_in_place(model, manager):
    assert all(map(is_paged, model.parameters()))
    assert manager.stats().bytes_written == 0 and "read in place" in manager.report()


def flux_step(model):
    torch.manual_seed(1)
    image, text, pooled = (torch.randn(1, *shape, dtype=model.dtype) for shape in ((4, 16), (3, 32), (32,)))
    loss = (
        model(image, text, pooled, torch.ones(1), torch.zeros(4, 3), torch.zeros(3, 3)).sample.square().mean()
    )
    loss.backward()
    return loss, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_transformers(family, tmp_path):
    (model := Language(family)).net.bfloat16().save_pretrained(tmp_path, max_shard_size="100kB")
    results = []
    for manager in (None, torchspill.Manager("256KiB")):
        with inside(manager):
            model.net = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        if manager:
            assert_is_in_place(model, manager)
        torch.manual_seed(1)
        results.append([train(model, steps=2), model.state_dict()])
    assert_same_bits(*results)
    assert_paged_within_budget(manager)


@pytest.mark.parametrize("route", ["init", "hf"])
def test_a_diffusers_model(route, tmp_path):
    diffusers.FluxTransformer2DModel(**FLUX).bfloat16().save_pretrained(tmp_path)
    manager, load = torchspill.Manager("512KiB"), diffusers.FluxTransformer2DModel.from_pretrained
    if route == "hf":
        model = torchspill.hf.from_pretrained(tmp_path, manager, dtype=torch.float32)
    else:
        with manager.init():
            model = load(tmp_path, torch_dtype=torch.float32)
    assert_is_in_place(model, manager)
    assert_same_bits(flux_step(model), flux_step(load(tmp_path, torch_dtype=torch.float32)))
    assert_paged_within_budget(manager)


def test_a_quantized_pipeline(tmp_path):
    blocks = {
        "down_block_types": ["AttnDownBlock2D"],
        "up_block_types": ["AttnUpBlock2D"],
        "layers_per_block": 1,
    }
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], **blocks)
    (plain := diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())).save_pretrained(tmp_path)
    plain = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    torchspill.nn.quantize_model(plain.unet, "q8_0")
    paged = torchspill.hf.from_pretrained(tmp_path, manager := torchspill.Manager("256KiB"), "q8_0")
    options = {"num_inference_steps": 2, "output_type": "np"}
    images = [torch.tensor(each(generator=torch.manual_seed(0), **options).images) for each in (paged, plain)]
    assert_same_bits(*images)
    assert paged.unet.time_embedding.linear_1.weight.format == "Q8_0" and manager.stats().bytes_read


def test_diffusers_own_route_for_gguf(tmp_path):
    (model := diffusers.FluxTransformer2DModel(**FLUX)).save_config(tmp_path)
    writer, kind = gguf.GGUFWriter(path := tmp_path / "flux.gguf", "flux"), gguf.GGMLQuantizationType.Q8_0
    for name, tensor in model.state_dict().items():
        is_packed = tensor.dim() == 2 and tensor.shape[1] % 32 == 0
        values = gguf.quantize(tensor.numpy(), kind) if is_packed else tensor.numpy()
        writer.add_tensor(name, values, raw_dtype=kind if is_packed else None)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    results = []
    for manager in (None, torchspill.Manager("256KiB")):
        packed = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
        with inside(manager):
            model = type(model).from_single_file(str(path), config=str(tmp_path), quantization_config=packed)
        if manager:
            assert_is_in_place(model, manager)
        results.append(flux_step(model)[0])
    assert_same_bits(*results)
    assert_paged_within_budget(manager)


def test_a_model_that_is_built_and_then_loaded_reads_in_place(tmp_path):
    save_file((plain := MLP(256, 6)).state_dict(), tmp_path / "model.safetensors")
    with (manager := torchspill.Manager("1MiB")).init():
        model, built = MLP(256, 6), manager.stats().bytes_written
        model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_bits(model(batch := torch.ones(2, 256)).detach(), plain(batch).detach())
    assert manager.stats().bytes_written - built < 64 * KIB


def test_a_file_that_is_copied_may_be_written_into(tmp_path):
    save_file(state := MLP(256, 6).state_dict(), path := tmp_path / "model.safetensors")
    with (manager := torchspill.Manager("1MiB")).init(in_place=False):
        loaded = load_file(path)
    path.write_bytes(b"")
    assert_same_bits([loaded[name] for name in state], list(state.values()))
    assert_paged_within_budget(manager)


def test_a_pickle_is_copied_with_its_ties_and_may_be_written_over(tmp_path):
    weight = torch.randn(512, 256)
    state = {"a.weight": weight, "b.weight": weight[1:].t(), "seed": torch.get_rng_state(), "step": 3}
    torch.save({"nested": [state]}, path := tmp_path / "state.pt")
    with (manager := torchspill.Manager("256KiB")).init():
        (loaded,) = torch.load(path)["nested"]
        with warnings.catch_warnings(action="error"):
            assert torch.load(path, map_location="meta")["nested"][0]["a.weight"].is_meta
    torch.save({}, path)
    assert_same_bits(loaded, state)
    assert is_paged(loaded["a.weight"]) and not is_paged(loaded["seed"])
    loaded["a.weight"].zero_()
    assert not loaded["b.weight"].any()
    assert_paged_within_budget(manager)


class Draws:
    """Unpickling it draws a random number, as building a module does."""

    def __reduce__(self):
        return torch.rand, (1,)


@pytest.mark.parametrize("name", ["rows", "0.weight"])
def test_a_pickle_leaves_the_generator_as_it_does_unpaged(name, tmp_path):
    torch.save([{name: torch.ones(512, 256)}, torch.eye(3).to_sparse(), Draws()], path := tmp_path / "a.pt")
    results = []
    for manager in (None, torchspill.Manager("256KiB")):
        torch.manual_seed(0)
        with inside(manager):
            results.append([torch.load(path, weights_only=False)[2], torch.rand(1)])
    assert_same_bits(*results)


def test_threads_load_one_pickled_model_at_once(tmp_path):
    torch.save(plain := nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), path := tmp_path / "a.pt")
    manager = torchspill.Manager("512KiB")

    def load(_):
        with manager.init():
            return torch.load(path, weights_only=False)

    with ThreadPoolExecutor(3) as pool:
        for model in list(pool.map(load, range(3))):
            assert is_paged(model[0].weight)
            assert_same_bits(model.state_dict(), plain.state_dict())


def test_a_slice_has_its_plain_strides(tmp_path):
    import safetensors

    save_file({"0.weight": torch.randn(512, 256)}, path := tmp_path / "a.safetensors")
    parts = []
    for manager in (None, torchspill.Manager("256KiB")):
        with inside(manager), safetensors.safe_open(path, "pt") as file:
            parts.append(file.get_slice("0.weight")[:, 3:131])
    assert_same_bits(*parts)
    assert parts[0].stride() == parts[1].stride()


def test_data_and_whatever_is_read_outside_stay_ordinary(tmp_path):
    for name in ("clip.7.latents", "0.weight"):
        save_file({name: torch.ones(512, 256)}, tmp_path / f"{name}.safetensors")
        torch.save({name: torch.ones(512, 256)}, tmp_path / f"{name}.pt")

    def read(name):
        import safetensors.torch

        with safetensors.safe_open(tmp_path / f"{name}.safetensors", "pt") as file:
            assert isinstance(file, safetensors.safe_open | None)
            found = [
                file.get_slice(name)[8:],
                file.get_tensor(name),
                torch.load(tmp_path / f"{name}.pt")[name],
            ]
        assert all(each.all() for each in found) and len(found[0]) == 504
        return list(map(is_paged, found))

    with torchspill.Manager("256KiB").init():
        assert read("clip.7.latents") == [False] * 3 and read("0.weight") == [True] * 3
    assert read("0.weight") == [False] * 3


class Scaled(nn.Parameter):
    """Like bitsandbytes' and diffusers' own."""

    def __new__(cls, data, scales=None):
        self = torch.Tensor._make_subclass(cls, data, False)
        self.scales = scales
        return self

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            return func(args[0], args[1].data * args[1].scales, *args[2:])
        return super().__torch_function__(func, types, args, kwargs or {})

    def __deepcopy__(self, memo):
        return Scaled(self.data.clone(), self.scales.clone())


class Wrapped(torch.Tensor):
    """Like torchao's."""

    def __new__(cls, codes):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes = codes
        return self

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.is_view:
            return cls(func(args[0].codes, *args[1:]))
        return func(*(each.codes / 999 if isinstance(each, cls) else each for each in args), **kwargs or {})

    __torch_function__ = torch._C._disabled_torch_function_impl


class Opaque(Wrapped):
    __tensor_flatten__ = None


def with_weights(make):
    torch.manual_seed(0)
    for layer in (model := MLP(128, 6)).modules():
        if isinstance(layer, nn.Linear):
            layer.weight = make((layer.weight.data * 999).to(torch.int8))
    model.loss = types.MethodType(lambda self: self(torch.randn(8, 128)).square().mean(), model)
    return model


@pytest.mark.parametrize(
    ("make", "parts"),
    [
        (lambda codes: Scaled(codes, torch.rand(codes.shape) / 999), lambda w: [w, w.scales]),
        (lambda codes: nn.Parameter(Wrapped(codes), False), lambda w: [w.codes]),
    ],
)
def test_other_libraries_quantized_weights(make, parts):
    plain = with_weights(make)
    with (manager := torchspill.Manager("128KiB")).init():
        model = with_weights(make)
    assert all(map(is_paged, parts(model[0].weight))) and isinstance(model[0].weight, type(plain[0].weight))
    results = []
    for each in (model, plain, *([copy.deepcopy(model)] if isinstance(plain[0].weight, Scaled) else [])):
        torch.manual_seed(1)
        results.append(train(each, steps=2))
    assert_same_bits(results[::2], results[1:2] * len(results[::2]))
    assert_paged_within_budget(manager)


def test_what_stays_unpaged_is_named():
    with pytest.warns(
        UserWarning, match=r"'0.weight' \(64 KiB\).*Opaque has no __tensor_flatten__"
    ) as caught:
        manager = torchspill.manage(model := with_weights(lambda codes: nn.Parameter(Opaque(codes), False)))
    assert len(caught) == 1 and not is_paged(model[0].weight)
    assert "not paged 384 KiB in '0.weight' and 5 more" in manager.report()


def test_a_worker_may_call_only_the_parts_that_have_no_weights():
    with torchspill.Manager("1MiB").init():
        model = nn.Sequential(nn.Linear(128, 128), nn.ReLU())
    model(row := torch.ones(128))
    working, failing = (
        torch.utils.data.DataLoader([row], None, num_workers=1, collate_fn=part) for part in model[::-1]
    )
    assert_same_bits(list(working), [row])
    with pytest.raises(torchspill.TorchspillError, match="forked process"):
        list(failing)
