"""A mixture reads only the experts that are routed, and its stacks need not fit the budget."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import torchspill
from torchspill import Manager
from torchspill.hf import from_pretrained

from support import assert_paged_within_budget, assert_same_bits, evict_all, inside, paged

WAYS = ["eager", "grouped_mm", "batched_mm", "fallback"]


@settings(max_examples=40)
@given(
    counts=st.lists(st.sampled_from([0, 0, 1, 1, 2, 7]), min_size=24, max_size=24).filter(any),
    width=st.sampled_from([36, 64]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    budget=st.sampled_from(["128KiB", "16MiB"]),
)
def test_a_grouped_product_and_its_gradient(counts, width, dtype, budget):
    width *= 4 // dtype.itemsize
    manager, stack = Manager(budget), torch.randn(24, width, 64, dtype=dtype)
    offsets, rows = torch.tensor(counts).cumsum(0).int(), torch.randn(sum(counts), 64, dtype=dtype)
    upstream, results = torch.randn(len(rows), width, dtype=dtype), []
    with pytest.MonkeyPatch.context() as patch:
        inside.poison_freed_ram(patch)
        for weights in (stack, paged(manager, stack)):
            evict_all(manager)
            product = F.grouped_mm(leaf := rows.clone().requires_grad_(), weights.mT, offs=offsets)
            results.append([product, product.stride(), torch.autograd.grad(product, leaf, upstream)])
    assert_same_bits(results[1], results[0])
    assert_paged_within_budget(manager)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=500,
        hidden_size=64,
        moe_intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=32,
        num_experts_per_tok=2,
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("mixture"))
    return folder


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    if request.param == "fallback":  # As on a GPU that has no grouped product.
        monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    return {"experts_implementation": request.param.replace("fallback", "grouped_mm")}


def model_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("source", ["file", "file that fits", "memory"])
@torch.no_grad()
def test_one_token_reads_under_a_quarter_of_the_model(folder, way, source):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, **way)
    if source == "memory":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **way)
        manager = torchspill.manage(model, "512KiB")
    else:
        model = from_pretrained(folder, manager := Manager("512KiB" if source == "file" else "1GiB"), **way)
    # Nor does a pass that used every expert make the next one read them.
    for tokens in ([3], [40], [41], range(100), [7], [300]):
        before, tokens = manager.stats().bytes_read, torch.tensor([tokens])
        assert_same_bits(model(tokens).logits, plain(tokens).logits)
        assert tokens.numel() > 1 or manager.stats().bytes_read - before < model_bytes(plain) / 4
    assert_paged_within_budget(manager)
    assert source == "memory" or manager.stats().bytes_written == 0


@pytest.mark.sampled(2)
def test_training_around_frozen_stacks_that_do_not_fit(folder, way):
    manager, results = Manager("1MiB"), []
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, **way)
    for model in (plain, from_pretrained(folder, manager, **way)):
        model.requires_grad_(False).train()
        model.gradient_checkpointing_enable()
        trained = [layer.self_attn.q_proj.weight.requires_grad_() for layer in model.model.layers]
        optimizer, generator = torch.optim.AdamW(trained), torch.Generator().manual_seed(0)
        for _ in range(3):
            tokens = torch.randint(500, (1, 48), generator=generator)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(trained)
    assert_same_bits(results[1], results[0])
    assert_paged_within_budget(manager)
    assert model.model.layers[0].mlp.experts.gate_up_proj.nbytes > manager.stats().budget_bytes["cpu"]


@torch.no_grad()
def test_experts_are_read_ahead_when_most_are_used(folder, monkeypatch):
    model, tokens = from_pretrained(folder, Manager("2MiB")), torch.arange(400)[None]
    model(tokens)
    timing = inside.watch_disk_timing(monkeypatch)
    model(tokens)
    assert 0 < sum(timing.late_reads) < model_bytes(model) / 3


def test_an_expert_that_is_called_with_no_rows_is_not_read():
    stack = paged(manager := Manager("256KiB"), torch.randn(8, 96, 64))
    evict_all(manager)
    product = F.linear(rows := torch.empty(0, 64, requires_grad=True), stack[3])
    product.sum().backward()
    assert (product.shape, rows.grad.shape, manager.stats().bytes_read) == ((0, 96), (0, 64), 0)
