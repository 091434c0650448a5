"""With the real TRL: `with_regions`, and what is refused under the stock classes."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from slicenn.hf._trainer.trl.fused_head import trainable_rows_only
from tests.hf.models import TOKENS, WORDS, outputs
from tests.hf.trainers import (
    PROBE,
    SHORT,
    Changes,
    assert_all_moved,
    logged,
    lora_config,
    moving,
    padding_tokenizer,
    prepared,
    stock,
    trained,
)

PAIRS = [
    {"prompt": f"w{i} <a> w{i + 9} ", "chosen": f"<b> w{i + 20} <c> ", "rejected": f"w{i + 1} w7 "}
    for i in range(4, 12)
]
ROWS = {
    "SFT": [{"text": pair["prompt"] + pair["chosen"]} for pair in PAIRS],
    "DPO": PAIRS,
    "KTO": [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in PAIRS
        for side in ("chosen", "rejected")
    ],
    "GRPO": [{"prompt": pair["prompt"]} for pair in PAIRS],
}
ROWS["RLOO"] = ROWS["GRPO"]
ONLINE = {"beta": 0.5, "num_generations": 2, "max_completion_length": 4}
# A model with such a map is never moved. A move would give the regions their width back.
SEVERAL_DEVICES = {"model": "cpu", "lm_head": "cpu"}


def reward(completion_ids, **_):
    return [sum(ids) / 50 for ids in completion_ids]


def make(kind, model, tokenizer, folder, *, ours=True, keywords=None, **options):
    cls, online = getattr(trl, f"{kind}Trainer"), kind in ("GRPO", "RLOO")
    options = {"per_device_train_batch_size": 2, "bf16": False} | SHORT | options
    arguments = getattr(trl, f"{kind}Config")(str(folder), **(ONLINE if online else {}) | options)
    keywords = ({"reward_funcs": reward} if online else {}) | (keywords or {})
    keywords.setdefault("train_dataset", Dataset.from_list(ROWS[kind]))
    torch.manual_seed(0)  # for the adapter that a `peft_config` makes
    return (hf.with_regions(cls) if ours else cls)(
        model,
        args=arguments,
        processing_class=tokenizer,
        **keywords,
    )


def with_explicit_copy(kind, model, tokenizer, folder, reference, **options):
    """The stock class, with a second model. GRPO has no argument for one."""
    if kind in ("DPO", "KTO"):
        keywords = options.pop("keywords", {}) | {"ref_model": reference}
        return make(kind, model, tokenizer, folder, ours=False, keywords=keywords, **options)
    trainer = make(kind, model, tokenizer, folder, ours=False, **options)
    if hasattr(trl.trainer.utils, "add_fused_lm_head"):  # as later versions do to their own copy
        trl.trainer.utils.add_fused_lm_head(reference)
    trainer.ref_model = trainer.accelerator.prepare_model(reference, evaluation_mode=True)
    return trainer


@pytest.mark.parametrize(
    ("kind", "regions", "precision", "lora"),
    [
        ("DPO", "new", "fp32", True),
        ("DPO", "new chosen", "fp32", False),
        ("DPO", "new chosen", "bf16", True),
        ("DPO", "new chosen", "nf4", True),
        ("KTO", "new cut", "fp32", False),
        ("GRPO", "new", "fp32", True),
        ("GRPO", "new chosen", "bf16", False),
        ("GRPO", "chosen", "nf4", True),
        ("RLOO", "chosen", "fp32", False),
    ],
)
def test_the_implied_reference_gives_the_losses_of_a_copy(kind, regions, precision, lora, tmp_path):
    def start():
        return prepared(regions, "llama", precision, tmp_path / "base")

    def options():
        keywords = {"peft_config": lora_config()} if lora else {}
        return {"keywords": keywords, "bf16": precision != "fp32", "save_strategy": "no"}

    model, tokenizer = start()
    before = trained(model)
    ours = make(kind, model, tokenizer, tmp_path, **options())
    ours.train()
    assert_all_moved(before, trained(model))

    theirs = with_explicit_copy(kind, *start(), tmp_path, start()[0], **options())
    snn.unfreeze(theirs.model, *regions.split())
    with trainable_rows_only():  # so that the head rounds alike; test_fused_head.py compares that
        theirs.train()
    assert logged(ours) == logged(theirs)
    gap = "kl" if kind in ("GRPO", "RLOO") else "rewards/margins" if kind == "DPO" else "loss"
    assert logged(ours, gap) == logged(theirs, gap) and len(set(logged(ours, gap))) == 4
    assert_close(trained(ours.model), trained(theirs.model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "regions", "precision", "lora"),
    [
        ("SFT", "new", "bf16", True),
        ("SFT", "new chosen", "fp32", False),
        ("DPO", "new", "fp32", True),
        ("SFT", "new chosen", "nf4", True),
        ("DPO", "chosen", "bf16", False),
        ("DPO", "new chosen", "nf4", False),
        ("GRPO", "chosen", "nf4", False),
        ("GRPO", "new chosen", "fp32", True),
    ],
)
def test_a_resume_matches_an_unbroken_run(kind, regions, precision, lora, tmp_path):
    trainers = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        model, tokenizer = prepared(regions, "llama", precision, tmp_path / "base")
        if resume:  # the reference must come from the checkpoint, and not from these values
            snn.load_regions(model, tmp_path / "checkpoint-4")
        keywords = {"peft_config": lora_config()} if lora else {}
        keywords["groups"] = {regions.split()[0]: {"lr": 0.03}}
        bf16 = precision != "fp32"
        trainers.append(make(kind, model, tokenizer, tmp_path, keywords=keywords, bf16=bf16))
        trainers[-1].train(resume)
    assert logged(trainers[0]) == logged(trainers[1])
    assert_close(*(trained(trainer.model) for trainer in trainers), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_the_reference_is_the_model_as_training_found_it(kind, tmp_path):
    """The model has no name to load a copy by, and an adapter that is not zero."""
    model, tokenizer = prepared("new chosen", lora=True)
    trainer = make(kind, model, tokenizer, tmp_path, save_strategy="no", max_steps=2)
    snn.leaf(model, "new").data.mul_(2)
    ids = torch.tensor([[*PROBE, WORDS]])
    first = model.eval()(ids).logits
    for _ in range(2):
        trainer.train()
        assert torch.equal(trainer.ref_model(ids).logits, first)
    assert not torch.allclose(model(ids).logits, first, atol=1e-3)
    assert list(model.peft_config) == ["default"]
    held = sum(values.numel() for values in trainer.ref_model.values.values())
    assert held == snn.summary(model).trainable


@pytest.mark.parametrize("option", ["sync_ref_model", "precompute_ref_log_probs"])
def test_other_ways_to_use_the_reference_match_a_copy(option, tmp_path):
    options = {option: True, "ref_model_sync_steps": 2, "save_strategy": "no"}
    ours = make("DPO", *prepared("new chosen"), tmp_path, **options)
    ours.train()
    reference = prepared("new chosen")[0]
    theirs = with_explicit_copy("DPO", *prepared("new chosen"), tmp_path, reference, **options)
    theirs.train()
    assert logged(ours) == pytest.approx(logged(theirs), abs=1e-4)
    assert_close(trained(ours.model), trained(theirs.model))


def test_log_probabilities_from_another_start_are_refused_on_resume(tmp_path):
    make("DPO", *prepared("new"), tmp_path, precompute_ref_log_probs=True, max_steps=2).train()
    model, tokenizer = prepared("new")
    snn.load_regions(model, tmp_path / "checkpoint-2")
    with pytest.raises(SliceError, match="precomputed from other values"):
        make("DPO", model, tokenizer, tmp_path, precompute_ref_log_probs=True).train(True)


@pytest.mark.parametrize("unfrozen", ["chosen", "*.q_proj"])
def test_the_reference_stays_put_while_regions_move(unfrozen, tmp_path):
    def run(resume=None):
        changes = {
            1: moving(1),
            2: lambda model, _: snn.unfreeze(model, unfrozen),
            3: moving(2, False),
        }
        keywords = {"callbacks": [Changes(changes)]}
        trainer = make("DPO", *prepared("new chosen"), tmp_path, keywords=keywords)
        trainer.train(resume)
        return trainer

    ids, unbroken, resumed = torch.tensor([PROBE]), run(), run(str(tmp_path / "checkpoint-2"))
    assert_close(unbroken.ref_model(ids).logits, prepared("new chosen")[0](ids).logits)
    assert logged(resumed) == logged(unbroken)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_tokenizer_is_by_default_the_one_with_the_new_tokens(kind, tmp_path):
    model, _ = prepared("new", "llama-untied", folder=tmp_path / "base")
    padding_tokenizer().save_pretrained(tmp_path / "base")
    before, options = trained(model), {"max_steps": 1, "save_strategy": "no"}
    with pytest.raises(SliceError, match=r"no text reaches.*with_regions"):
        make(kind, model, None, tmp_path, ours=False, **options).train()
    make(kind, model, None, tmp_path, **options).train()
    rows = "model.embed_tokens.weight:new"
    assert (trained(model)[rows] != before[rows]).any(1).all()


@pytest.mark.parametrize(("regions", "lora"), [("new", True), ("chosen", False)])
def test_the_tokens_of_a_chat_template_train_and_reload(regions, lora, tmp_path):
    source = padding_tokenizer()
    source.add_special_tokens({"eos_token": "<end>", "additional_special_tokens": ["<turn>"]})
    source.chat_template = "{% for m in messages %}<turn> {{ m.content }} <end> {% endfor %}"
    source.save_pretrained(tmp_path / "source")
    model, tokenizer = prepared(regions, "llama-untied", folder=tmp_path / "base")
    chats = [{"messages": [{"role": "user", "content": f"w{i} w7"}] * 2} for i in range(4, 8)]
    keywords = {"train_dataset": Dataset.from_list(chats)}
    keywords |= {"peft_config": lora_config()} if lora else {}
    options = {"chat_template_path": str(tmp_path / "source"), "max_steps": 2}
    trainer = make("SFT", model, tokenizer, tmp_path, keywords=keywords, **options)
    before = trained(model)
    trainer.train()
    for rows in ("model.embed_tokens.weight:template", "lm_head.weight:template"):
        assert (trained(model)[rows] != before[rows]).any(1).tolist() == [True, True]
    loaded, words = hf.load(tmp_path / "checkpoint-2")
    ids = words.encode(words.apply_chat_template(chats[0]["messages"], tokenize=False))
    assert words.decode(ids[-1]) == words.eos_token == "<end>"
    assert_close(outputs(loaded, ids), outputs(trainer.model.eval(), ids))


def test_a_given_reference_is_kept_through_a_subclass(tmp_path):
    class Own(trl.DPOTrainer):
        def __init__(self, policy, reference=None):
            data, arguments = Dataset.from_list(PAIRS), trl.DPOConfig(str(tmp_path), **SHORT)
            super().__init__(policy, reference, arguments, None, data, None, tokenizer)

    model, tokenizer = prepared("new")
    reference = copy.deepcopy(model)
    assert hf.with_regions(Own)(model, reference).ref_model is reference
    assert not list(hf.with_regions(Own)(model).ref_model.parameters())


def test_vllm_is_refused(tmp_path):
    with pytest.raises(SliceError, match="use_vllm=False"):
        make("GRPO", *prepared("new"), tmp_path, use_vllm=True)


def test_an_implied_reference_is_refused_before_trl_1(tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "__version__", "0.24.0")
    with pytest.raises(SliceError, match="Upgrade TRL"):
        make("DPO", *prepared("new"), tmp_path)


@pytest.mark.parametrize("selected", [None, ("new",), ("new", "model.norm")])
def test_what_trained_still_trains_beside_a_peft_config(selected, tmp_path):
    model, tokenizer = stock("llama"), padding_tokenizer()
    hf.add_tokens(model, tokenizer, TOKENS)
    if selected:
        snn.train_only(model, *selected)
    expected = {a: p.detach().clone() for a, p in snn.leaves(model, selected or "new").items()}
    keywords = {"peft_config": lora_config()}
    trainer = make("SFT", model, tokenizer, tmp_path, keywords=keywords, max_steps=2)
    trainer.train()
    after = trained(trainer.model)
    assert {address for address in after if "lora_" not in address} == expected.keys()
    assert_all_moved(expected, after)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_regions_keep_their_bits_in_a_4_bit_model_under_bf16(kind, tmp_path):
    model, tokenizer = prepared("new chosen", precision="nf4", folder=tmp_path / "base")
    model.hf_device_map = SEVERAL_DEVICES
    before, keywords = trained(model), {"peft_config": lora_config()}
    options = {"bf16": True, "learning_rate": 1e-5, "max_steps": 2, "save_strategy": "no"}
    trainer = make(kind, model, tokenizer, tmp_path, keywords=keywords, **options)
    assert_close({address: trained(model)[address] for address in before}, before, rtol=0, atol=0)
    trainer.train()
    rows = "model.embed_tokens.weight:new"
    assert (trained(model)[rows] != before[rows]).all()


# The stock classes


def test_rows_that_bf16_narrows_in_a_4_bit_model_are_refused(tmp_path):
    model, tokenizer = prepared("new", precision="nf4", folder=tmp_path / "base", lora=True)
    model.base_model.model.hf_device_map = SEVERAL_DEVICES
    options = {"bf16": True, "max_steps": 1, "save_strategy": "no"}
    trainer = make("SFT", model, tokenizer, tmp_path, ours=False, **options)
    with pytest.raises(SliceError, match="stored in float32 and has been cast to bfloat16"):
        trainer.train()


def test_a_peft_config_that_freezes_the_rows_is_refused(tmp_path):
    keywords, options = {"peft_config": lora_config()}, {"max_steps": 1, "save_strategy": "no"}
    trainer = make("SFT", *prepared("new"), tmp_path, ours=False, keywords=keywords, **options)
    with pytest.raises(SliceError, match=r"would not train.*with_regions\(SFTTrainer\)"):
        trainer.train()


@pytest.mark.parametrize("kind", ["DPO", "KTO", "GRPO"])
def test_a_reference_that_trains_along_is_refused(kind, tmp_path):
    model, tokenizer = prepared("new", lora=True)
    trainer = make(kind, model, tokenizer, tmp_path, ours=False, max_steps=1, save_strategy="no")
    snn.unfreeze(model, "new")
    with pytest.raises(SliceError, match=r"the reference model would change with it.*with_regions"):
        trainer.train()


def test_a_reference_that_lacks_the_rows_is_refused(tmp_path):
    def run(regions, ours):
        model, tokenizer = prepared(regions, "qwen-padded", folder=tmp_path / "base")
        trainer = make("DPO", model, tokenizer, tmp_path, ours=ours, max_steps=1)
        trainer.train()
        return logged(trainer)[0]

    with pytest.raises(SliceError, match=r"values that the reference model lacks.*with_regions"):
        run("new", ours=False)
    assert run("new", ours=True) == pytest.approx(0.6931, abs=1e-4)
    assert run("chosen", ours=False) == pytest.approx(0.6931, abs=1e-4)  # right, so not refused
