"""Under FSDP2, a rank reads only its own shard of the files that a model was loaded from."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

from torchspill import Manager
from torchspill.hf import from_pretrained
from torchspill.testing import DistributedTest

from support import assert_same_bits, inside


def sharded(model):
    for module in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
        fully_shard(module)
    return model


class TestShardsInPlace(DistributedTest):
    @torch.no_grad()
    def test_each_rank_reads_its_half_and_writes_nothing(self, tmp_path):
        if dist.get_rank() == 0:
            # The vocabulary is odd, so one rank's shard of it is padded.
            sizes = {"vocab_size": 501, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
            config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
            transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
        dist.barrier()
        tokens, size = torch.arange(490, 501)[None], (tmp_path / "model.safetensors").stat().st_size
        plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        expected = sharded(plain)(tokens).logits
        for budget in ("512KiB", "1GiB"):
            with pytest.MonkeyPatch.context() as patch:
                inside.before_disk(patch, "write", lambda: pytest.fail("Something was written."))
                model = sharded(from_pretrained(tmp_path, manager := Manager(budget), dtype=torch.float32))
                assert manager.stats().bytes_read == 0
                assert_same_bits(model(tokens).logits, expected)
            assert 0.48 * size < manager.stats().bytes_read < 0.55 * size
