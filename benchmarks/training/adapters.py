"""The sides that train LoRA of rank 16 on a frozen base, in float32, with gradient checkpointing."""

import tempfile
import time
from pathlib import Path

import peft
import psutil
import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM

from training import side as full


class Plain(full.Plain):
    def __init__(self, side):
        self._side, self._timings = side, {}
        if side.weights.endswith(".gguf"):
            # Threads add up the gradient of the routed rows in any order, so two plain runs would differ.
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False
        config = peft.LoraConfig(r=16, target_modules=side.adapted)
        self.model = self.adapted(config).train()
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=side.learning_rate, fused=True)

    def adapted(self, config):
        base = self.load()
        base.gradient_checkpointing_enable()
        torch.manual_seed(0)
        return peft.get_peft_model(base, config)

    def load(self):
        if not self._side.weights.endswith(".gguf"):
            return AutoModelForCausalLM.from_pretrained(self._side.weights, dtype=torch.float32)
        # transformers would expand it. This has the same packed weights and kernels, in ordinary tensors.
        import torchspill

        manager = torchspill.Manager("256MiB", tune_allocator=False)
        base = _load_into(manager, self._side)
        manager.close()
        return base


class Paged(Plain, full.Paged):
    def load(self):
        import torchspill

        self.manager = torchspill.Manager(self._side.budget, spill_dir=self._side.spill_dir)
        start, written = time.perf_counter(), psutil.Process().io_counters().write_bytes
        base = _load_into(self.manager, self._side)
        self._timings["load_seconds"] = time.perf_counter() - start
        self._timings["load_bytes_written"] = psutil.Process().io_counters().write_bytes - written
        return base


def _load_into(manager, side):
    from torchspill.hf import from_pretrained

    path = Path(side.weights)
    if path.suffix == ".gguf":
        return from_pretrained(path.parent, manager, gguf_file=path.name)
    return from_pretrained(path, manager, dtype=torch.float32)


class _Widened(nn.Module):
    def forward(self, weight):
        return weight.float()


class Mapped(Plain):
    """The weights stay in the page cache as bfloat16, and each is widened when it is used."""

    def load(self):
        return AutoModelForCausalLM.from_pretrained(self._side.weights, dtype=torch.bfloat16)

    def adapted(self, config):
        model = super().adapted(config)
        for module in list(model.modules()):
            if getattr(module._parameters.get("weight"), "dtype", None) is torch.bfloat16:
                parametrize.register_parametrization(module, "weight", _Widened(), unsafe=True)
        return model


class Soup(Plain):
    """Its layer streaming from the disk, which first writes the base out again, a file for each layer."""

    def adapted(self, config):
        from soup_cli.utils.layer_shard import shard_checkpoint
        from soup_cli.utils.layer_stream_runtime import build_streamed_model

        weights = self._side.weights
        self._shards = tempfile.TemporaryDirectory()  # It refuses most other places.
        shards = self._shards.name
        model, self._runtime = build_streamed_model(
            model_id=weights,
            shard_dir=shards,
            index=shard_checkpoint(weights, shards, dtype="float32", arch="llama"),
            lora_config=config,
            device="cpu",
            dtype="float32",
            pin=False,
            tier="disk",
        )
        return model

    def close(self):
        self._shards.cleanup()
        return {}


ENGINES = {"plain": Plain, "paged": Paged, "mapped": Mapped, "soup": Soup}
