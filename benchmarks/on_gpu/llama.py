"""The run that is timed on a GPU and modelled on the stand-in: the large Llama of train.py."""

import contextlib
import gc

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from training.side import build_model
from training.turns import LARGE, Side

FULL = Side("full", **LARGE, batch=16, length=2048, checkpointing=True, budget="8GiB")
TINY = FULL.but(
    "tiny", layers=2, hidden=64, intermediate=128, heads=2, vocabulary=64, batch=1, length=16, budget="256KiB"
)
# The first pass is recorded, the second has the optimizer's state, and the third follows a whole schedule.
WARM_UP = 3


def built(side):
    gc.collect()
    torch.manual_seed(0)
    with torch.device("cuda"):
        return build_model(side)


@contextlib.contextmanager
def offloaded_by_fsdp(model, layers, backend):
    """On one rank, at its best setting: the casts that autocast would make are made once, in the gather."""
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, precision = init_device_mesh("cuda", (1,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (model.get_input_embeddings(), *layers, model.get_output_embeddings(), model):
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=CPUOffloadPolicy())
        yield
    finally:
        dist.destroy_process_group()


class Loop:
    """bf16 autocast, clipping and fused AdamW, on one batch."""

    def __init__(self, model, side):
        self._model = model
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)
        generator = torch.Generator().manual_seed(0)
        self._tokens = torch.randint(side.vocabulary, (side.batch, side.length), generator=generator).cuda()

    def forward(self):
        with torch.autocast("cuda", torch.bfloat16):
            return self._model(input_ids=self._tokens, labels=self._tokens, use_cache=False).loss

    def update(self):
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
