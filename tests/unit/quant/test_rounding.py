"""``quant.activations("int8")``."""

import contextlib
import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchspill
from torchspill.nn import chunked_cross_entropy, quantize_model
from torchspill.quant import QTensor, activations, quantize

from support import assert_same_bits
from support.blocks import BLOCKS, random_blocks, random_stack
from support.ggml import decoded
from support.kernels import FLOATS, LAYOUTS, assert_rounded, rounded_to_int8


def assert_product(actual, x, matrix, dtype, bias=0.0, *, blocks_run_across):
    """Where the blocks run across the sum, a weight may be held in 16 bits, beside 31 others."""
    exact = rounded_to_int8(x)
    largest = functional.pad(matrix.abs(), (0, 0, 0, 1)).amax(0)
    size = exact.abs().sum(1, keepdim=True) * largest * (16 if blocks_run_across else 1)
    assert_rounded(actual, exact @ matrix + bias, dtype, size + abs(torch.as_tensor(bias)))


def test_products_and_gradients_are_those_of_the_rounded_input(path):
    variations = itertools.cycle(itertools.product(FLOATS, LAYOUTS, (True, False, True, True, False)))
    sizes = [*((rows, 67, 3) for rows in (1, 2, 3, 4, 7)), (1, 1, 9), (16, 26, 9), (37, 270, 2)]
    rare = [(0, 3, 1), (2, 0, 1), (2, 3, 0), (9, 3, 0), (530, 33, 10)]
    for name, (rows, channels, blocks) in [
        *itertools.product(BLOCKS, sizes),
        *(("Q4_0", each) for each in rare),
    ]:
        dtype, layout, with_bias = next(variations)
        tensor = random_blocks(name, channels, blocks)
        weight, packed = decoded(tensor).double(), QTensor(layout(tensor.qdata), name)
        x, grad = (torch.randn(rows, size).to(dtype) for size in weight.shape[::-1])
        bias, leaf = torch.randn(channels) * with_bias, layout(x).requires_grad_()
        with activations("int8"):
            out = functional.linear(leaf, packed, layout(bias) if with_bias else None)
        out.backward(layout(grad))
        assert_product(out, x, weight.t(), dtype, bias, blocks_run_across=False)
        assert_product(leaf.grad, grad, weight, dtype, blocks_run_across=True)


def test_the_largest_codes_do_not_overflow(path):
    for name, byte, rows in itertools.product(BLOCKS, (0, 0x77, 0x7F, 0x80, 0xFF), (1, 6)):
        tensor = random_blocks(name, 8, 1, fill=byte)
        weight = decoded(tensor).double()
        for sign in (1, -1):
            x, grad, bias = (
                torch.full((rows, weight.shape[1]), sign * 3.0),
                torch.ones(rows, 8),
                torch.randn(weight.shape[1]),
            )
            with activations("int8"):
                out, back = functional.linear(x, tensor), torch.addmm(bias, grad, tensor)
            # Where an offset cancels the codes, the error is that of either.
            scale = decoded(random_blocks(name, 8, 1)).abs().max()
            torch.testing.assert_close(out.double(), x.double() @ weight.t(), rtol=1e-5, atol=1e-3 * scale)
            torch.testing.assert_close(
                back.double(), grad.double() @ weight + bias, rtol=1e-4, atol=1e-3 * scale
            )


def test_stacks_round_as_their_experts_do(path):
    for name, counts in itertools.product(("Q4_K", "Q8_0"), ([1, 0, 4, 5, 17, 0], [0, 0], [300, 2])):
        stack = random_stack(name, len(counts), 45, 3)
        weight, ends = decoded(stack).double(), torch.tensor(counts).cumsum(0).int()
        x, grad = (torch.randn(sum(counts) + 2, size) for size in weight.shape[:0:-1])
        with activations("int8"):
            out = functional.grouped_mm(x.requires_grad_(), stack.mT, offs=ends)
        out.backward(grad)
        for actual, rows, matrices in ((out, x, weight.mT), (x.grad, grad, weight)):
            assert not actual[-2:].any()
            for each in zip(actual[:-2].split(counts), rows[:-2].split(counts), matrices, strict=True):
                assert_product(*each, torch.float32, blocks_run_across=rows is grad)


def test_bits_depend_on_neither_threads_nor_addresses(path, threads):
    qdata = random_blocks("Q6_K", 300, 2).qdata
    for rows in (1, 40):
        results, x, grad = [], torch.randn(rows, 512), torch.randn(rows, 300)
        for count, shift in ((3, 0), (3 if path in ("reference", "portable", "neon_dot") else 1, 1)):
            threads(count)
            moved, *inputs = (
                functional.pad(each.flatten(), (shift, 0))[shift:].view(each.shape)
                for each in (qdata, x, grad)
            )
            with activations("int8"):
                results.append(
                    [functional.linear(inputs[0], weight := QTensor(moved, "Q6_K")), inputs[1] @ weight]
                )
        assert_same_bits(*results)


@pytest.mark.parametrize("rows", [4, 9])
def test_what_is_not_finite_spoils_its_row_alone(path, rows):
    weight, x = quantize(torch.randn(64, 64), "q4_0"), torch.randn(rows, 64)
    x[0, 5], x[1, 40], x[2], x[3] = torch.nan, torch.inf, 0, x[3] * 1e-41
    with activations("int8"):
        for out in (functional.linear(x, weight), x @ weight):
            assert out[:2].isnan().all() and not out[2].any() and out[3:].isfinite().all()


@given(st.sampled_from(BLOCKS), st.integers(1, 20), st.integers(1, 70), st.integers(-20, 20))
def test_each_term_is_within_half_a_step(name, rows, channels, exponent):
    tensor = random_blocks(name, channels, 2)
    weight, x = decoded(tensor).double(), torch.randn(rows, tensor.shape[1]) ** 3 * 10.0**exponent
    with activations("int8"):
        error = (functional.linear(x, tensor) - x.double() @ weight.t()).abs()
    steps = x.abs().unflatten(1, (-1, 32)).amax(2).repeat_interleave(32, 1).double() / 127
    assert (error <= steps / 2 @ weight.abs().t()).all() and error.any()


# --- The context ---


def layers():
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(256, 256), nn.Tanh())))
    quantize_model(model, "q4_0")
    return model


def outcome(forward, around_forward="int8", around_backward=None):
    torch.manual_seed(1)
    x = torch.randn(9, 256, requires_grad=True)
    with activations(around_forward) if around_forward else contextlib.nullcontext():
        out = forward(x * 2)
    with activations(around_backward) if around_backward else contextlib.nullcontext():
        out.square().sum().backward()
    return [out.detach(), x.grad]


def test_it_is_off_by_default_and_nests():
    model, mode = layers(), activations("INT8")
    plain, rounded = outcome(model, None), outcome(model)
    for exact, near in zip(plain, rounded, strict=True):
        assert 1e-3 < (near - exact).norm() / exact.norm() < 2e-2
    assert_same_bits(outcome(activations(None)(model.forward)), plain)
    with pytest.raises(KeyError), mode, mode:
        raise KeyError
    assert_same_bits(outcome(model, None), plain)
    assert_same_bits(outcome(mode(model.forward), None), rounded)
    elsewhere = []
    with mode:
        (thread := threading.Thread(target=lambda: elsewhere.extend(outcome(model, None)))).start()
        thread.join()
    assert_same_bits(elsewhere, plain)
    for bad in ("int4", torch.int8, True, ""):
        with pytest.raises(ValueError, match='takes "int8", or None'):
            activations(bad)


def test_a_decorated_generator_rounds_and_its_caller_does_not():
    model = layers()
    plain, rounded = outcome(model, None), outcome(model)

    @activations("int8")
    def stream():
        for _ in range(2):
            yield outcome(model, None)

    for each in stream():
        assert_same_bits([each, outcome(model, None)], [rounded, plain])


def test_weights_in_floats_do_not_round():
    weight = quantize(torch.randn(8, 256), "f16")
    assert_same_bits(outcome(weight.matmul_t), outcome(weight.matmul_t, None))


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(grad)
        return None, ctx.x.grad


def under_other_hooks(function, x):
    def hooked(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
            x = function(x)
        return x * torch.ones(())

    return checkpoint(hooked, x, use_reentrant=False)


CHECKPOINTS = {
    "none": lambda function, x: function(x),
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "not reentrant": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "under other hooks": under_other_hooks,
    "a library's own": OwnCheckpoint.apply,
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", CHECKPOINTS)
def test_a_recomputed_pass_rounds_as_the_first_did(outer):
    model, modes = layers(), ("int8", None)

    def forward(outer, inner, inside):
        def part(x):
            x = model[:2](x)
            with contextlib.nullcontext() if inside == "as outside" else activations(inside):
                x = CHECKPOINTS[inner](model[2:4], x)
            return model[4:](x)

        return lambda x: CHECKPOINTS[outer](part, x)

    for inner, inside, first, last in itertools.product(CHECKPOINTS, (*modes, "as outside"), modes, modes):
        expected = outcome(forward("none", "none", inside), first)
        assert_same_bits(outcome(forward(outer, inner, inside), first, last), expected)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_pass_that_another_thread_began_outside_does_not_round(kind):
    model, x = layers(), torch.randn(9, 256, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x * 2).sum(), x)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        loss = first.submit(lambda: CHECKPOINTS[kind](model, x * 2).sum()).result()
        second.submit(activations("int8")(loss.backward)).result()
    assert_same_bits(x.grad, expected)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_products_in_inference_mode_are_recomputed_as_they_were(kind):
    model = layers()

    def gated(x):
        with torch.inference_mode():
            gate = model(x)
        return x * gate.clone()

    assert_same_bits(outcome(lambda x: CHECKPOINTS[kind](gated, x)), outcome(gated))


@pytest.mark.parametrize("kind", ["none", "reentrant", "not reentrant"])
def test_paged_gives_the_same_bits(kind):
    expected, model = outcome(layers()), layers()
    manager = torchspill.manage(model, "96KiB")
    for _ in range(2):
        assert_same_bits(outcome(lambda x: CHECKPOINTS[kind](model, x)), expected)
    assert manager.stats().bytes_read


def test_each_spelling_of_a_product_is_the_same_inside_and_out():
    weight, bias = layers()[0].weight, torch.zeros(256)
    expected = outcome(weight.matmul_t)
    for product in (
        lambda x: x @ weight.t(),
        lambda x: x.mm(weight.t()),
        lambda x: bias.addmm(x, weight.t()),
    ):
        assert_same_bits(outcome(product), expected)

    def below_autograd(x):
        return torch.ops.aten.addmm(bias, x, weight.t())

    assert_same_bits(outcome(below_autograd, "int8", "int8"), outcome(below_autograd))


def test_the_chunked_loss_computes_its_logits_again_as_it_first_did():
    weight, labels = layers()[0].weight, torch.arange(9)
    expected = outcome(lambda x: functional.cross_entropy(weight.matmul_t(x), labels))
    actual = outcome(lambda x: chunked_cross_entropy(x, weight, labels, chunk_size=64))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            outcome(lambda x: chunked_cross_entropy(x, weight, labels), None), expected, rtol=1e-4, atol=1e-4
        )


def test_compiled_code_follows_the_context():
    model = layers()
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    for kind, mode in itertools.product(("none", "reentrant", "not reentrant"), ("int8", None)):
        actual = outcome(lambda x, kind=kind: CHECKPOINTS[kind](compiled, x), mode)
        assert_same_bits(actual, outcome(model, mode))


def test_a_compiled_chunked_loss_that_began_outside_is_recomputed_without_rounding():
    weight = layers()[0].weight

    def loss(x):
        return chunked_cross_entropy(x, weight, torch.arange(9))

    compiled = torch.compile(loss, backend="aot_eager")
    actual = outcome(lambda x: CHECKPOINTS["reentrant"](compiled, x), None, "int8")
    assert_same_bits(actual, outcome(loss, None))


@pytest.mark.thorough
def test_the_compilers_cache_on_disk_tells_the_two_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    weight = layers()[0].weight
    for mode in (None, "int8", None):
        torch.compiler.reset()
        compiled = torch.compile(lambda x: functional.linear(x, weight), fullgraph=True)
        assert_same_bits(outcome(compiled, mode), outcome(weight.matmul_t, mode))


def test_it_is_a_whole_torch_op():
    x, stack, ends = (
        torch.randn(7, 64, requires_grad=True),
        random_stack("Q5_1", 2, 64, 2).qdata,
        torch.tensor([2, 7]).int(),
    )
    for op, operands in (("ggml_matmul", (stack[0], None)), ("ggml_grouped_matmul", (stack, ends))):
        checks = torch.library.opcheck(
            getattr(torch.ops.torchspill, op).default, (x, *operands, "Q5_1", True, True)
        )
        assert set(checks.values()) == {"SUCCESS"}
    weight = QTensor(stack[0], "Q5_1")
    with activations("int8"):
        out, pull = torch.func.vjp(weight.matmul_t, x)
        torch.testing.assert_close(out, weight.matmul_t(x))
    torch.testing.assert_close(pull(x)[0], x @ weight)
