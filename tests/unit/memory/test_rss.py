"""What the operating system sees. Each measurement is a process of its own."""

import pytest

from support import python, result_of

PRELUDE = """
    import gc, json, torch, torchspill
    from torch import nn
    from support import inside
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
    optimizer, autocast, depth = sys.argv[1], sys.argv[2] == "True", int(sys.argv[3])
    manager = torchspill.Manager("16MiB")
    with manager.init():
        # Thin matrices of 1 MiB, since Muon and autocast multiply in bfloat16, which can be very slow.
        shapes = [(32768, 8), (8, 32768)] * (depth // 2)
        model = nn.Sequential(*(part for shape in shapes for part in (nn.Linear(*shape, False), nn.Tanh())))
    model.loss = lambda: model(torch.randn(8, 32768)).float().square().mean()
    train(model, optimizer, steps=2, autocast=autocast)
    print(json.dumps([status("VmHWM"), manager.stats().bytes_read]))
"""


@pytest.mark.parametrize(
    ("optimizer", "autocast"),
    [
        *((name, False) for name in ("adamw", "adamw-foreach", "adamw-fused", "sgd", "muon")),
        *((name, False) for name in ("adafactor", "adafactor-foreach")),
        ("adamw", True),
    ],
)
@pytest.mark.sampled(8)
def test_rss_does_not_grow_with_depth(optimizer, autocast):
    processes = [python(PRELUDE + DEPTH, optimizer, autocast, depth) for depth in (24, 120)]
    (shallow, _), (deep, bytes_read) = map(result_of, processes)
    # The extra layers are 96 MiB of weights. Their bfloat16 casts, or their activations, are 48 MiB.
    assert bytes_read > 0 and deep - shallow < 24


LOAD_TO_SAVE = """
    import transformers
    folder = sys.argv[1]
    config = dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=24, num_attention_heads=8)
    Language("llama", **config).net.save_pretrained(f"{folder}/in")
    Language("llama").loss().backward()
    manager = torchspill.Manager("32MiB")
    gc.collect()
    inside.trim_heap(manager)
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
