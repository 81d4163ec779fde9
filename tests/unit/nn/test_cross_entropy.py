import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from torchspill.nn import chunked_cross_entropy, quantize_model

from support import MIB, is_paged, python, result_of
from support.models import Language
from support.training import assert_matches


def plain(hidden, weight, labels, bias=None, **options):
    logits = functional.linear(hidden, weight, bias).flatten(0, -2)
    return functional.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), labels.flatten(), **options
    )


def with_gradients(loss, inputs):
    return [loss.flatten(), *torch.autograd.grad(loss.square().sum(), inputs)]


@given(
    st.integers(1, 70),
    st.integers(1, 80),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([-100, 0]),
)
def test_it_agrees_with_float64(words, chunk_size, reduction, ignore_index):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 9, 8), (words + 1, 8), (words + 1,))]
    labels, options = torch.randint(words + 1, (2, 9)), {"reduction": reduction, "ignore_index": ignore_index}
    labels[0, :3], labels[1, 0] = ignore_index, words
    actual = chunked_cross_entropy(*inputs[:2], labels, inputs[2], chunk_size=chunk_size, **options)
    expected = plain(inputs[0].double(), inputs[1].double(), labels, inputs[2].double(), **options).float()
    for ours, theirs in zip(*(with_gradients(loss, inputs) for loss in (actual, expected)), strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=1e-5 * (theirs.abs().max().item() + expected.max().item())
        )


@pytest.mark.parametrize("how", ["autocast", "bfloat16", "q4_0", "int4"])
def test_narrow_weights(how):
    dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
    head, hidden = nn.Linear(64, 300, dtype=dtype), torch.randn(20, 64, dtype=dtype, requires_grad=True)
    if how in ("q4_0", "int4"):
        quantize_model(head, how)
    inputs, labels = [hidden, *(p for p in head.parameters() if p.requires_grad)], torch.randint(300, (20,))
    with torch.autocast("cpu", enabled=how == "autocast"):
        losses = [chunked_cross_entropy(hidden, head.weight, labels, head.bias, chunk_size=64)]
        losses.append(plain(hidden, head.weight, labels, head.bias))
    tolerance = 1e-5 if "4" in how else 2e-2
    torch.testing.assert_close(
        *(with_gradients(loss, inputs) for loss in losses), rtol=tolerance, atol=tolerance
    )


def test_masked_words_and_nothing_to_count():
    hidden, weight, bias = torch.randn(4, 8, requires_grad=True), torch.randn(10, 8), torch.zeros(10)
    bias[:5] = -torch.inf
    for labels in (torch.full((4,), 7), torch.full((4,), -100)):
        losses = (
            chunked_cross_entropy(hidden, weight, labels, bias, chunk_size=5),
            plain(hidden, weight, labels, bias),
        )
        torch.testing.assert_close(
            *([loss, torch.autograd.grad(loss, hidden)] for loss in losses), equal_nan=True
        )


class Recipe(Language):
    def loss(self, tokens=None):
        tokens = torch.randint(self.net.config.vocab_size, (2, 16)) if tokens is None else tokens
        hidden = self.net.base_model(input_ids=tokens, use_cache=False).last_hidden_state
        head = self.net.get_output_embeddings()
        return chunked_cross_entropy(hidden[:, :-1], head.weight, tokens[:, 1:], head.bias, chunk_size=64)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_recipe_gives_transformers_loss_and_pages_exactly(family):
    model, manager = assert_matches(lambda: Recipe(family), budget="256KiB")
    tokens = torch.randint(3, 50, (2, 16))
    torch.testing.assert_close(model.eval().loss(tokens), model.net(input_ids=tokens, labels=tokens).loss)
    assert manager.stats().compute_steps_foreseen > 0


def test_a_head_larger_than_the_budget():
    class Head(nn.Linear):
        def loss(self):
            return chunked_cross_entropy(
                torch.randn(8, 64), self.weight, torch.randint(4000, (8,)), self.bias
            )

    def step(model):
        (loss := model.loss()).backward()
        torch.optim.AdamW(model.parameters()).step()
        return loss

    model, _ = assert_matches(lambda: Head(64, 4000), step)
    assert is_paged(model.weight) and model.weight.nbytes > 4 * (192 << 10)


def test_the_logits_are_never_whole():
    program = """
        import torch, torchspill
        def peak(words):
            hidden, weight = (torch.randn(rows, 8, requires_grad=True) for rows in (2048, words))
            torchspill.nn.chunked_cross_entropy(hidden, weight, torch.randint(words, (2048,))).backward()
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        before = peak(100)
        print(peak(131072) - before)
    """
    assert result_of(python(program)) < 256 * MIB  # One copy is 1 GiB.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": torch.tensor([1, 10])}, "0 to 9, or -100, not 10"),
        ({"labels": torch.tensor([1, -1])}, "not -1"),
        ({"labels": torch.ones(2)}, "integers"),
        ({"labels": torch.tensor([1])}, r"not \[2, 8\], \[10, 8\], \[1\]"),
        ({"bias": torch.ones(9)}, r"\[10\], not \[9\]"),
        ({"reduction": "max"}, "'max'"),
        ({"chunk_size": 0}, "positive"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"hidden": torch.ones(2, 8), "weight": torch.ones(10, 8), "labels": torch.tensor([1, 2])}
    with pytest.raises(ValueError, match=message):
        chunked_cross_entropy(**arguments | changes)
