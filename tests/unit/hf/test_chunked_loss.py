"""``use_chunked_loss`` gives the model's own loss, and logits to whoever reads them."""

import copy
import inspect
import pickle
import sys
import types

import peft
import pytest
import torch
import transformers as hf
from torch.nn import functional

import torchspill
from torchspill.hf import chunked_loss, use_chunked_loss
from torchspill.nn import head, quantize_model

from support.models import VOCABULARY, Language
from support.training import assert_matches

pytestmark = pytest.mark.filterwarnings("error:use_chunked_loss")
TOKENS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(TOKENS % 5 == 0, -100)
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.2}


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(head, "ELEMENTS_OF_A_CHUNK", 1)


def model_of(family="llama", auto=hf.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    return auto.from_config(hf.AutoConfig.for_model(family, **SIZES | options)).eval()


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


def quantized_head():
    quantize_model((model := model_of()).lm_head, "q4_0")
    return model


MODELS = {
    "plain": model_of,
    "tied": lambda: model_of(tie_word_embeddings=True),
    "capped": lambda: model_of("gemma2", head_dim=16, final_logit_softcapping=2.0),
    "multiplied": lambda: model_of("cohere", logit_scale=0.3),
    "divided": lambda: model_of("granite", logits_scaling=4.0),
    "with a router's loss": lambda: model_of("mixtral", output_router_logits=True),
    "biased": lambda: model_of("phi"),
    "masked": lambda: model_of("bert", hf.AutoModelForMaskedLM),
    "with a bias outside the head": lambda: model_of("esm", hf.AutoModelForMaskedLM, mask_token_id=1),
    "encoder and decoder": lambda: Language("t5").net.eval(),
    "quantized": quantized_head,
    "an adapter on the head": lambda: adapted(model_of(), target_modules=["q_proj", "lm_head"]),
    "a saved head": lambda: adapted(model_of(), target_modules=["q_proj"], modules_to_save=["lm_head"]),
}


def outcome(model, use=lambda output: output.loss, **options):
    output = model(input_ids=TOKENS, **{"labels": LABELS} | options)
    value = use(output)
    value.sum().backward()
    return [value.detach(), output.logits.detach() + torch.zeros(()), [p.grad for p in model.parameters()]]


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_the_gradients_and_the_logits_are_the_plain_ones(name):
    plain = MODELS[name]()
    torch.testing.assert_close(outcome(use_chunked_loss(copy.deepcopy(plain))), outcome(plain))


@pytest.mark.parametrize("options", [{"num_items_in_batch": 50}, {"shift_labels": LABELS.flip(1)}])
def test_the_trainers_arguments(options):
    torch.testing.assert_close(
        outcome(use_chunked_loss(model_of()), **options), outcome(model_of(), **options)
    )


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(autocast):
    outcomes = []
    for model in (use_chunked_loss(model_of()), model_of()):
        with torch.autocast("cpu", enabled=autocast):
            output = (model if autocast else model.bfloat16())(input_ids=TOKENS, labels=LABELS)
        output.loss.backward()
        outcomes.append([output.loss, output.logits + torch.zeros(()), model.lm_head.weight.grad])
    torch.testing.assert_close(*outcomes, rtol=2e-2, atol=2e-3)


def test_an_adapter_may_come_later():
    models = [adapted(m, target_modules=["lm_head"]) for m in (use_chunked_loss(model_of()), model_of())]
    torch.testing.assert_close(*map(outcome, models))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: tensor)
    backward = staticmethod(lambda ctx, grad: -grad)


def written(logits):
    logits[0].t()[3] = 0
    logits /= 2
    return functional.cross_entropy(logits.flatten(0, 1), TOKENS.flatten())


USES = {
    "whole": lambda logits: logits.logsumexp(-1),
    "some words": lambda logits: logits[:, 2:, 5:70].square(),
    "transposed": lambda logits: logits.transpose(0, 2)[::3].exp(),
    "one token": lambda logits: logits[1, 3] * torch.arange(VOCABULARY),
    "the best": lambda logits: logits.max(-1).values + logits[:, 1:].contiguous().argmax(-1).sum(),
    "by a mask": lambda logits: functional.cross_entropy(logits[LABELS > 0] / 2, LABELS[LABELS > 0]),
    "by words": lambda logits: functional.cross_entropy(logits.transpose(1, 2), LABELS, reduction="none"),
    "fewer words": lambda logits: functional.cross_entropy(logits[0, :, 7:80], TOKENS[0] % 70),
    "smoothed": lambda logits: functional.cross_entropy(logits[0], TOKENS[0], label_smoothing=0.1),
    "partly detached": lambda logits: functional.cross_entropy((logits - logits.detach() / 2)[0], TOKENS[0]),
    "a custom backward": lambda logits: functional.cross_entropy(Reversed.apply(logits)[0], TOKENS[0]),
    "written": written,
    "by keyword": lambda logits: logits.mul(other=2),
}


@pytest.mark.parametrize("name", USES)
def test_the_logits_act_as_a_tensor(name):
    def use(output):
        return USES[name](output.logits) + output.loss

    torch.testing.assert_close(
        outcome(use_chunked_loss(model_of()), use), outcome(model_of(), use), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_logits_that_are_made_a_leaf_get_their_gradient(frozen):
    def gradient(model):
        logits = model.requires_grad_(not frozen)(input_ids=TOKENS, labels=LABELS).logits
        leaf = (logits if frozen else logits.detach() / 2).requires_grad_()
        return torch.autograd.grad(functional.cross_entropy(leaf[0], TOKENS[0]), leaf)

    torch.testing.assert_close(gradient(use_chunked_loss(model_of())), gradient(model_of()))


def test_the_logits_can_be_printed_and_stored():
    models = use_chunked_loss(model_of()), model_of()
    with torch.inference_mode():
        lazy, plain = (
            model(TOKENS, labels=TOKENS).logits[:, 1:].reshape(2, -1, VOCABULARY) for model in models
        )
    assert repr(lazy[0, 0, :3]) == repr(plain[0, 0, :3])
    for values in (lazy.numpy(), lazy.tolist(), pickle.loads(pickle.dumps(lazy)), copy.deepcopy(lazy)):
        torch.testing.assert_close(torch.as_tensor(values), plain)


@pytest.mark.parametrize("how", ["default", "fused", "by hand"])
def test_logits_are_refused_once_the_head_has_changed(how):
    model = use_chunked_loss(model_of())
    output = model(input_ids=TOKENS, labels=LABELS)
    output.loss.backward()
    if how == "by hand":
        model.lm_head.weight.data -= model.lm_head.weight.grad
    else:
        torch.optim.AdamW(model.parameters(), fused=how == "fused").step()
    with pytest.raises(torchspill.TorchspillError, match="Read them before the backward pass"):
        output.logits.argmax(-1)


def test_a_hook_that_would_miss_the_loss_is_refused():
    with pytest.raises(torchspill.TorchspillError, match="retain_grad would not see"):
        use_chunked_loss(model_of())(input_ids=TOKENS, labels=LABELS).logits.retain_grad()


def test_their_data_can_be_written_but_not_replaced():
    logits = use_chunked_loss(model_of())(input_ids=TOKENS, labels=LABELS).logits
    with pytest.raises(torchspill.TorchspillError, match="copy_"):
        logits.data = torch.zeros(logits.shape)
    logits.data.copy_(torch.zeros(logits.shape))
    assert not logits.any()


@pytest.mark.parametrize("name", ["loss", "logits"])
def test_a_second_derivative_is_refused(name):
    model = use_chunked_loss(model_of())
    value = model(input_ids=TOKENS, labels=LABELS)[name].sum()
    (slope,) = torch.autograd.grad(value, model.lm_head.weight, create_graph=True)
    with pytest.raises(torchspill.TorchspillError, match="no second derivative"):
        torch.autograd.grad(slope.square().sum(), model.lm_head.weight)


def test_without_labels_nothing_changes():
    model = use_chunked_loss(use_chunked_loss(model_of()))
    model(input_ids=TOKENS, labels=LABELS)
    logits = model(TOKENS).logits
    assert type(logits) is torch.Tensor and torch.equal(logits, model_of()(TOKENS).logits)
    assert inspect.signature(model.forward) == inspect.signature(model_of().forward)
    assert list(model.state_dict()) == list(model_of().state_dict())
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=2) for each in (model, model_of())))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(duplicate):
    model = use_chunked_loss(model_of())
    model(input_ids=TOKENS, labels=LABELS)
    other = duplicate(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    torch.testing.assert_close(outcome(other), outcome(model_of()))


def test_a_model_that_needs_them_whole_is_named():
    model = use_chunked_loss(model_of())
    model.loss_function = lambda logits, **_: logits.log_softmax(-1).mean()
    with pytest.warns(UserWarning, match="LlamaForCausalLM.*_log_softmax"):
        model(input_ids=TOKENS, labels=LABELS)


def test_models_with_no_such_loss_are_refused():
    for model in (
        model_of(auto=hf.AutoModel),
        model_of(auto=hf.AutoModelForTokenClassification),
        torch.nn.ReLU(),
    ):
        with pytest.raises(ValueError, match=type(model).__name__):
            use_chunked_loss(model)


def test_paging_changes_no_bit():
    def build():
        use_chunked_loss((model := Language("llama", tie_word_embeddings=True)).net)
        return model

    assert_matches(build)


def test_the_trainer_trains_and_evaluates_alike(tmp_path):
    def run(model):
        data = [{"input_ids": row, "labels": labels} for row, labels in zip(TOKENS, LABELS, strict=True)]
        steps = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        arguments = hf.TrainingArguments(tmp_path, use_cpu=True, optim="sgd", learning_rate=0.1, **steps)
        trainer = hf.Trainer(model, arguments, train_dataset=data)
        return trainer.train().training_loss, trainer.predict(data).predictions, model.state_dict()

    torch.testing.assert_close(run(use_chunked_loss(model_of())), run(model_of()), rtol=1e-4, atol=1e-4)


def test_the_tiles_of_trl_are_narrowed(monkeypatch):
    module = types.SimpleNamespace(_CHUNKED_LOGPROB_CHUNK_SIZE=32768)
    monkeypatch.setitem(sys.modules, "trl.trainer.utils", module)
    chunked_loss._narrow_the_tiles_of_trl.cache_clear()
    use_chunked_loss(model_of())
    assert module._CHUNKED_LOGPROB_CHUNK_SIZE <= 1024
