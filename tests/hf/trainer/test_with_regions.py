"""`with_regions` on transformers' own `Trainer`."""

import copy
import shutil

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.models import WORDS, outputs, tiny, tiny_tokenizer
from tests.hf.trainers import (
    PROBE,
    Changes,
    assert_all_moved,
    lora_config,
    padding_tokenizer,
    prepared,
    stock,
    trained,
    trainer_for,
)

SETUPS = pytest.mark.parametrize(
    ("regions", "name", "precision", "lora"),
    [
        ("new", "phi", "fp32", False),
        ("new", "llama", "bf16", True),
        ("chosen", "llama", "fp32", True),
        ("chosen", "llama", "bf16", False),
        ("cut", "llama", "bf16", False),
        ("new", "llama", "nf4", False),
        ("chosen", "llama", "nf4", False),
        ("new chosen", "llama", "nf4", True),
        ("new chosen", "qwen-two-spare", "bf16", True),
    ],
)


@SETUPS
def test_a_resume_matches_an_unbroken_run(regions, name, precision, lora, tmp_path):
    def run(folder, resume=None):
        model, tokenizer = prepared(regions, name, precision, tmp_path / "base", lora)
        before, groups = trained(model), {regions.split()[0]: {"lr": 3e-2}}
        options = {"bf16": precision != "fp32", "weight_decay": 0.1}
        trainer_for(model, tokenizer, folder, keywords={"groups": groups}, **options).train(resume)
        assert_all_moved(before, trained(model))
        return trained(model)

    unbroken = run(tmp_path / "a")
    moved = shutil.move(tmp_path / "a" / "checkpoint-2", tmp_path / "moved")
    assert_close(run(tmp_path / "b", str(moved)), unbroken, rtol=0, atol=0)


@SETUPS
def test_a_saved_folder_holds_what_trains_and_loads(regions, name, precision, lora, tmp_path):
    model, tokenizer = prepared(regions, name, precision, tmp_path / "base", lora)
    trainer = trainer_for(model, tokenizer, tmp_path, max_steps=2)
    trainer.train()
    trainer.save_model(str(tmp_path / "final"))
    count = sum(values.numel() for values in trained(model).values())
    for folder in (tmp_path / "final", tmp_path / "checkpoint-2"):
        tensors = [t for file in folder.glob("*.safetensors") for t in load_file(file).values()]
        assert sum(t.numel() for t in tensors if t.is_floating_point()) == count
        served, words = stock(name, precision, tmp_path / "base"), tiny_tokenizer()
        if "new" in regions:
            assert hf.load_tokens(served, words, folder) == [WORDS, WORDS + 1, WORDS + 2]
            assert words.get_vocab() == tokenizer.get_vocab()
        else:
            snn.load_regions(served, folder)
        served = peft.PeftModel.from_pretrained(served, folder) if lora else served
        assert torch.equal(outputs(served.eval(), PROBE), outputs(model.eval(), PROBE))


@pytest.mark.parametrize("lora", [False, True])
def test_the_best_model_is_exact(lora, tmp_path):
    class Keeper(tf.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            kept[state.global_step] = trained(model)

    (model, tokenizer), kept = prepared("new chosen", precision="bf16", lora=lora), {}
    # Training lowers the loss, so the highest is at the first checkpoint.
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    keywords = {"callbacks": [Keeper()]}
    trainer_for(model, tokenizer, tmp_path, keywords=keywords, eval_steps=2, **best).train()
    assert_all_moved(kept[2], kept[4])
    assert_close(trained(model), kept[2], rtol=0, atol=0)


def test_an_adapter_that_transformers_added_resumes(tmp_path):
    results = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        model, tokenizer = prepared("new")
        torch.manual_seed(0)
        model.add_adapter(lora_config())
        snn.unfreeze(model, "new")
        trainer_for(model, tokenizer, tmp_path).train(resume)
        results.append(trained(model))
    assert len(results[0]) == 3
    assert_close(*results, rtol=0, atol=0)


def test_a_stock_checkpoint_resumes(tmp_path):
    unbroken, resumed = prepared("new", "gpt2"), prepared("new", "gpt2")
    trainer_for(*unbroken, tmp_path, tf.Trainer).train()
    trainer_for(*resumed, tmp_path / "b").train(str(tmp_path / "checkpoint-2"))
    assert_close(trained(resumed[0]), trained(unbroken[0]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "resumed", "message"),
    [
        (("new", True), ("new", False), "the model has none"),
        (("new", False), ("new", True), "has no PEFT adapter"),
        (("new", False), ("new chosen", False), "chosen: it trains.*never had it"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(saved, resumed, message, tmp_path):
    trainer_for(*prepared(saved[0], lora=saved[1]), tmp_path, max_steps=2).train()
    model, tokenizer = prepared(resumed[0], lora=resumed[1])
    before = trained(model)
    with pytest.raises(SliceError, match=message):
        trainer_for(model, tokenizer, tmp_path).train(True)
    assert_close(trained(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused", "sgd", "adagrad"])
def test_groups_apply_to_the_optimizer_that_is_named(optim, tmp_path):
    """The truth is an optimizer made by hand, under the stock `Trainer`."""
    models = [prepared("new chosen", "phi") for _ in range(2)]
    for model, _ in models:
        snn.unfreeze(model, "*norm*")
    groups = {"new": {"lr": 0.05}, "*.q_proj:chosen": {"weight_decay": 0.5}}
    options = {"optim": optim, "weight_decay": 0.1, "save_strategy": "no"}
    trainer = trainer_for(*models[0], tmp_path, keywords={"groups": groups}, **options)
    trainer.train()
    assert trainer.state.log_history[0]["learning_rate"] == 1e-2

    by_hand = {
        "*.weight:new": {"lr": 0.05},
        "*.bias:new": {"lr": 0.05, "weight_decay": 0},
        "*.q_proj:chosen": {"weight_decay": 0.5},
        "*norm*": {"weight_decay": 0},
    }
    cls, keywords = tf.Trainer.get_optimizer_cls_and_kwargs(trainer.args)
    optimizer = cls(snn.param_groups(models[1][0], by_hand), weight_decay=0.1, **keywords)
    keywords = {"optimizers": (optimizer, None)}
    trainer_for(*models[1], tmp_path, tf.Trainer, keywords=keywords, **options).train()
    assert_close(*(trained(model) for model, _ in models))


def test_decay_goes_by_the_weight_and_not_by_the_region_s_name(tmp_path):
    model, tokenizer = prepared("new", "phi")
    snn.split(model, "*.fc1", {"debias": at[:2]})
    snn.split(model, "*.final_layernorm.weight", {"part": at[:2]})
    snn.unfreeze(model, "debias", "part")
    optimizer = trainer_for(model, tokenizer, tmp_path, weight_decay=0.1).create_optimizer()
    decay = {id(p): g["weight_decay"] for g in optimizer.param_groups for p in g["params"]}
    assert {a for a, p in snn.leaves(model).items() if decay.get(id(p))} == {
        "model.embed_tokens.weight:new",
        "lm_head.weight:new",
        "model.layers.0.mlp.fc1.weight:debias",
    }


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"groups": {"nwe": {"lr": 1}}}, "Did you mean 'new'"),
        ({"groups": {"new": {"learning_rate": 1}}}, "Write 'lr'"),
        ({"groups": [{"lr": 1}]}, "must map selectors"),
        ({"groups": {"new": {"lr": 1}, "lm_head": {"lr": 2}}}, "claimed by both"),
    ],
)
def test_bad_groups_are_refused_when_the_trainer_is_made(keywords, message, tmp_path):
    with pytest.raises(SliceError, match=message):
        trainer_for(*prepared("new"), tmp_path, keywords=keywords)


def test_groups_that_would_be_ignored_are_refused(tmp_path):
    model, tokenizer = prepared("new")
    keywords = {"groups": {"new": {"lr": 1}}}
    with pytest.raises(SliceError, match="'lomo' does not step"):
        trainer_for(model, tokenizer, tmp_path, keywords=keywords, optim="lomo")
    keywords["optimizers"] = (torch.optim.SGD(model.parameters()), None)
    with pytest.raises(SliceError, match="optimizers="):
        trainer_for(model, tokenizer, tmp_path, keywords=keywords)


@pytest.mark.parametrize("wrapped_by", ["get_peft_model", "k-bit preparation"])
def test_regions_that_only_peft_froze_train(wrapped_by, tmp_path):
    model, tokenizer = prepared("new chosen")
    snn.freeze(model, "chosen")
    before, frozen = trained(model), copy.deepcopy(snn.leaves(model, "chosen"))
    if wrapped_by == "k-bit preparation":
        model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(copy.deepcopy(model), lora_config())
    trainer_for(model, tokenizer, tmp_path, max_steps=1, save_strategy="no").train()
    assert_all_moved(before, trained(model))
    assert_close(snn.leaves(model, "chosen"), frozen, rtol=0, atol=0)


@pytest.mark.parametrize("thing", [int, "Trainer", tf.TrainingArguments])
def test_only_a_trainer_s_class_is_taken(thing):
    with pytest.raises(SliceError, match="takes Trainer or a subclass"):
        hf.with_regions(thing)


def test_a_subclass_keeps_its_overrides_and_the_stock_class_is_untouched(tmp_path):
    class Own(tf.Trainer):
        def create_optimizer(self, *args):
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5)
            return self.optimizer

        def save_model(self, output_dir=None, _internal_call=False):
            saved.append(output_dir)
            super().save_model(output_dir, _internal_call)

    before, saved = dict(vars(tf.Trainer)), []
    cls = hf.with_regions(Own)
    assert issubclass(cls, Own) and hf.with_regions(cls) is cls is hf.with_regions(Own)
    keywords = {"groups": {"new": {"lr": 0.25}}}
    trainer = trainer_for(*prepared("new"), tmp_path, cls, keywords=keywords, max_steps=2)
    trainer.train()
    assert [group["initial_lr"] for group in trainer.optimizer.param_groups] == [0.5, 0.25]
    assert saved == [str(tmp_path / "checkpoint-2")]
    assert not (tmp_path / "checkpoint-2" / "model.safetensors").exists()
    assert dict(vars(tf.Trainer)) == before


def test_a_model_without_regions_trains_and_saves_as_under_the_stock_class(tmp_path):
    folders = [tmp_path / "ours", tmp_path / "stock"]
    for folder, cls in zip(folders, (None, tf.Trainer), strict=True):
        model = tiny("llama")
        model.model.norm.requires_grad_(False)
        keywords = {"callbacks": [Changes({1: lambda model, _: model.requires_grad_(True)})]}
        trainer_for(model, padding_tokenizer(), folder, cls, keywords=keywords, max_steps=2).train()
    ours, theirs = (folder / "checkpoint-2" for folder in folders)
    assert sorted(f.name for f in ours.iterdir()) == sorted(f.name for f in theirs.iterdir())
    assert_close(*(load_file(f / "model.safetensors") for f in (ours, theirs)), rtol=0, atol=0)


def test_a_folder_without_regions_is_refused(tmp_path):
    with pytest.raises(SliceError, match=r"folder.*regions\.safetensors"):
        snn.load_regions(tiny("llama"), tmp_path)
