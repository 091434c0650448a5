"""Under the stock `Trainer`, a model with regions gives the right result, or is refused."""

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.models import TOKENS, loss_on, outputs, tiny, tiny_tokenizer
from tests.hf.trainers import (
    PROBE,
    Changes,
    assert_all_moved,
    lora_config,
    moving,
    padding_tokenizer,
    prepared,
    stock,
    trained,
    trainer_for,
)

ONE_STEP = {"max_steps": 1, "save_strategy": "no"}


def assert_refused(trainer, message, resume=None):
    """The first step raises, and the model stays as it was."""
    before = snn.snapshot(trainer.model)
    with pytest.raises(SliceError, match=message):
        trainer.train(resume)
    assert not before.moved()


def test_rows_that_peft_froze_are_refused(tmp_path):
    model, tokenizer = prepared("new")
    model = peft.get_peft_model(model, lora_config())
    trainer = trainer_for(model, tokenizer, tmp_path, tf.Trainer, **ONE_STEP)
    assert_refused(trainer, r"'new' would not train.*with_regions\(Trainer\).*unfreeze")
    snn.freeze(model, "new")  # so it is meant
    assert trainer.train().global_step == 1


def test_a_region_whose_name_costs_it_its_decay_is_refused(tmp_path):
    model, tokenizer = prepared("new")
    snn.split(model, "*.up_proj", {"debias": at[:2]})
    snn.unfreeze(model, "debias")
    trainer_for(model, tokenizer, tmp_path, tf.Trainer, **ONE_STEP).train()
    options = {"weight_decay": 0.1, **ONE_STEP}
    trainer = trainer_for(model, tokenizer, tmp_path, tf.Trainer, **options)
    assert_refused(trainer, "'debias' would not get the weight decay.*with_regions")
    own = {"optimizers": (torch.optim.AdamW(model.parameters()), None)}
    trainer_for(model, tokenizer, tmp_path, tf.Trainer, keywords=own, **options).train()


@pytest.mark.parametrize("cls", [tf.Trainer, hf.with_regions(tf.Trainer)], ids=["stock", "ours"])
def test_new_rows_get_32_bit_state_from_an_8_bit_optimizer(cls, tmp_path):
    model, tokenizer = tiny("llama-untied"), padding_tokenizer()
    hf.add_tokens(model, tokenizer, [f"<{i}>" for i in range(256)])  # smaller ones always get it
    snn.train_only(model, "new")
    trainer = trainer_for(model, tokenizer, tmp_path, cls, optim="adamw_bnb_8bit", **ONE_STEP)
    trainer.train()
    states = {a: trainer.optimizer.state[p]["state1"] for a, p in snn.leaves(model, "new").items()}
    assert {address: state.dtype for address, state in states.items()} == {
        "model.embed_tokens.weight:new": torch.float32,
        "lm_head.weight:new": torch.uint8,  # as for a stock head
    }


def test_a_tokenizer_that_lacks_the_new_tokens_is_refused(tmp_path):
    model, tokenizer = prepared("new")
    trainer = trainer_for(model, padding_tokenizer(), tmp_path, tf.Trainer, **ONE_STEP)
    assert_refused(trainer, "no text reaches.*processing_class")
    trainer.train_dataset = trainer_for(model, tokenizer, tmp_path).train_dataset
    with pytest.warns(UserWarning, match="processing_class"):  # the data has the new ids
        trainer.train()


def test_a_region_that_the_optimizer_lacks_is_refused_when_it_is_unfrozen(tmp_path):
    def make(model, tokenizer, **keywords):
        keywords["callbacks"] = [Changes({1: lambda model, _: snn.train_only(model, "chosen")})]
        options = {"keywords": keywords, "max_steps": 2, "save_strategy": "no"}
        snn.freeze(model, "chosen")
        return trainer_for(model, tokenizer, tmp_path, tf.Trainer, **options)

    with pytest.raises(SliceError, match=r"'chosen'.*would never move.*with_regions"):
        make(*prepared("new chosen")).train()
    model, tokenizer = prepared("new chosen")
    before, optimizer = trained(model), torch.optim.AdamW(snn.param_groups(model, {}))
    make(model, tokenizer, optimizers=(optimizer, None)).train()
    assert_all_moved(before, snn.leaves(model))


@pytest.mark.parametrize(
    ("event", "step", "resumes"),
    [("on_step_end", 1, False), ("on_step_end", 2, False), ("on_step_begin", 2, True)],
)
def test_moved_regions_resume_equal_or_are_refused(event, step, resumes, tmp_path):
    def make():
        keywords = {"callbacks": [Changes({step: moving(1)}, event)]}
        return trainer_for(*prepared("chosen"), tmp_path, tf.Trainer, keywords=keywords)

    unbroken, resumed = make(), make()
    unbroken.train()
    if resumes:
        resumed.train(str(tmp_path / "checkpoint-2"))
        assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    else:
        with pytest.raises(SliceError, match=r"held other elements.*with_regions"):
            resumed.train(str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("write", ["fused", "data"])
def test_rows_that_changed_with_no_new_version_are_in_no_file(write, file, tmp_path):
    model, tokenizer = prepared("new")
    hf.save_tokens(model, tokenizer, file)
    model = peft.get_peft_model(tiny("llama"), lora_config())
    ids = hf.load_tokens(model, tiny_tokenizer(), file)
    model.save_pretrained(tmp_path)
    if write == "fused":
        loss_on(model, ids).backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()
    else:
        snn.leaf(model, "new").data.add_(1)
    with pytest.warns(UserWarning, match="'new' is in no file"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("precision", ["bf16", "nf4"])
def test_k_bit_preparation_puts_no_table_in_the_file(precision, file, tmp_path):
    model, tokenizer = prepared("new chosen", "llama-untied", precision, tmp_path / "base")
    model = peft.prepare_model_for_kbit_training(model)
    assert snn.leaf(model, "lm_head:rest").dtype == torch.float32
    snn.unfreeze(model, "new", "chosen")
    before = trained(model)
    trainer_for(model, tokenizer, tmp_path, **ONE_STEP).train()
    assert_all_moved(before, trained(model))
    hf.save_tokens(model, tokenizer, file)
    assert {key for key, values in load_file(file).items() if values.is_floating_point()} == {
        *before
    }
    served = stock("llama-untied", precision, tmp_path / "base")
    served = peft.prepare_model_for_kbit_training(served)
    hf.load_tokens(served, tiny_tokenizer(), file)
    assert_close(dict(snn.leaves(served, "new", "chosen")), trained(model), rtol=0, atol=0)


@pytest.mark.parametrize("format", ["dense", "regions"])
@pytest.mark.parametrize("through_trainer", [False, True])
def test_a_saved_model_has_the_stock_keys_and_no_other(format, through_trainer, tmp_path):
    model, tokenizer = prepared("new chosen", precision="bf16")
    snn.set_state_dict_format(model, format)
    if through_trainer:
        trainer_for(model, tokenizer, tmp_path, tf.Trainer).save_model()
    else:
        model.save_pretrained(tmp_path)
    tiny("llama").save_pretrained(tmp_path / "stock")
    saved = (load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "stock"))
    assert next(saved).keys() == next(saved).keys()
    assert ("lm_head.weight" in model.state_dict()) == (format == "dense")
    plain = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_close(outputs(plain, PROBE), outputs(model.eval(), PROBE), rtol=0.02, atol=0.01)
    assert plain.config.vocab_size == tiny("llama").config.vocab_size + len(TOKENS)
