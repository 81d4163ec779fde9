"""Other libraries' 8-bit optimizers. `make check-8bit` installs them."""

import bitsandbytes
import pytest
import torch
import transformers
from torchao.optim import AdamW8bit

import torchspill

from support import is_paged
from support.models import MLP, MODELS, VOCABULARY
from support.training import assert_matches, train


def test_bitsandbytes_matches_and_its_state_is_paged():
    optimizers = []

    def program(model):
        optimizers.append(bitsandbytes.optim.AdamW8bit(model.parameters()))
        return train(model, optimizers[-1:])

    model, _ = assert_matches(lambda: MLP(128, 4), program, "256KiB")
    moment = optimizers[-1].state[model[0].weight]["state1"]
    assert moment.dtype == torch.uint8 and is_paged(moment)


def test_torchao_matches_when_it_does_not_compile_and_its_state_is_paged():
    optimizers = []

    def program(model):
        optimizers.append(AdamW8bit(model.parameters()))
        return train(model, optimizers[-1:])

    with torch.compiler.set_stance("force_eager"):
        model, _ = assert_matches(lambda: MLP(128, 4), program, "256KiB")
    assert is_paged(optimizers[-1].state[model[0].weight]["exp_avg"].codes)
    with pytest.raises(torchspill.TorchspillError, match="force_eager"):
        program(model)


def test_the_trainer_runs_bitsandbytes(tmp_path):
    def program(model):
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, VOCABULARY, (8, 24))]
        options = {"optim": "adamw_bnb_8bit", "max_steps": 2, "per_device_train_batch_size": 2}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **options)
        return transformers.Trainer(model.net, arguments, train_dataset=rows).train().training_loss

    assert_matches(MODELS["llama"], program, "256KiB")
