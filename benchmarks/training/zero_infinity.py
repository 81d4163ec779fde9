"""DeepSpeed ZeRO-3 on the CPU, with parameters and optimizer state on disk.

It runs in an environment of its own: `pip install torch transformers deepspeed ninja`, with libaio's
headers (Debian's libaio-dev). Its first start compiles for some minutes.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch


class ZeroInfinity:
    def __init__(self, side, build_model):
        os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For ninja.
        import deepspeed

        self._folder = tempfile.TemporaryDirectory(dir=side.spill_dir or "/var/tmp")
        store = f"file://{self._folder.name}/store"
        torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        config = _config(side, self._folder.name)
        with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
            model = build_model(side)
        self.model, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

    def backward(self, loss):
        self.model.backward(loss)

    def update(self):
        self.model.step()

    def counters(self):
        return {}

    def close(self):
        self._folder.cleanup()
        return {}


def _config(side, folder):
    """Its default buffers take more RAM than not offloading, so each is sized to the largest tensor."""
    largest = side.hidden * max(side.vocabulary, side.intermediate)
    on_disk = {"device": "nvme", "nvme_path": folder}
    return {
        "train_micro_batch_size_per_gpu": side.batch,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": side.learning_rate, "weight_decay": 0.01}},
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": largest,
            "reduce_bucket_size": largest,
            "stage3_prefetch_bucket_size": largest,
            # A parameter that is kept for reuse holds on to a buffer, and they run out.
            "stage3_max_reuse_distance": 0,
            "offload_param": {**on_disk, "buffer_size": largest, "buffer_count": 10, "max_in_cpu": 0},
            "offload_optimizer": on_disk,
        },
    }
