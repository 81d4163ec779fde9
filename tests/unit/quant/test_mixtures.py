"""Quantized mixtures of experts, with and without adapters."""

import copy

import peft
import pytest
import torch
from torch import nn

import torchspill
from torchspill import TorchspillError
from torchspill.nn import quantize_model
from torchspill.quant import QTensor, quantize

from support import assert_paged_within_budget, assert_same_bits, is_paged
from support.ggml import decoded
from support.mixtures import EXPERTS, HIDDEN, STACKS, WIDTH, WORDS, Routed, mixture, no_dense

TOKENS = torch.randint(3, WORDS, (2, 7), generator=torch.Generator().manual_seed(0))
SHAPES = [(count, HIDDEN, width) for count in (EXPERTS, 28) for width in (WIDTH, 2 * WIDTH)]
IMPLEMENTATIONS = ["eager", "grouped_mm", "batched_mm"]
CASES = [(family, each) for family in ("qwen3_moe", "gpt_oss") for each in IMPLEMENTATIONS]
CASES += [("mixtral", None), ("llama4_text", None)]


def stacks_of(model):
    return {name: each for name, each in model.named_parameters() if each.dim() == 3}


def quantized_and_dense(family, implementation, format="q4_0"):
    """The second has the values that the gguf package decodes, in float64."""
    quantize_model(model := mixture(family, implementation), format)
    dense = mixture(family, "eager").double()
    dense.load_state_dict(
        {k: decoded(v) if isinstance(v, QTensor) else v for k, v in model.state_dict().items()}
    )
    return model, dense


def adapted(model, adapters=("default",)):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], target_parameters=STACKS)
    model = peft.get_peft_model(model, config)
    for name in adapters[1:]:
        model.add_adapter(name, config)
    model.base_model.set_adapter(list(adapters))
    torch.manual_seed(2)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.copy_(torch.randn(parameter.shape) / 10)
    return model


def logits_and_gradients(model):
    out = model(input_ids=TOKENS, labels=TOKENS, use_cache=False)
    out.loss.backward()
    return {"logits": out.logits} | {
        name: p.grad for name, p in model.named_parameters() if p.grad is not None
    }


def assert_near(actual, expected, tolerance=2e-5):
    assert len(actual) > 1
    for name, value in actual.items():
        assert (value - expected[name]).norm() <= tolerance * expected[name].norm() != 0, name


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("family", "implementation"), CASES)
def test_a_mixture_is_its_dequantized_self(family, implementation, lora):
    model, dense = quantized_and_dense(family, implementation)
    assert [type(each) for each in stacks_of(model).values()] == [QTensor] * 4
    if lora:
        model, dense = adapted(model), adapted(dense)
    with no_dense(*SHAPES):
        actual = logits_and_gradients(model)
        with torch.inference_mode():
            assert_same_bits(model(input_ids=TOKENS).logits, actual["logits"])
    assert_near(actual, expected := logits_and_gradients(dense))
    assert not lora or actual.keys() == expected.keys()


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_checkpointing_autocast_and_bfloat16(implementation):
    model, dense = map(adapted, quantized_and_dense("qwen3_moe", implementation))
    for each in (model, dense):  # All the experts, so that rounding cannot change the choice.
        for layer in each.base_model.model.model.layers:
            layer.mlp.gate.top_k = EXPERTS
    exact, plain = logits_and_gradients(dense), logits_and_gradients(copy.deepcopy(model))
    with no_dense(*SHAPES[:2]):
        with torch.autocast("cpu"):
            assert_near(logits_and_gradients(copy.deepcopy(model)), exact, 0.1)
        assert_near(logits_and_gradients(copy.deepcopy(model).bfloat16()), exact, 0.1)
        for reentrant in (False, True):
            twin = copy.deepcopy(model).train()
            twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
            assert_near(logits_and_gradients(twin), plain, 1e-6)


def test_two_adapters_at_once():
    models = [adapted(each, ("default", "other")) for each in quantized_and_dense("mixtral", "grouped_mm")]
    views = [stack[0] for stack in stacks_of(models[0]).values()]  # torch would refuse to parametrize these.
    assert views
    assert_near(*map(logits_and_gradients, models))


def test_an_adapter_saves_and_loads_and_is_merged_only_into_floats(tmp_path):
    model, dense = quantized_and_dense("qwen3_moe", "eager")
    fresh, model = copy.deepcopy(model), adapted(model)
    model.save_pretrained(tmp_path)
    logits = model(input_ids=TOKENS).logits
    assert_same_bits(peft.PeftModel.from_pretrained(fresh, tmp_path)(input_ids=TOKENS).logits, logits)
    merged = peft.PeftModel.from_pretrained(dense, tmp_path).merge_and_unload()
    torch.testing.assert_close(merged(input_ids=TOKENS).logits.float(), logits, rtol=1e-4, atol=1e-4)
    for safe in (False, True):
        with pytest.raises(TorchspillError, match=r"add 'experts' to skip=.*unquantized model"):
            model.base_model.model.model.layers[0].mlp.experts.merge(safe_merge=safe)
    assert_same_bits(model(input_ids=TOKENS).logits, logits)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_paged_training_has_the_same_bits(implementation):
    def run(budget):
        model = mixture("qwen3_moe", implementation)
        manager = budget and torchspill.manage(model, budget)
        quantize_model(model, "q8_0")
        model = adapted(model)
        optimizer, history = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]), []
        for _ in range(2):
            history.append(logits_and_gradients(model)["logits"])
            optimizer.step()
            optimizer.zero_grad()
        return manager, model, history

    manager, model, actual = run("192KiB")  # Less than a dense stack.
    assert_same_bits(actual, run(None)[2])
    assert_paged_within_budget(manager)
    assert all(is_paged(stack.qdata) for stack in stacks_of(model).values())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("format", "used"), [("int8", "Q8_0"), ("llm.int8", "Q8_0"), ("int4", "Q4_0")])
def test_integer_formats_give_stacks_ggmls(format, used):
    model = Routed(rows=8)
    expected = quantize(model.experts.up_proj, used)
    report = quantize_model(model, format)
    assert report.formats == {
        "embedding": format,
        "experts.up_proj": used,
        "experts.down_proj": used,
        "head": format,
    }
    assert_same_bits(model.experts.up_proj.qdata, expected.qdata)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("experts", set()),
        ("down_proj", {"experts.up_proj"}),
        (["experts.up_*"], {"experts.down_proj"}),
        (lambda name, module: name.endswith("up_proj"), {"experts.down_proj"}),
    ],
)
def test_skip_names_stacks(skip, left):
    assert set(quantize_model(Routed(), "q4_0", skip).formats) == {"embedding", "head"} | left


def test_large_tensors_that_stay_dense_are_named_in_one_warning(recwarn):
    def block():
        module = nn.ModuleDict({"conv": nn.Conv1d(64, 64, 32), "small": nn.Conv1d(4, 4, 32)})
        module.table = nn.Parameter(torch.zeros(2, 1024, 64))
        module.register_buffer("cache", torch.zeros(1 << 18), persistent=False)
        return module

    model = nn.ModuleDict({"blocks": nn.ModuleList([block(), block()]), "routed": Routed()})
    model.routed.experts.up_proj_scale = nn.Parameter(torch.ones(3, 2, 32))
    assert len(quantize_model(model, "q4_0").formats) == 4
    (warning,) = recwarn
    assert "'blocks.0.table' and 1 like it, 'blocks.0.conv.weight' and 1 like it. " in str(warning.message)
    quantize_model(model, "q4_0", skip=["table", "conv"])
    assert len(recwarn) == 1
