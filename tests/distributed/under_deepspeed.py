"""The real DeepSpeed on two processes, against one process without it.

`make deepspeed` runs this file. Its name keeps it out of `make test`, which has no DeepSpeed.
"""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from accelerate import DistributedType, PartialState
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.distributed.trainers import launched, spread
from tests.hf.models import WORDS, loss_on, outputs
from tests.hf.trainer.test_trl import make
from tests.hf.trainers import (
    PROBE,
    Changes,
    assert_all_moved,
    logged,
    padding_tokenizer,
    prepared,
    stock,
    trained,
    trainer_for,
)

IDS = [*PROBE, WORDS, WORDS + 2]
REGIONS, ADAPTER = "regions.safetensors", "adapter_model.safetensors"


@contextlib.contextmanager
def with_deepspeed():
    import deepspeed

    # Its collectives over shared memory would have to be compiled, and gloo has its own.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # transformers takes bf16 for a GPU's, unless it is told to use the CPU and so not DeepSpeed.
    bf16 = mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True)
    # And accelerate looks for other processes only on GPUs, in that case.
    found = ("gloo", DistributedType.MULTI_CPU)
    with launched(), bf16, mock.patch.object(PartialState, "_prepare_backend", return_value=found):
        deepspeed.init_distributed("gloo")
        try:
            yield
        finally:
            unset_hf_deepspeed_config()


def options_for(stage, **config):
    """A trainer's options. This also starts accelerate and transformers afresh."""
    spread(tf.Trainer, "ddp")
    unset_hf_deepspeed_config()
    automatic = [
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ]
    config |= dict.fromkeys(automatic, "auto") | {"bf16": {"enabled": "auto"}}
    # By default, stage 3 would keep parameters this small whole.
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config["zero_optimization"] |= {"reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4}
    return {"deepspeed": config, "use_cpu": False, "dataloader_pin_memory": False}


def start(setup, folder):
    """A model with regions that train, a frozen one, and a whole parameter that trains."""
    regions, name, precision, lora = setup
    model, tokenizer = prepared(regions, name, precision, folder / "base", lora)
    snn.split(model, "*.input_layernorm.weight", {"still": at[:3]}, dtype=torch.float32)
    snn.leaf(model, "still").data.add_(1e-3)
    snn.freeze(model, "still")
    if not lora:
        snn.unfreeze(model, "*.post_attention_layernorm")
    return model, tokenizer


def train(model, tokenizer, setup, folder, resume=None, **options):
    options |= {"bf16": setup[2] == "bf16", "weight_decay": 0.1}
    options["keywords"] = {"groups": {"new": {"lr": 0.03}}}
    trainer = trainer_for(model, tokenizer, folder, **options)
    trainer.train(resume)
    trainer.save_model(str(folder / "final"))
    return trainer


@with_deepspeed()
def train_and_resume(stage, partitioned, setup, folder):
    for output, resume in (("a", None), ("b", str(folder / "a" / "checkpoint-2"))):
        options = options_for(stage)
        if partitioned:  # while these arguments live, `from_pretrained` runs under `zero.Init`
            arguments = tf.TrainingArguments(str(folder), bf16=setup[2] == "bf16", **options)
        model, tokenizer = start(setup, folder)
        if partitioned:
            assert arguments.deepspeed and not snn.leaf(model, "*.embed_tokens:rest").numel()
        # Training lowers the loss, so the highest is at the first checkpoint.
        options |= {"load_best_model_at_end": bool(resume), "greater_is_better": True}
        options |= {"metric_for_best_model": "loss", "eval_strategy": "steps", "eval_steps": 2}
        trainer = train(model, tokenizer, setup, folder / output, resume, **options)
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        assert trainer.accelerator.num_processes == 2
        dist.barrier()


@pytest.mark.parametrize(
    ("stage", "partitioned", "setup"),
    [
        (1, False, ("new chosen", "llama", "fp32", False)),
        (1, False, ("new cut", "llama", "bf16", True)),
        (2, False, ("new cut", "qwen-two-spare", "fp32", True)),
        (2, False, ("new chosen", "llama", "bf16", False)),
        (3, False, ("new chosen", "llama", "fp32", False)),
        (3, False, ("new cut", "llama-untied", "bf16", True)),
        (3, True, ("new chosen", "llama", "fp32", True)),
        (3, True, ("new cut", "qwen-two-spare", "fp32", False)),
        (3, True, ("new chosen", "llama", "bf16", False)),
    ],
    ids=str,
)
def test_a_run_resumes_and_saves_as_on_one_process(
    on_two_ranks, stage, partitioned, setup, tmp_path
):
    model, tokenizer = start(setup, tmp_path)
    before = trained(model)
    train(model, tokenizer, setup, tmp_path / "alone", per_device_train_batch_size=4)
    on_two_ranks(train_and_resume, stage, partitioned, setup, tmp_path)
    final, alone, is_exact = (
        tmp_path / "a" / "final",
        tmp_path / "alone" / "final",
        setup[2] == "fp32",
    )

    assert sorted(f.name for f in final.iterdir()) == sorted(f.name for f in alone.iterdir())
    for file in [REGIONS, *[ADAPTER] * setup[3]]:
        ours, theirs = load_file(final / file), load_file(alone / file)
        if is_exact:
            assert_close(ours, theirs, rtol=0, atol=1e-4)
        else:  # Adam turns the rounding of a gradient near zero into a whole step
            assert ours.keys() == theirs.keys()
            assert max((ours[k].float() - theirs[k].float()).abs().mean() for k in ours) < 3e-3
        for resumed, unbroken in (("checkpoint-4", "checkpoint-4"), ("final", "checkpoint-2")):
            saved = (tmp_path / "b" / resumed / file, tmp_path / "a" / unbroken / file)
            assert_close(*map(load_file, saved), rtol=0, atol=0)

    loaded = hf.load(final)[0]
    assert_all_moved(before, trained(loaded))
    assert_close(snn.leaf(loaded, "still"), snn.leaf(model, "still"), rtol=0, atol=0)
    rows = snn.leaf(loaded, "*.embed_tokens:new")
    assert not torch.equal(rows, rows.bfloat16().float())
    tolerance = 1e-3 if is_exact else 0.03
    assert_close(outputs(loaded, IDS).float(), outputs(model.eval(), IDS), rtol=0, atol=tolerance)
    for file in tmp_path.glob("a/checkpoint-2/*/*model_states.pt"):
        state = torch.load(file, weights_only=False)
        assert not state["module"] and not state["frozen_param_fragments"]


@with_deepspeed()
def under_trl(kind, stage, folder):
    model, tokenizer = prepared("new chosen", folder=folder / "base")
    keywords = {"ref_model": copy.deepcopy(model)} if (kind, stage) == ("DPO", 3) else {}
    trainer = make(kind, model, tokenizer, folder, keywords=keywords, **options_for(stage))
    trainer.train()
    if dist.get_rank() == 0:
        torch.save(logged(trainer), folder / "losses.pt")


@pytest.mark.parametrize(("kind", "stage"), [("SFT", 2), ("SFT", 3), ("DPO", 2), ("DPO", 3)])
def test_trl_trains_as_on_one_process(on_two_ranks, kind, stage, tmp_path):
    alone, start = tmp_path / "alone", prepared("new chosen", folder=tmp_path / "base")
    trainer = make(kind, *start, alone, per_device_train_batch_size=4)
    trainer.train()
    on_two_ranks(under_trl, kind, stage, tmp_path)
    assert torch.load(tmp_path / "losses.pt") == pytest.approx(logged(trainer), abs=1e-3)
    saved = (load_file(folder / "checkpoint-4" / REGIONS) for folder in (tmp_path, alone))
    assert_close(*saved, rtol=0, atol=1e-3)


@with_deepspeed()
def under_the_stock_trainer(stage, precision, folder):
    results = []
    for resume in (None, str(folder / "checkpoint-2")):
        options = options_for(stage) | {"bf16": precision == "bf16"}
        model, tokenizer = prepared("new chosen", precision=precision)
        before = trained(model)
        trainer_for(model, tokenizer, folder, tf.Trainer, **options).train(resume)
        assert_all_moved(before, trained(model))
        results.append(trained(model))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("stage", "precision"), [(1, "fp32"), (2, "bf16")])
def test_the_stock_trainer_resumes_below_stage_3(on_two_ranks, stage, precision, tmp_path):
    on_two_ranks(under_the_stock_trainer, stage, precision, tmp_path)


@with_deepspeed()
def in_a_loop(file):
    import deepspeed

    model, _ = prepared("new chosen")
    snn.set_state_dict_format(model, "regions")
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = options_for(3)["deepspeed"]["zero_optimization"]
    optimizer = torch.optim.AdamW(snn.leaves(model, "new", "chosen").values(), lr=1e-2)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss)
    engine.step()
    engine.save_checkpoint(file.parent)
    snn.save_regions(model, file)


def test_a_loop_under_stage_3_saves_its_regions(on_two_ranks, tmp_path):
    on_two_ranks(in_a_loop, tmp_path / "file")
    model, loaded = prepared("new chosen")[0], prepared("new chosen")[0]
    optimizer = torch.optim.AdamW(snn.leaves(model, "new", "chosen").values(), lr=1e-2)
    loss_on(model, IDS).backward()
    optimizer.step()
    snn.load_regions(loaded, tmp_path / "file")
    assert_close(trained(loaded), trained(model), rtol=0, atol=1e-4)


@with_deepspeed()
def refusals(folder):
    keywords = {"callbacks": [Changes({1: lambda model, _: snn.freeze(model, "new")})]}
    trainer = trainer_for(*prepared("new chosen"), folder, keywords=keywords, **options_for(2))
    with pytest.raises(SliceError, match="DeepSpeed fixes what trains"):
        trainer.train()

    options, keywords = options_for(2, optimizer={"type": "Adam"}), {"groups": {"new": {"lr": 1}}}
    with pytest.raises(SliceError, match="DeepSpeed's config gives another"):
        trainer_for(*prepared("new"), folder, keywords=keywords, **options)

    options = options_for(3)
    with pytest.raises(SliceError, match="cannot be its own reference"):
        make("DPO", *prepared("new"), folder, **options)

    options = options_for(3)
    trainer = trainer_for(*prepared("new"), folder, tf.Trainer, **options)
    with pytest.warns(UserWarning, match="ZeRO-3"), pytest.raises(SliceError, match="with_regions"):
        trainer.train()
    with pytest.raises(SliceError, match="ZeRO-3 keeps only a flat piece"):
        trainer.model.state_dict()
    with pytest.raises(SliceError, match="engine has taken it"):
        snn.split(trainer.model, "*.q_proj", {"late": at[:2]})


def test_what_deepspeed_cannot_follow_is_refused(on_two_ranks, tmp_path):
    on_two_ranks(refusals, tmp_path)


@with_deepspeed()
def files_after_zero_init(folder):
    arguments = tf.TrainingArguments(str(folder), **options_for(3))
    model, tokenizer = stock("llama", folder=folder / "base"), padding_tokenizer()
    assert arguments.deepspeed and not model.lm_head.weight.numel()
    hf.load_tokens(model, tokenizer, folder / "given")
    hf.add_tokens(model, tokenizer, ["w5 w6"], name="more", init="pieces")
    snn.merge(model, "*.q_proj")
    with pytest.raises(SliceError, match="no gradient to choose by"):
        snn.choose(model, "*.q_proj", share=0.1, by="gradient", batches=[IDS], loss=outputs)
    snn.choose(model, "*.q_proj", share=1 / 8, by="magnitude")
    assert not snn.leaf(model, "*.q_proj:rest").numel()
    hf.save(model, tokenizer, folder / "saved")


def test_the_verbs_give_the_same_after_zero_init(on_two_ranks, tmp_path):
    model, tokenizer = prepared("new chosen", folder=tmp_path / "base")
    snn.leaf(model, "*.q_proj:chosen").data.add_(1)
    hf.save(model, tokenizer, tmp_path / "given")
    on_two_ranks(files_after_zero_init, tmp_path)
    hf.add_tokens(model, tokenizer, ["w5 w6"], name="more", init="pieces")
    snn.merge(model, "*.q_proj")
    snn.choose(model, "*.q_proj", share=1 / 8, by="magnitude")
    hf.save(model, tokenizer, tmp_path / "alone")
    assert_close(*(load_file(tmp_path / name / REGIONS) for name in ("saved", "alone")))
