"""Under `with_regions`, callbacks that freeze, unfreeze, move and add regions."""

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.models import WORDS, outputs, tiny
from tests.hf.trainers import (
    PROBE,
    Changes,
    assert_all_moved,
    logged,
    moving,
    padding_tokenizer,
    prepared,
    trainer_for,
)

BANDS = {f"band{i}": at[4 * i : 4 * i + 4] for i in range(4)}


def only(*selectors):
    return lambda model, _: snn.train_only(model, *selectors)


def values(model):
    return {address: leaf.detach().clone() for address, leaf in snn.leaves(model).items()}


def banded():
    model = tiny("phi")
    snn.split(model, "*.fc1", BANDS)
    snn.train_only(model, "band0")
    return model, padding_tokenizer()


@pytest.mark.parametrize("event", ["on_step_begin", "on_step_end"])
@pytest.mark.parametrize("optim", ["adamw_torch", "adagrad"])
def test_bands_that_take_turns_train_as_in_an_optimizer_that_always_had_them(
    event, optim, tmp_path
):
    def run(start, cls=None, resume=None, **keywords):
        turns = {step: only(f"band{step % 4}") for step in range(1, 6)}
        keywords["callbacks"] = [Changes(turns, event)]
        options = {"optim": optim, "max_steps": 6, "save_steps": 3, "weight_decay": 0.1}
        trainer = trainer_for(*start, tmp_path / str(not cls), cls, keywords=keywords, **options)
        trainer.train(resume)
        return values(trainer.model)

    groups = {"band2": {"lr": 0.05}}
    unbroken = run(banded(), groups=groups)
    assert_all_moved(snn.leaves(banded()[0], *BANDS), unbroken)
    resumed = run(banded(), resume=str(tmp_path / "True/checkpoint-3"), groups=groups)
    assert_close(resumed, unbroken, rtol=0, atol=0)

    start = banded()
    by_hand = {"*.weight:band2": {"lr": 0.05}, "*.bias:band2": {"lr": 0.05, "weight_decay": 0}}
    by_hand["*.bias:band[013]"] = {"weight_decay": 0}
    cls = torch.optim.AdamW if optim == "adamw_torch" else torch.optim.Adagrad
    optimizer = cls(snn.param_groups(start[0], by_hand), lr=1e-2, weight_decay=0.1)
    assert_close(unbroken, run(start, tf.Trainer, optimizers=(optimizer, None)))


def adding_tokens(model, _):
    hf.add_tokens(model, model.words, ["<d>"], name="later", init=torch.ones(1, 16))


def choosing(model, _):
    snn.choose(model, share=1 / 8, by="random", seed=3)
    snn.train_only(model, "chosen")


def merging(model, _):
    snn.merge(model)
    snn.train_only(model, "model.norm")


def cutting(model, _):
    snn.split(model, "*.up_proj", {"part": at[:3]})
    snn.unfreeze(model, "part")


# The regions at the start, and what happens after so many steps. There is a checkpoint after two.
SCHEDULES = {
    "moved": ("new chosen", {1: moving(1), 2: moving(2), 3: moving(3)}),
    "moved without the optimizer": ("chosen", {1: moving(1, False), 3: moving(3, False)}),
    "moved late": ("chosen", {3: moving(1)}),
    "added": ("new", {1: cutting, 3: adding_tokens}),
    "tokens added": ("new", {1: adding_tokens, 3: cutting}),
    "all merged": ("new chosen", {1: merging}),
    "unfrozen": ("new", {1: only("model.norm"), 3: only("new", "rest", "*.q_proj")}),
    "the first made": (None, {1: choosing}),
}


def run_schedule(name, folder, resume=None, own_optimizer=False, callbacks=(), **options):
    regions, changes = SCHEDULES[name]
    model, tokenizer = prepared(regions) if regions else (tiny("llama"), padding_tokenizer())
    model.words, keywords = tokenizer, {"callbacks": [Changes(changes), *callbacks]}
    keywords["compute_metrics"] = lambda _: {"score": -trainer.state.global_step}
    if own_optimizer:
        keywords["optimizers"] = (torch.optim.AdamW(model.named_parameters(), lr=1e-2), None)
    trainer = trainer_for(model, tokenizer, folder, keywords=keywords, **options)
    trainer.train(resume and str(resume))
    return trainer


@pytest.mark.parametrize(
    ("name", "own_optimizer"),
    [*((name, False) for name in SCHEDULES), ("moved", True), ("added", True)],
)
def test_a_resume_matches_an_unbroken_run(name, own_optimizer, tmp_path):
    class Moves(tf.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            self.before = values(model)

        def on_optimizer_step(self, *args, model, **kwargs):
            training = {a: self.before[a] for a, p in snn.leaves(model).items() if p.requires_grad}
            assert_all_moved(training, values(model))

    unbroken = run_schedule(name, tmp_path, None, own_optimizer, [Moves()])
    resumed = run_schedule(name, tmp_path / "b", tmp_path / "checkpoint-2", own_optimizer)
    assert logged(resumed) == logged(unbroken)
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    assert (
        dict(resumed.model.named_parameters()).keys()
        == dict(unbroken.model.named_parameters()).keys()
    )
    assert resumed.processing_class.get_vocab() == unbroken.processing_class.get_vocab()
    assert resumed.model.config.vocab_size == unbroken.model.config.vocab_size
    assert not list(tmp_path.rglob("model.safetensors"))


@pytest.mark.parametrize("name", ["moved", "moved late", "added", "unfrozen"])
def test_the_best_model_is_exact_whatever_changed_later(name, tmp_path):
    class Keeper(tf.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            kept[state.global_step] = outputs(model, PROBE)

    kept = {}
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    options |= {"metric_for_best_model": "score", "max_steps": 5}
    unbroken = run_schedule(name, tmp_path, callbacks=[Keeper()], **options)
    assert not torch.allclose(kept[2][:, :WORDS], kept[4][:, :WORDS])
    resumed = run_schedule(name, tmp_path / "b", tmp_path / "checkpoint-4", **options)
    for trainer in (unbroken, resumed):
        assert_close(outputs(trainer.model, PROBE)[:, : kept[2].shape[1]], kept[2])


def test_what_a_given_optimizer_was_made_without_stays_out(tmp_path):
    model, tokenizer = prepared("new")
    snn.unfreeze(model, "model.norm")
    optimizer = torch.optim.SGD(snn.leaves(model, "new").values(), 1)
    keywords = {"optimizers": (optimizer, None), "callbacks": [Changes({1: cutting})]}
    trainer_for(model, tokenizer, tmp_path, keywords=keywords, save_strategy="no").train()
    assert {*optimizer.param_groups[0]["params"]} == {*snn.leaves(model, "new", "part").values()}


def test_a_damaged_record_of_what_trains_is_refused(tmp_path):
    trainer_for(*prepared("new"), tmp_path, max_steps=2).train()
    (tmp_path / "checkpoint-2" / "trainable.json").write_text("[")
    with pytest.raises(SliceError, match=r"trainable\.json: it is damaged"):
        trainer_for(*prepared("new"), tmp_path).train(True)
