"""The report's peak is the operating system's, and it names what made it. Each case is a forked process."""

import pytest
from torch import nn

import torchspill

from support import MIB, python, result_of

PROGRAM = """
    import json, os, resource, torchspill, traceback
    from torch import nn
    from support.models import Language
    from support.training import train
    torch.set_num_threads(1)
    train(Language("llama"), steps=1)

    def language(manager, length=24, **config):
        with manager.init():
            model = Language("llama", **config)
        model.loss = lambda loss=model.loss: loss(length)
        return model

    def logits(manager):
        return language(manager, 256, vocab_size=32768)

    def chunked(manager):
        torchspill.hf.use_chunked_loss((model := logits(manager)).net)
        return model

    def own_loss(manager):
        manager.manage(model := nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 32768)))
        model.loss = lambda: nn.functional.cross_entropy(model(torch.ones(512, 16)), torch.ones(512).long())
        return model

    def attention(manager):
        model = language(manager, 1536, attn_implementation="eager", num_hidden_layers=1)
        model.net.gradient_checkpointing_enable()
        return model

    class Spike(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.ones(48 << 20).sum()

    def inside_an_op(manager):
        manager.manage(model := nn.Sequential(nn.Linear(64, 64), Spike(64, 64), nn.Linear(64, 64)))
        model.loss = lambda: model(torch.ones(2, 64)).mean()
        return model

    def second_model(manager):
        kept.append(nn.Bilinear(256, 256, 512))
        return language(manager)

    def data(manager):
        kept.append(torch.ones(32 << 20))
        return language(manager)

    def built_first(manager):
        model = Language("llama")
        model.idle = nn.ParameterList(nn.Parameter(torch.ones(1 << 20), False) for _ in range(48))
        manager.manage(model)
        return model

    kept, results = [], {}
    for build in (logits, chunked, own_loss, attention, inside_an_op, second_model, data, built_first):
        for budget in ("16MiB", "2GiB") if build in (logits, inside_an_op) else ("16MiB",):
            reader, writer = os.pipe()
            if not os.fork():
                try:
                    train(build(manager := torchspill.Manager(budget)), steps=1)
                    seen = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
                    stats = manager.stats()
                    told = stats.peak_bytes["cpu"] + stats.overhead_bytes
                    os.write(writer, json.dumps([seen, told, manager.report()]).encode())
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
            os.close(writer)
            results[f"{build.__name__} in {budget}"] = json.loads(open(reader).read())
    print(json.dumps(results))
"""

EXPECTED = {
    "logits": ("the logits", "hf.use_chunked_loss(model)"),
    "own_loss": ("the logits", "nn.chunked_cross_entropy"),
    "attention": (": attention", 'attn_implementation="sdpa"'),
    "inside_an_op": ("the running layer, in or just before", "smaller batch"),
    "second_model": ("a second model (Bilinear)", "manager.manage()"),
    "data": ("tensors that are not paged", "make them buffers"),
    "built_first": ("as it was built", "manager.init()"),
}


def test_the_peak_is_true_and_its_cause_is_named():
    results = result_of(python(PROGRAM))
    for case, (seen, told, report) in results.items():
        assert told == pytest.approx(seen, rel=0.02), case
        build = case.split()[0]
        assert all(words in report for words in EXPECTED.get(build, ())), f"{case}: {report}"
        others = {remedy for other, (_, remedy) in EXPECTED.items() if other != build}
        assert build == "chunked" or not any(remedy in report for remedy in others), f"{case}: {report}"
    assert "use_chunked_loss" not in results["chunked in 16MiB"][2]
    assert results["chunked in 16MiB"][0] < results["logits in 16MiB"][0] - 64 * MIB


def test_a_lazy_module_elsewhere_does_not_stop_the_report():
    _unbuilt = nn.LazyBatchNorm1d()
    assert "overhead" in torchspill.manage(nn.Linear(8, 8), "1MiB").report()
