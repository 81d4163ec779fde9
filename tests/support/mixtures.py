"""Tiny mixtures of experts, and a watch for dense copies of their stacks."""

import contextlib
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from torchspill.quant import QTensor

EXPERTS, HIDDEN, WIDTH, WORDS = 5, 64, 96, 50
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def mixture(family="qwen3_moe", implementation=None):
    import transformers as hf

    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": 2, "vocab_size": WORDS}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "num_experts_per_tok": 2}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    own = {
        "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH},
        "llama4_text": {"num_local_experts": EXPERTS, "intermediate_size_mlp": WIDTH},
    }.get(family, {"num_local_experts": EXPERTS})
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **sizes, **own)
    return hf.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)


class Experts(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.up_proj = nn.Parameter(torch.randn(count, 2 * width, width) / width**0.5)
        self.down_proj = nn.Parameter(torch.randn(count, width, 2 * width) / width**0.5)

    def forward(self, hidden, chosen):
        inner = torch.bmm(self.up_proj[chosen], hidden[..., None]).tanh()
        return torch.bmm(self.down_proj[chosen], inner).sum(-1)


class Routed(nn.Module):
    """A mixture that needs no transformers. Each row goes to the next expert."""

    def __init__(self, count=3, width=32, rows=7):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(rows, width), nn.LayerNorm(width)
        self.experts, self.head = Experts(count, width), nn.Linear(width, rows)

    def forward(self, tokens):
        hidden = self.norm(self.embedding(tokens))
        return functional.cross_entropy(
            self.head(self.experts(hidden, tokens % len(self.experts.up_proj))), tokens
        )


@contextlib.contextmanager
def no_dense(*shapes):
    """Fails if floats are made with as many values as one of the shapes, or a stack is dequantized."""
    sizes, dequantize = {torch.Size(shape).numel() for shape in shapes}, QTensor.dequantize

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.is_floating_point():
                assert result.numel() not in sizes, op
            return result

    def only_matrices(tensor, *args, **kwargs):
        assert tensor.dim() < 3
        return dequantize(tensor, *args, **kwargs)

    with Watch(), mock.patch.object(QTensor, "dequantize", only_matrices):
        yield
