"""The folder that `with_regions` saves and pushes."""

from concurrent.futures import Future

import huggingface_hub
import pytest
from transformers.utils.hub import PushInProgress

from slicenn import hf
from tests.hf.checkpoints import PROBE, files_in, from_base, trained_from
from tests.hf.models import WORDS, outputs, train
from tests.hf.trainers import trainer_for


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
