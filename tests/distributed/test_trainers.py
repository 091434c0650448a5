"""`Trainer` and TRL on two processes, through accelerate."""

import json

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
import trl
from datasets import Dataset
from safetensors.torch import load_file
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.distributed.trainers import launched, spread
from tests.hf.models import WORDS, outputs, tiny_tokenizer
from tests.hf.trainer.test_mid_run import run_schedule
from tests.hf.trainer.test_trl import PAIRS
from tests.hf.trainers import (
    PROBE,
    SHORT,
    assert_all_moved,
    logged,
    prepared,
    stock,
    trained,
    trainer_for,
)

IDS = [*PROBE, WORDS, WORDS + 2]


@launched()
def train_resume_and_save(engine, name, precision, lora, unit, folder):
    results, regions = [], "new chosen" if unit else "new cut"
    for resume in (None, str(folder / "checkpoint-2")):
        model, tokenizer = prepared(regions, name, precision, folder / "base", lora, unit)
        before, cls = trained(model), hf.with_regions(spread(tf.Trainer, engine))
        # Training lowers the loss, so the highest is at the first checkpoint.
        options = {"load_best_model_at_end": bool(resume), "greater_is_better": True}
        options |= {"metric_for_best_model": "loss", "eval_strategy": "steps", "eval_steps": 2}
        options |= {"keywords": {"groups": {"new": {"lr": 0.03}}}, "bf16": precision == "bf16"}
        output = folder / "resumed" if resume else folder
        trainer = trainer_for(model, tokenizer, output, cls, **options)
        trainer.train(resume)
        assert_all_moved(before, trained(model))
        results.append(trained(model))
        trainer.save_model(str(output / "final"))
        dist.barrier()
    assert_all_moved(*results)
    if dist.get_rank() == 0:
        torch.save(results[0], folder / "trained.pt")


@pytest.mark.parametrize(
    ("engine", "name", "precision", "lora", "unit"),
    [
        ("ddp", "llama", "bf16", True, "elements"),
        ("ddp", "llama", "nf4", False, "outputs"),
        ("fsdp2", "llama", "bf16", True, "inputs"),
        ("fsdp2", "llama", "fp32", False, "elements"),
        ("fsdp2-sharded", "llama", "fp32", False, None),
        ("fsdp2-sharded", "phi", "bf16", False, "outputs"),
    ],
)
def test_with_regions_resumes_and_exports(
    on_two_ranks, engine, name, precision, lora, unit, tmp_path
):
    model = stock(name, precision, tmp_path / "base")
    on_two_ranks(train_resume_and_save, engine, name, precision, lora, unit, tmp_path)
    whole = [f for f in tmp_path.rglob("*") if f.name.startswith(("model.", "pytorch_model"))]
    assert whole == [tmp_path / "base" / "model.safetensors"]
    resumed = tmp_path / "resumed"
    for file in ["regions.safetensors", *["adapter_model.safetensors"] * lora]:
        for ours, theirs in (("checkpoint-4", "checkpoint-4"), ("final", "checkpoint-2")):
            saved = load_file(resumed / ours / file), load_file(tmp_path / theirs / file)
            assert_close(*saved, rtol=0, atol=0)

    described = json.loads((tmp_path / "final" / "slicenn.json").read_text())
    assert described["base"]["class_name"] == type(model).__name__  # and not FSDP2's subclass
    hf.load_tokens(model, tiny_tokenizer(), tmp_path / "final")
    if lora:
        model = peft.PeftModel.from_pretrained(model, tmp_path / "final")
    expected = torch.load(tmp_path / "trained.pt")
    assert_close({a: snn.leaves(model)[a] for a in expected}, expected, rtol=0, atol=0)
    logits = outputs(model.eval(), IDS)
    snn.merge(model, requantize=False if precision == "nf4" else None)
    (model.merge_and_unload() if lora else model).save_pretrained(tmp_path / "exported")
    plain = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "exported", dtype=logits.dtype)
    assert_close(outputs(plain, IDS), logits, rtol=0, atol=1e-5 if precision == "fp32" else 0.02)


@launched()
def stock_trainer(engine, format, lora, folder):
    results = []
    for resume in (None, str(folder / "checkpoint-2")):
        model, tokenizer = prepared("new chosen", precision="bf16", lora=lora)
        snn.set_state_dict_format(model, format)
        keywords = {"callbacks": [hf.RegionsCallback(tokenizer)] if lora else []}
        trainer = trainer_for(
            model, tokenizer, folder, spread(tf.Trainer, engine), keywords=keywords
        )
        trainer.train(resume)
        results.append(trained(model))
    assert_close(*results, rtol=0, atol=0)
    if engine != "fsdp2-sharded" and not lora:
        trainer.save_model(str(folder / "final"))
        dist.barrier()
        plain, report = tf.LlamaForCausalLM.from_pretrained(
            folder / "final", dtype=torch.bfloat16, output_loading_info=True
        )
        assert not any(report.values())
        rows = results[0]["model.embed_tokens.weight:new"]
        assert torch.equal(plain.lm_head.weight[WORDS:], rows.bfloat16())
        alone = prepared("new chosen", precision="bf16")[0]
        for address, leaf in snn.leaves(alone, "new", "chosen").items():
            leaf.data.copy_(results[0][address])
        snn.merge(alone)
        assert_close(plain.state_dict(), alone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("engine", "format", "lora"),
    [
        ("ddp", "dense", False),
        ("fsdp2", "dense", False),
        ("fsdp2", "regions", False),
        ("fsdp2", "dense", True),
        ("fsdp2-sharded", "dense", False),
    ],
)
def test_the_stock_trainer_resumes_and_exports(on_two_ranks, engine, format, lora, tmp_path):
    on_two_ranks(stock_trainer, engine, format, lora, tmp_path)


@launched()
def preferences(folder):
    def run(engine, reference=None, resume=None):
        model, tokenizer = prepared("new chosen")
        cls = hf.with_regions(spread(trl.DPOTrainer, engine))
        options = SHORT | {"per_device_train_batch_size": 2, "bf16": False}
        arguments = trl.DPOConfig(str(folder / engine), **options)
        data = Dataset.from_list(PAIRS)
        trainer = cls(model, reference, arguments, train_dataset=data, processing_class=tokenizer)
        trainer.train(resume)
        return logged(trainer), trained(model)

    explicit = run("ddp", prepared("new chosen")[0])
    assert_close(run("ddp"), explicit, rtol=0, atol=0)
    sharded = run("fsdp2")
    assert_close(sharded, explicit, rtol=0, atol=1e-4)
    assert_close(run("fsdp2", resume=str(folder / "fsdp2/checkpoint-2")), sharded, rtol=0, atol=0)


def test_the_implied_reference_gives_the_losses_of_a_copy(on_two_ranks, tmp_path):
    on_two_ranks(preferences, tmp_path)


@launched()
def changing(engine, name, folder):
    def run(resume=None):
        cls = hf.with_regions(spread(tf.Trainer, engine))
        trainer = run_schedule(name, folder / engine, resume, cls=cls)
        return logged(trainer), trained(trainer.model)

    unbroken = run()
    assert_close(run(folder / engine / "checkpoint-2"), unbroken, rtol=0, atol=0)
    assert_close(unbroken, torch.load(folder / "alone.pt"), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("engine", "name"), [("ddp", "moved"), ("ddp", "unfrozen"), ("fsdp2", "unfrozen")]
)
def test_regions_change_in_mid_run_as_on_one_process(on_two_ranks, engine, name, tmp_path):
    alone = run_schedule(name, tmp_path / "alone", per_device_train_batch_size=4)
    torch.save((logged(alone), trained(alone.model)), tmp_path / "alone.pt")
    on_two_ranks(changing, engine, name, tmp_path)


@launched()
def fsdp1(folder):
    model, tokenizer = prepared("new chosen")
    before = trained(model)
    with pytest.raises(SliceError, match=r"FSDP1.*Use FSDP2"):
        trainer_for(model, tokenizer, folder, hf.with_regions(spread(tf.Trainer, "fsdp1")))
    assert_close(trained(model), before, rtol=0, atol=0)

    trainer = trainer_for(model, tokenizer, folder, spread(tf.Trainer, "fsdp1"))
    with pytest.warns(UserWarning, match="FSDP1"), pytest.raises(SliceError, match="Use FSDP2"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_fsdp1_is_refused_before_the_first_step(on_two_ranks, tmp_path):
    on_two_ranks(fsdp1, tmp_path)
