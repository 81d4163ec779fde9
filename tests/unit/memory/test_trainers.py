"""Other libraries' loops train, evaluate, save and resume a managed model as they do a plain one."""

import accelerate
import lightning
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import torchspill

from support import assert_paged_within_budget, assert_same_bits, is_paged
from support.models import VOCABULARY, Language
from support.training import assert_matches

TOKENS = torch.randint(3, VOCABULARY, (8, 16), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def with_trainer(model, folder, resume):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:2])
    loss = trainer.train(str(folder / "checkpoint-2") if resume else None).training_loss
    trainer.save_model(folder / "final")
    saved = load_file(next(folder.glob("final/*.safetensors")))
    return [loss, trainer.evaluate()["eval_loss"], saved], trainer.optimizer


def with_accelerate(model, folder, resume):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(DATA, batch_size=2))
    if resume:
        accelerator.load_state(folder)
    losses = []
    for batch in loader:
        with accelerator.accumulate(model):
            losses.append(loss := model(**batch).loss)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder)
    with torch.no_grad():
        return [losses, model.eval()(**batch).loss, load_file(folder / "model.safetensors")], optimizer


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def with_lightning(model, folder, resume):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1 + resume, gradient_clip_val=1.0, **quiet)
    task, loader, path = Task(model), DataLoader(DATA, batch_size=4), folder / "last.ckpt"
    trainer.fit(task, loader, loader, ckpt_path=path if resume else None)
    (optimizer,) = trainer.optimizers
    trainer.save_checkpoint(path)
    saved = torch.load(path, weights_only=True)
    return [
        trainer.validate(task, loader, verbose=False),
        saved["state_dict"],
        saved["optimizer_states"],
    ], optimizer


def with_lora(model):
    model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear", lora_dropout=0.1))


@pytest.mark.parametrize(
    ("loop", "adapt"),
    [(with_trainer, None), (with_trainer, with_lora), (with_accelerate, None), (with_lightning, None)],
)
def test_it_matches_the_plain_run(loop, adapt, tmp_path):
    def run(managed, resume):
        transformers.set_seed(1)
        model = Language("llama", num_hidden_layers=2, tie_word_embeddings=True).net
        manager = torchspill.manage(model, "192KiB") if managed else None
        model = adapt(model) if adapt else model
        results, optimizer = loop(model, tmp_path / str(managed), resume)
        if managed:
            assert_paged_within_budget(manager)
            moments = [state["exp_avg"] for state in optimizer.state.values()]
            assert moments and all(map(is_paged, (*model.parameters(), *moments)))
        return results, model.state_dict()

    for resume in (False, True):
        assert_same_bits(run(True, resume), run(False, resume))


def test_merging_an_adapter_into_a_model_with_tied_embeddings():
    def program(model):
        adapted = peft.get_peft_model(model.net, peft.LoraConfig(init_lora_weights=False))
        return adapted.merge_and_unload().config.tie_word_embeddings

    assert_matches(lambda: Language("llama", tie_word_embeddings=True), program)
