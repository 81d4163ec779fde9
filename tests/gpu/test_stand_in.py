"""The stand-in's own promises, which the other tests lean on."""

import os

import pytest
import torch
from torch import cuda, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import stand_in
from devices import DEVICE, take_faults
from support import KIB, MIB, python, result_of
from support.models import MODELS

# Values


def assert_like_the_cpu(function, *tensors, tolerance=1e-5):
    """In its result and its gradients, against float32."""
    found = []
    for inputs in ([each.to(DEVICE) for each in tensors], [each.float().clone() for each in tensors]):
        out = function(*(each.requires_grad_() for each in inputs))
        grad = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out)
        found.append([each.float().cpu() for each in (out, *torch.autograd.grad(out, inputs, grad))])
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("kernel", "dtype", "shapes", "options"),
    [
        ("fmha", torch.float32, [(2, 4, 24, 16)] * 3, {"is_causal": True}),
        ("fmha", torch.float32, [*[(2, 4, 24, 16)] * 3, (2, 4, 24, 24)], {"scale": 0.3}),
        (
            "flash",
            torch.float16,
            [(2, 4, 24, 16), *[(2, 2, 24, 16)] * 2],
            {"is_causal": True, "enable_gqa": True},
        ),
    ],
)
def test_attention_has_the_cpus_values(kernel, dtype, shapes, options):
    def attend(*tensors):
        return functional.scaled_dot_product_attention(*tensors, **options)

    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    with stand_in.listing_launches() as launches:
        assert_like_the_cpu(attend, *tensors, tolerance=1e-5 if dtype == torch.float32 else 5e-3)
    assert sum(kernel in launch.name for launch in launches) >= 2


@pytest.mark.parametrize("backend", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION])
def test_attentions_backward_drops_what_its_forward_dropped(backend):
    query = torch.randn(1, 1, 16, 16, dtype=torch.float16, device=DEVICE)
    identity = torch.eye(16).to(query).view_as(query)
    with sdpa_kernel(backend):
        weights = functional.scaled_dot_product_attention(
            query, query, identity.requires_grad_(), dropout_p=0.5
        )
    weights.backward(identity.detach())
    assert 64 < weights.count_nonzero() < 192 and torch.equal(identity.grad, weights.mT)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3)])
def test_norms_have_the_cpus_values(dtype, tolerance):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((3, 5, 32), 32, 32))
    assert_like_the_cpu(
        lambda x, *rest: functional.layer_norm(x, [32], *rest), x, weight, bias, tolerance=tolerance
    )
    assert_like_the_cpu(
        lambda x, weight: functional.rms_norm(x, [32], weight), x, weight, tolerance=tolerance
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_the_cpus_loss_and_gradients(name):
    model, found = MODELS[name](), []
    for module in model.modules():  # Dropout draws other numbers on each device.
        module.training = isinstance(module, nn.BatchNorm2d)
    for device in ("cpu", DEVICE):
        torch.manual_seed(1)
        loss = model.to(device).loss()
        found.append([each.cpu() for each in (loss, *torch.autograd.grad(loss, list(model.parameters())))])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_random_numbers_follow_the_devices_generator():
    on_cpu, on_device = torch.get_rng_state(), cuda.get_rng_state()
    first, second = torch.rand(8, device=DEVICE), torch.rand(8, device=DEVICE)
    cuda.set_rng_state(on_device)
    assert torch.equal(torch.rand(8, device=DEVICE), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_an_op_that_the_cpu_lacks_is_an_error():
    with pytest.raises(stand_in.NoValues, match="batch_norm_stats"):
        torch.batch_norm_stats(torch.ones(4, 4, device=DEVICE), 1e-5)


def test_an_op_that_torch_compiles_at_run_time_has_values():
    with stand_in.listing_launches() as launches:
        assert torch.sinc(torch.zeros(3).to(DEVICE)).tolist() == [1] * 3
    assert ["sinc" in launch.name for launch in launches] == [True]


def test_a_kernel_that_no_op_gives_values_is_an_error():
    values = torch.ones(4, device=DEVICE)
    with pytest.raises(RuntimeError, match="not supported by the stand-in"):
        cuda._sleep(1)
    assert ["outside any op" in fault for fault in take_faults()] == [True] and values.sum() == 4


def test_a_number_can_be_raised_to_a_power():
    assert (2 ** torch.arange(3.0, device=DEVICE)).tolist() == [1, 2, 4]


def test_torchs_own_checks_run():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


# Order


def start_download(tensor):
    host, side = torch.zeros(tensor.shape).pin_memory(), cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        host.copy_(tensor, non_blocking=True)
    return host, side.record_event()


def test_copies_finish_late_and_out_of_order():
    values = torch.ones(KIB, device=DEVICE)
    (first, first_done), (second, second_done) = start_download(values), start_download(values)
    second_done.synchronize()
    assert second.all() and not first.any() and not first_done.query()
    while not first_done.query():
        pass
    assert first.all()


@pytest.mark.parametrize("waits", [False, True])
def test_memory_that_torch_reuses_under_a_copy_is_a_fault(waits):
    values = torch.ones(KIB, device=DEVICE)
    address, (host, done) = values.data_ptr(), start_download(values)
    if waits:
        done.wait()
    del values
    assert torch.full((KIB,), 2.0, device=DEVICE).data_ptr() == address
    assert bool(take_faults()) != waits
    assert set(host.tolist()) == {1 if waits else 2}


def test_kernels_on_two_streams_race_only_if_one_writes():
    values, side = torch.ones(KIB, device=DEVICE), cuda.Stream()
    for other, races in ((torch.neg, False), (torch.neg_, True)):
        side.wait_stream(cuda.current_stream())
        values.sum()
        with cuda.stream(side):
            other(values)
        assert bool(take_faults()) == races


# What tests can see and set


def test_calls_and_bytes_are_counted():
    pinned, stream = torch.zeros(KIB).pin_memory(), cuda.Stream()
    with stand_in.counting() as calls:
        values = pinned.to(DEVICE, non_blocking=True)
        (event := cuda.Event(blocking=True)).record()
        stream.wait_event(event)
        event.synchronize()
        values[:10].cpu()
    assert (calls.uploads, calls.uploads_bytes, calls.pageable_uploads) == (1, 4 * KIB, 0)
    assert (calls.downloads, calls.pageable_downloads_bytes, calls.stream_synchronizes) == (0, 40, 1)
    assert calls.blocking_events_created == calls.stream_waits == calls.event_synchronizes == 1


def test_a_product_is_listed_with_its_shape_and_alignments():
    left, right = torch.ones(3, 5, device=DEVICE), torch.ones(36, device=DEVICE)[1:].view(5, 7)
    with stand_in.listing_launches() as launches:
        left @ right
    ((name, sizes, alignments),) = launches
    assert name.startswith("cublas") and sizes[:3] == (7, 3, 5) and alignments == (4, 256, 256)


def test_the_card_can_shrink():
    cuda.empty_cache()
    with stand_in.changed_card(memory_bytes=stand_in.used_bytes() + 64 * MIB):
        assert cuda.mem_get_info()[0] == 64 * MIB
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 30, dtype=torch.uint8, device=DEVICE)
    assert cuda.mem_get_info()[0] > 1 << 30


def test_a_failure_to_pin_stays_until_the_next_kernel_reports_it():
    host, values = torch.zeros(KIB), torch.ones(1, device=DEVICE)
    with stand_in.changed_card(most_registered_bytes=stand_in.registered_bytes() + KIB):
        assert int(cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    with pytest.raises(RuntimeError, match="out of memory"):
        values.neg()
    assert values.neg().item() == -1


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_torchs_other_allocators_train_and_run_out_of_memory(setting):
    program = """
        import json, pytest, stand_in
        from torch import cuda
        from devices import assert_matches, take_faults
        from support.models import MLP

        assert_matches(lambda: MLP(96, 3))
        with stand_in.changed_card(memory_bytes=stand_in.used_bytes() + (100 << 20)):
            first = torch.empty(70 << 20, dtype=torch.uint8, device="cuda")
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(80 << 20, dtype=torch.uint8, device="cuda")
            del first
            held = torch.empty(80 << 20, dtype=torch.uint8, device="cuda")
        assert stand_in.used_bytes() >= cuda.memory_reserved() >= cuda.memory_allocated() >= held.nbytes
        backend = cuda.get_allocator_backend()
        expands = backend == "native" and cuda.memory_snapshot()[0]["is_expandable"]
        print(json.dumps([backend, expands, list(take_faults())]))
    """
    found = result_of(python(program, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}))
    assert found == (["native", True, []] if "expandable" in setting else ["cudaMallocAsync", False, []])


def test_each_stream_has_a_modelled_clock():
    """The card is so slow that the host's own time is lost in the rounding."""
    program = """
        import json, stand_in
        stand_in.keep_time(host_gb_per_s=1e-6)
        stand_in.card.link_gb_per_s, stand_in.card.tflop_per_s = 1e-6, 2e-9
        host, values = torch.empty(1000, 1000, pin_memory=True), torch.empty(1000, 1000, device="cuda")
        side = torch.cuda.Stream()

        def thousands_of_seconds(work):
            start = stand_in.now()
            work()
            torch.cuda.synchronize()
            return round((stand_in.now() - start) / 1000)

        def upload():
            with torch.cuda.stream(side):
                values.copy_(host, non_blocking=True)

        def multiply():
            values[:4] @ values

        def wait():
            torch.cuda.current_stream().wait_stream(side)

        side_by_side, in_turn = lambda: (upload(), multiply()), lambda: (upload(), wait(), multiply())
        runs = upload, multiply, side_by_side, in_turn, host.zero_
        print(json.dumps(list(map(thousands_of_seconds, runs))))
    """
    assert result_of(python(program)) == [4, 4, 4, 8, 4]
