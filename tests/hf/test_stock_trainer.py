"""Under the stock `Trainer`, a model with regions gives the right result, or says why not."""

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import at, hf
from tests.hf.models import TOKENS, loss_on, outputs, tiny, tiny_tokenizer
from tests.hf.trainers import (
    PROBE,
    assert_all_moved,
    lora_config,
    padding_tokenizer,
    prepared,
    stock,
    trained,
    trainer_for,
)

ONE_STEP = {"max_steps": 1, "save_strategy": "no"}


def test_rows_that_peft_froze_are_told_once(tmp_path):
    model, tokenizer = prepared("new")
    model = peft.get_peft_model(model, lora_config())
    with pytest.warns(UserWarning, match="'new' will not train.*unfreeze") as told:
        trainer_for(model, tokenizer, tmp_path, tf.Trainer, save_strategy="no").train()
    assert len(told) == 1
    snn.freeze(model, "new")  # so it is meant, and a warning would fail the test
    trainer_for(model, tokenizer, tmp_path, tf.Trainer, **ONE_STEP).train()


def test_a_region_whose_name_costs_it_its_decay_is_told(tmp_path):
    model, tokenizer = prepared("new")
    snn.split(model, "*.up_proj", {"debias": at[:2]})
    snn.unfreeze(model, "debias")
    trainer_for(model, tokenizer, tmp_path, tf.Trainer, **ONE_STEP).train()
    with pytest.warns(UserWarning, match="'debias' does not get the weight decay.*with_regions"):
        trainer_for(model, tokenizer, tmp_path, tf.Trainer, weight_decay=0.1, **ONE_STEP).train()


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


def test_a_tokenizer_that_lacks_the_new_tokens_is_told(tmp_path):
    model, _ = prepared("new")
    with pytest.warns(UserWarning, match="no text reaches.*processing_class"):
        trainer_for(model, padding_tokenizer(), tmp_path, tf.Trainer, **ONE_STEP).train()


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
