"""Weights go from their files to the GPU, and only those that an op uses."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import torchspill

from devices import DEVICE
from support import assert_same_bits, evict_all, paged


@pytest.mark.parametrize("way", ["eager", "grouped_mm", "batched_mm"])
@torch.no_grad()
def test_a_mixture_uploads_only_its_routed_experts(way, tmp_path):
    sizes = {"vocab_size": 200, "hidden_size": 64, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 32, "num_experts_per_tok": 2}
    transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **counts)).save_pretrained(tmp_path)
    torch.use_deterministic_algorithms(True, warn_only=True)  # It counts its experts by histc.
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=way).to(DEVICE)
    manager = torchspill.Manager({"cuda": "1MiB", "cpu": "512KiB"}, device=DEVICE)
    model = torchspill.hf.from_pretrained(tmp_path, manager, experts_implementation=way)
    for count in (1, 40):
        tokens = torch.arange(count, device=DEVICE)[None]
        assert_same_bits(model(tokens).logits, plain(tokens).logits)
        stats, size = manager.stats(), sum(each.nbytes for each in plain.parameters())
        assert count > 1 or 0 < max(stats.bytes_read, stats.bytes_uploaded) < size / 4
    assert stats.bytes_written == 0 and stats.peak_bytes["cuda"] <= stats.budget_bytes["cuda"]


def test_a_table_larger_than_the_gpus_budget():
    manager = torchspill.Manager({"cuda": "256KiB", "cpu": "256KiB"}, device=DEVICE)
    table, rows = torch.randn(3000, 100), torch.tensor([[2999, 4, 1500, 4]])
    ours = paged(manager, table).to(DEVICE)
    evict_all(manager)
    assert_same_bits(F.embedding(rows.to(DEVICE), ours), table[rows])
    assert manager.stats().bytes_read == 3 * 400
