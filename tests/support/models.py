"""Tiny models. Each has ``loss()``, on a batch from the global generator."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 96


class MLP(nn.Sequential):
    def __init__(self, width=96, depth=6):
        super().__init__(*(part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())))
        self.width = width

    def loss(self, rows=32):
        weight = next(self.parameters())
        return self(torch.randn(rows, self.width).to(weight.device, weight.dtype)).square().mean()


class Language(nn.Module):
    def __init__(self, family, **overrides):
        import transformers as hf

        super().__init__()
        sizes = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        llama = sizes | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
        llama |= {"num_attention_heads": 4, "num_key_value_heads": 2}
        t5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
        cls, options = {
            "gpt2": (
                hf.GPT2LMHeadModel,
                sizes | {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 256},
            ),
            "llama": (hf.LlamaForCausalLM, llama),
            "mixtral": (hf.MixtralForCausalLM, llama | {"intermediate_size": 48, "num_local_experts": 4}),
            "t5": (hf.T5ForConditionalGeneration, sizes | t5 | {"decoder_start_token_id": 0}),
        }[family]
        self.net = cls(cls.config_class(**options | overrides))

    def forward(self, tokens):
        return self.net(input_ids=tokens, labels=tokens).loss

    def loss(self, length=24):
        return self(torch.randint(3, VOCABULARY, (2, length)).to(self.net.device))


class ResNet(nn.Module):
    def __init__(self):
        import transformers as hf

        super().__init__()
        config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 48], depths=[2, 2], layer_type="basic")
        self.net = hf.ResNetForImageClassification(config)

    def loss(self):
        images = torch.randn(4, 3, 32, 32).to(self.net.device, self.net.dtype)
        return F.cross_entropy(self.net(images).logits, torch.randint(2, (4,)).to(images.device))


class Sequence(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 64)
        self.body = body
        self.head = nn.Linear(64, VOCABULARY)

    def forward(self, tokens):
        hidden = self.body(self.embedding(tokens))
        return self.head(hidden[0] if isinstance(hidden, tuple) else hidden)

    def loss(self):
        tokens = torch.randint(VOCABULARY, (2, 24)).to(next(self.parameters()).device)
        return F.cross_entropy(self(tokens).flatten(0, 1), tokens.flatten())


def lstm():
    return Sequence(nn.LSTM(64, 64, num_layers=3, dropout=0.1, batch_first=True))


def encoder():
    return Sequence(nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 4))


MODELS = {
    "gpt2": lambda: Language("gpt2"),
    "llama": lambda: Language("llama"),
    "mixtral": lambda: Language("mixtral"),
    "t5": lambda: Language("t5"),
    "resnet": ResNet,
    "lstm": lstm,
    "encoder": encoder,
}
