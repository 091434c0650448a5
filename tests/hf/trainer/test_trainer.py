"""With the real `Trainer`, alone and beside LoRA."""

import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.models import TOKENS, WORDS, outputs, tiny, tiny_tokenizer

SEQUENCES = torch.randint(4, WORDS + 3, (8, 12), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": ids, "labels": ids} for ids in SEQUENCES]
PROBE = [4, WORDS, WORDS + 1, WORDS + 2]
LORA = {"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}


def trainer_for(model, folder, *, groups=None, callbacks=None, **options):
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2} | options
    arguments = TrainingArguments(
        str(folder), per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True, **options
    )
    optimizer = None if groups is None else torch.optim.AdamW(snn.param_groups(model, groups))
    return Trainer(
        model,
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA,
        optimizers=(optimizer, None),
        callbacks=callbacks,
    )


def with_tokens(name, dtype=torch.float32):
    model = tiny(name).to(dtype)
    hf.add_tokens(model, tiny_tokenizer(), TOKENS)
    return model


def with_lora(name="phi", lora_first=False, dtype=torch.float32):
    torch.manual_seed(0)
    model, tokenizer = tiny(name).to(dtype), tiny_tokenizer()
    if lora_first:
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    hf.add_tokens(model, tokenizer, TOKENS)
    if not lora_first:
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
        snn.unfreeze(model, "new")
    return model, tokenizer


def test_each_region_has_its_rate(tmp_path):
    model = with_tokens("llama-untied")
    snn.train_only(model, "new", "rest")
    groups = {"new": {"lr": 1e-2, "weight_decay": 0}, "rest": {"lr": 1e-4, "weight_decay": 0}}
    before = snn.snapshot(model)
    trainer_for(model, tmp_path, groups=groups, max_steps=1, save_strategy="no").train()
    moved = before.moved()
    assert len(moved) == 4
    for address, change in moved.items():  # Adam's first step is as long as its rate
        assert change == pytest.approx(groups[address.split(":")[1]]["lr"], rel=1e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant, tmp_path):
    models = [with_tokens("llama"), with_tokens("llama")]
    renamed = hasattr(TrainingArguments, "activation_checkpointing")
    option = "activation_checkpointing" if renamed else "gradient_checkpointing"
    recomputed = {option: True, f"{option}_kwargs": {"use_reentrant": reentrant}}
    for model, options in zip(models, ({}, recomputed), strict=True):
        snn.train_only(model, "new")
        trainer_for(model, tmp_path, save_strategy="no", **options).train()
    assert_close(*(snn.leaf(model, "new") for model in models))
    assert not torch.equal(snn.leaf(models[0], "new"), snn.leaf(with_tokens("llama"), "new"))


@pytest.mark.parametrize("name", ["gpt2", "phi", "bert", "t5", "qwen-two-spare"])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)]
)
def test_a_resume_matches_an_unbroken_run(name, dtype, autocast, tmp_path):
    models = [with_tokens(name, dtype), with_tokens(name, dtype)]
    for model, resume in zip(models, (None, str(tmp_path / "checkpoint-2")), strict=True):
        snn.train_only(model, "new", "rest")
        groups = {"new": {"lr": 1e-2}, "rest": {"lr": 1e-3}}
        trainer_for(model, tmp_path, groups=groups, bf16=autocast).train(resume)
    assert_close(*map(snn.leaves, models), rtol=0, atol=0)


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("phi", torch.float32), ("llama", torch.bfloat16)])
def test_lora_resumes_from_a_checkpoint_that_was_moved(lora_first, name, dtype, tmp_path):
    unbroken, tokenizer = with_lora(name, lora_first, dtype)
    trainer_for(unbroken, tmp_path / "a", callbacks=[hf.RegionsCallback(tokenizer)]).train()
    moved = shutil.move(tmp_path / "a" / "checkpoint-2", tmp_path / "moved")
    resumed, _ = with_lora(name, lora_first, dtype)
    trainer_for(resumed, tmp_path / "b", callbacks=[hf.RegionsCallback()]).train(str(moved))
    assert_close(snn.leaves(resumed), snn.leaves(unbroken), rtol=0, atol=0)
    assert all(key.endswith(":new") for key in load_file(moved / "regions.safetensors"))


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize("name", ["phi", "llama"])
def test_a_lora_checkpoint_serves_and_merges(name, lora_first, tmp_path):
    model, tokenizer = with_lora(name, lora_first)
    untrained = outputs(model, PROBE)
    trainer_for(model, tmp_path, callbacks=[hf.RegionsCallback(tokenizer)]).train()
    expected = outputs(model.eval(), PROBE)
    assert not torch.allclose(expected, untrained, atol=1e-3)

    stock = tiny(name)
    hf.load_tokens(stock, tiny_tokenizer(), tmp_path / "checkpoint-4" / "regions.safetensors")
    served = peft.PeftModel.from_pretrained(stock, tmp_path / "checkpoint-4")
    assert_close(outputs(served, PROBE), expected)
    merged = model.merge_and_unload()
    assert merged.config.tie_word_embeddings == (name == "llama")
    merged.save_pretrained(tmp_path / "merged")
    assert_close(outputs(type(merged).from_pretrained(tmp_path / "merged"), PROBE), expected)


def test_lora_resumes_when_peft_saves_the_grown_tables_too(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    models = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
        hf.add_tokens(model, tiny_tokenizer(), TOKENS)
        models.append(peft.get_peft_model(model, peft.LoraConfig(**LORA)))
        snn.unfreeze(model, "new")
        with pytest.warns(UserWarning, match="save_embedding_layers"):
            trainer_for(models[-1], tmp_path, callbacks=[hf.RegionsCallback()]).train(resume)
    assert_close(*map(snn.leaves, models), rtol=0, atol=0)


def test_the_best_model_has_its_own_rows(tmp_path):
    class Keeper(TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            kept[state.global_step] = {a: p.detach().clone() for a, p in snn.leaves(model).items()}

    (model, _), kept = with_lora(), {}
    # Training lowers the loss, so the highest is at the first checkpoint.
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    callbacks = [hf.RegionsCallback(), Keeper()]
    trainer_for(model, tmp_path, callbacks=callbacks, eval_steps=2, **best).train()
    assert not torch.equal(kept[2]["lm_head.weight:new"], kept[4]["lm_head.weight:new"])
    assert_close(snn.leaves(model), kept[2], rtol=0, atol=0)


def test_a_trial_of_a_search_has_its_own_folder(tmp_path):
    for age, trial in enumerate(["run-1", "run-0"]):
        (tmp_path / trial / "checkpoint-2").mkdir(parents=True)
        os.utime(tmp_path / trial / "checkpoint-2", (0, 100 - age))
    trainer = trainer_for(with_lora()[0], tmp_path, callbacks=[hf.RegionsCallback()])
    state = TrainerState(global_step=2, is_hyper_param_search=True)
    trainer.callback_handler.on_save(trainer.args, state, trainer.control)
    assert [file.parts[-3] for file in tmp_path.rglob("*.safetensors")] == ["run-1"]


def test_a_trainer_that_would_drop_rows_is_refused(tmp_path):
    with pytest.raises(SliceError, match=r"only the PEFT adapter.*with_regions.*RegionsCallback"):
        trainer_for(with_lora()[0], tmp_path, max_steps=2).train()


def test_a_resume_that_cannot_restore_the_rows_raises(tmp_path):
    def resume(model):
        trainer_for(model, tmp_path, callbacks=[hf.RegionsCallback()]).train(True)

    model, _ = with_lora()
    hf.split_tokens(model, [7])
    snn.split(model, "*.fc1", {"frozen": snn.at[:2]})
    snn.freeze(model, "tokens", "frozen")
    trainer_for(model, tmp_path, callbacks=[hf.RegionsCallback()], max_steps=2).train()
    with pytest.raises(SliceError, match="Add it before making the Trainer"):
        resume(with_lora()[0])
    (tmp_path / "checkpoint-2" / "regions.safetensors").unlink()
    with pytest.raises(SliceError, match="cannot be restored"):
        resume(with_lora()[0])
