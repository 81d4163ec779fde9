"""What the operating system sees. Each measurement is a process of its own."""

import json

import pytest

from support import python, result_of

PRELUDE = """
    import gc, json, multiprocessing, torch, torchspill
    from torch import nn
    from support.models import Language
    from support.training import train
    torch.set_num_threads(1)

    def status(field):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))

    def restart_peak():
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
"""

DEPTH = """
    def measure(optimizer, autocast, depth):
        manager = torchspill.Manager("16MiB")
        with manager.init():
            # Thin matrices of 1 MiB, since Muon and autocast multiply in bfloat16, which can be very slow.
            shapes = [(32768, 8), (8, 32768)] * (depth // 2)
            model = nn.Sequential(*(part for each in shapes for part in (nn.Linear(*each, False), nn.Tanh())))
        model.loss = lambda: model(torch.randn(8, 32768)).float().square().mean()
        train(model, optimizer, steps=2, autocast=autocast)
        return status("VmHWM"), manager.stats().bytes_read

    # Forked, so that what an optimizer imports is imported once.
    torch.optim.SGD([torch.ones(1)]).step()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(pool.starmap(measure, json.loads(sys.argv[1]), chunksize=1)))
"""


@pytest.mark.parametrize(
    "cases",
    [
        [("adamw", True), ("adamw-fused", False), ("adafactor-foreach", False)],
        [("sgd", False), ("muon", False), ("adafactor", False), ("adamw", False), ("adamw-foreach", False)],
    ],
)
@pytest.mark.sampled(2)
def test_rss_does_not_grow_with_depth(cases):
    runs = [(*case, depth) for case in cases for depth in (24, 120)]
    results = result_of(python(PRELUDE + DEPTH, json.dumps(runs)))
    for case, (shallow, _), (deep, bytes_read) in zip(cases, results[::2], results[1::2], strict=True):
        # The extra layers are 96 MiB of weights. Their bfloat16 casts, or their activations, are 48 MiB.
        assert bytes_read > 0 and deep - shallow < 24, case


LOAD_TO_SAVE = """
    import transformers
    folder = sys.argv[1]
    config = dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=24, num_attention_heads=8)
    Language("llama", **config).net.save_pretrained(f"{folder}/in")
    Language("llama").loss().backward()
    manager = torchspill.Manager("32MiB")
    gc.collect()
    manager._pager.allocator.trim()
    restart_peak()
    before = status("VmRSS")

    model = torchspill.hf.from_pretrained(f"{folder}/in", manager=manager)
    growth = {"load": status("VmHWM") - before}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(90, (1, 64))
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    growth["step"] = status("VmHWM") - before
    model.save_pretrained(f"{folder}/out")
    growth["save_pretrained"] = status("VmHWM") - before
    torch.save(optimizer.state_dict(), f"{folder}/optimizer.pt")
    growth["torch.save"] = status("VmHWM") - before
    torchspill.save_checkpoint(f"{folder}/checkpoint", model, optimizer)
    torchspill.load_checkpoint(f"{folder}/checkpoint", model, optimizer)
    growth["checkpoint"] = status("VmHWM") - before
    print(json.dumps([growth, sum(p.nbytes for p in model.parameters()) / 2**20]))
"""


def test_rss_holds_from_load_to_save(tmp_path):
    growth, weights = result_of(python(PRELUDE + LOAD_TO_SAVE, tmp_path))
    for file in [*tmp_path.glob("*/*.safetensors"), *tmp_path.glob("*/*.distcp"), tmp_path / "optimizer.pt"]:
        file.unlink()
    assert weights > 340 and max(growth.values()) < 32 + 160, growth
