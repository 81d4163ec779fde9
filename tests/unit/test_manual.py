"""The manual's examples run, with a tiny model in place of each download, and its links lead somewhere."""

import re

import accelerate
import lightning
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import torchspill

from support import ROOT
from support.manual import MyModel, common_names, examples_of
from support.models import Language

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


class MyLightningModule(lightning.LightningModule, MyModel):
    forward = MyModel.forward

    def training_step(self, batch):
        return self(batch).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def names_for(folder):
    names, tokens, layer = common_names(), torch.arange(8)[None], torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(names["model"].parameters())
    names |= {module.__name__: module for module in (accelerate, lightning, peft, transformers)}
    names |= {"name": str(folder), "tokens": tokens, "labels": tokens, "x": names["batch"], "step": 1}
    names |= {"layer": layer, "linear": layer, "my_kernel": int, "loader": DataLoader(names["batch"])}
    names |= {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
    names |= {
        "dataset": [{"input_ids": tokens[0], "labels": tokens[0]}],
        "MyLightningModule": MyLightningModule,
    }
    return names | {
        "fully_shard": fully_shard,
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
    }


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


# tests/gpu runs the GPU page's.
@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page) and page != "docs/gpu.md"])
def test_its_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if page == "docs/distributed.md":
        request.getfixturevalue("one_rank")
    Language("llama").net.save_pretrained(tmp_path)
    names, load, loaded = names_for(tmp_path), torchspill.hf.from_pretrained, []
    # test_hf_quantized.py loads real GGUF files.
    monkeypatch.setattr(
        torchspill.hf,
        "from_pretrained",
        lambda name, *args, gguf_file=None, **kwargs: loaded.append(name) or load(tmp_path, *args, **kwargs),
    )
    for example in examples_of(page):
        if re.search(r"manage\(model", example):
            names["model"] = MyModel()
        exec(compile(example, page, "exec"), names)
    assert len(loaded) == sum(
        len(re.findall(r"= torchspill.hf.from_pretrained", e)) for e in examples_of(page)
    )


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    path = ROOT / page
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists() and (not anchor or anchor in anchors_of(linked)), (target, anchor)
    assert page == "README.md" or f"({page})" in (ROOT / "README.md").read_text()
