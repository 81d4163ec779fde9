"""The chunked losses under FSDP2 and DDP. Ranks are slow to start, so one test loops."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchspill
from torchspill.hf import use_chunked_loss
from torchspill.nn import chunked_cross_entropy, quantize_model
from torchspill.testing import DistributedTest

from support import assert_paged_within_budget
from support.models import VOCABULARY, Language
from support.sharded import whole


def in_the_root(net, **options):
    for module in (*net.model.layers, net):
        fully_shard(module, **options)
    return net


def by_itself(net):
    fully_shard(net.lm_head)
    return in_the_root(net)


def packed(net):
    quantize_model(net.lm_head, "q8_0")
    return by_itself(net)


def with_the_embedding(net):
    fully_shard([net.model.embed_tokens, net.model.norm, net.lm_head])
    return in_the_root(net)


def own_loss(model, tokens):
    output = model(input_ids=tokens, labels=tokens)
    return output.loss, output.logits.argmax(-1)


def by_hand(model, tokens):
    hidden = model.model(input_ids=tokens).last_hidden_state
    return chunked_cross_entropy(hidden[:, :-1], model.lm_head.weight, tokens[:, 1:]), None


def train(spread, tied, prepare=lambda net: None, loss_of=own_loss):
    torch.manual_seed(0)
    prepare(net := Language("llama", tie_word_embeddings=tied, num_hidden_layers=1).net)
    model, history = spread(net), []
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        loss, best = loss_of(model, torch.randint(VOCABULARY, (2, 8 + dist.get_rank())))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.detach(), best))
    return history, whole({name: p for name, p in net.named_parameters() if p.requires_grad})


class TestChunkedLoss(DistributedTest):
    def test_it_gives_the_plain_loss_and_weights(self):
        warnings.filterwarnings("error", "use_chunked_loss")
        manager = torchspill.Manager("96KiB")
        spreads = [(in_the_root, True), (by_itself, False), (packed, False), (with_the_embedding, True)]
        spreads.append((lambda net: in_the_root(net, reshard_after_forward=True), False))
        spreads.append((lambda net: DistributedDataParallel(net, find_unused_parameters=True), True))
        for spread, tied in spreads:
            actual = train(spread, tied, lambda net: manager.manage(use_chunked_loss(net)))
            torch.testing.assert_close(actual, train(spread, tied))
        assert_paged_within_budget(manager)

        def apart(net):
            fully_shard(net.model)
            fully_shard(net.lm_head)
            return net

        (history, actual), (plain, expected) = (
            train(apart, False, manager.manage, by_hand),
            train(apart, False),
        )
        torch.testing.assert_close([history[-1][0], actual], [plain[-1][0], expected])
        with pytest.raises(ValueError, match="use_chunked_loss"):
            train(apart, False, lambda net: quantize_model(net.lm_head, "q8_0"), by_hand)
