"""The folder that `with_regions` saves and pushes."""

import shutil
from concurrent.futures import Future
from unittest import mock

import huggingface_hub
import peft
import pytest
import transformers as tf
from torch.testing import assert_close
from transformers.utils.hub import PushInProgress

import slicenn.torch as snn
from slicenn import hf
from tests.hf.checkpoints import PROBE, files_in, from_base, trained_from
from tests.hf.models import TOKENS, WORDS, outputs, train
from tests.hf.trainers import lora_config, prepared, trained, trainer_for


def assert_same(loaded, model):
    assert outputs(loaded, PROBE).equal(outputs(model.eval(), PROBE))


@pytest.mark.parametrize("passed", [True, False], ids=["with a tokenizer", "without"])
def test_a_trainer_writes_the_same_folder(passed, base, folder, tmp_path):
    model, tokenizer = trained_from(base)
    trainer = trainer_for(model, tokenizer, tmp_path, max_steps=2)
    trainer.processing_class = tokenizer if passed else None
    trainer.train()
    trainer.save_model(str(folder))
    for each in (folder, tmp_path / "checkpoint-2"):
        loaded, words = hf.load(each)
        assert_same(loaded, model)
        assert words.get_vocab() == tokenizer.get_vocab()
        assert hf.load_tokens(*from_base(base), each) == [WORDS, WORDS + 1, WORDS + 2]


def test_a_push_waits_for_the_upload_before_it(base, folder, tmp_path, monkeypatch):
    model, tokenizer = trained_from(base)
    trainer, upload = trainer_for(model, tokenizer, folder), Future()
    trainer.hub_model_id, trainer.push_in_progress = "someone/model", PushInProgress()
    monkeypatch.setattr(huggingface_hub.HfApi, "run_as_future", lambda *_, **__: upload)

    def push():
        train(model, PROBE)
        trainer.save_model(str(tmp_path / "checkpoint"))
        trainer._push_from_checkpoint(str(tmp_path / "checkpoint"))

    push()
    assert_same(hf.load(folder)[0], model)
    uploading = files_in(folder)
    push()
    assert files_in(folder) == uploading
    upload.set_result(None)
    push()
    assert_same(hf.load(folder)[0], model)


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_a_stock_trainer_saves_the_regions_beside_its_adapter(base, folder):
    model, tokenizer = prepared("new chosen", precision="bf16", folder=base, lora=True)
    trainer = trainer_for(model, tokenizer, folder, tf.Trainer, max_steps=2, save_strategy="no")
    trainer.train()
    trainer.save_model()
    loaded, _ = hf.load(folder)
    assert_same(loaded, model)
    assert_close(trained(loaded), trained(model), rtol=0, atol=0)


def test_a_run_keeps_what_came_before_it_and_reads_the_checkpoint_once(base, folder, monkeypatch):
    model, tokenizer = from_base(base)
    model = peft.get_peft_model(model, lora_config(init_lora_weights=False)).merge_and_unload()
    hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    opened = mock.Mock(wraps=type(model).from_pretrained)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="saved whole") as said:
        patch.setattr(type(model), "from_pretrained", opened)
        trainer = trainer_for(model, tokenizer, folder, max_steps=3, save_steps=1)
        trainer.train()
        trainer.save_model()
    assert opened.call_count == 1 == sum("saved whole" in str(w.message) for w in said)
    for saved in (folder, folder / "checkpoint-3"):
        assert_same(hf.load(saved)[0], model)


@pytest.mark.filterwarnings("ignore:cannot open the checkpoint")
def test_a_run_whose_base_is_gone_saves_and_resumes(base, folder, tmp_path):
    runs = [trainer_for(*prepared("new chosen", folder=base), folder) for _ in range(2)]
    moved = shutil.move(base, tmp_path / "moved")
    runs[0].train()
    runs[1].train(str(folder / "checkpoint-2"))
    assert_close(trained(runs[1].model), trained(runs[0].model), rtol=0, atol=0)
    assert_same(hf.load(folder / "checkpoint-4", base=moved)[0], runs[0].model)
