"""New tokens in a real `SentenceTransformer`, under its own trainer."""

import pytest
import sentence_transformers as st
import torch
import transformers as tf
from datasets import Dataset
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.models import COMMON, TOKENS, WORDS
from tests.hf.trainers import SHORT, assert_all_moved, padding_tokenizer, trained

PAIRS = [{"anchor": f"{TOKENS[i % 3]} w{i + 4}", "positive": f"w{i + 20} w9"} for i in range(8)]
TEXTS = [pair["anchor"] for pair in PAIRS]


@pytest.fixture
def base(tmp_path):
    tf.BertModel(tf.BertConfig(vocab_size=WORDS, **COMMON)).save_pretrained(tmp_path / "base")
    padding_tokenizer().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def make(base, folder, ours=True, keywords=None, **options):
    model = st.SentenceTransformer(base, device="cpu")
    hf.add_tokens(model, model.tokenizer, TOKENS)
    snn.train_only(model, "new")
    cls, data = st.SentenceTransformerTrainer, Dataset.from_list(PAIRS)
    options = SHORT | {"per_device_train_batch_size": 4} | options
    return (hf.with_regions(cls) if ours else cls)(
        model,
        st.SentenceTransformerTrainingArguments(str(folder), **options),
        train_dataset=data,
        eval_dataset=data,
        loss=MultipleNegativesRankingLoss(model),
        **(keywords or {}),
    )


@pytest.mark.parametrize("ours", [True, False], ids=["with_regions", "stock"])
def test_a_resume_matches_an_unbroken_run(ours, base, tmp_path):
    keywords = {"groups": {"new": {"lr": 0.05}}} if ours else {}
    unbroken, resumed = (make(base, tmp_path / name, ours, keywords) for name in "ab")
    before = trained(unbroken.model)
    unbroken.train()
    assert_all_moved(before, trained(unbroken.model))
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    assert_close(trained(resumed.model), trained(unbroken.model), rtol=0, atol=0)
    assert (tmp_path / "a" / "checkpoint-2" / "model.safetensors").exists() != ours


def test_the_best_model_is_kept_and_its_folder_opens(base, tmp_path):
    class Keeper(tf.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            kept[state.global_step] = trained(model)

    kept = {}
    # Training lowers the loss, so the highest is at the first checkpoint.
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    trainer = make(base, tmp_path, keywords={"callbacks": [Keeper()]}, eval_steps=2, **best)
    trainer.train()
    assert_all_moved(kept[2], kept[4])
    assert_close(trained(trainer.model), kept[2], rtol=0, atol=0)

    trainer.save_model(str(tmp_path / "final"))
    expected = torch.tensor(trainer.model.encode(TEXTS))
    whole = st.SentenceTransformer(str(tmp_path / "final"), device="cpu")
    assert_close(torch.tensor(whole.encode(TEXTS)), expected)
    for folder in ("final", "checkpoint-2"):
        served = st.SentenceTransformer(base, device="cpu")
        hf.load_tokens(served, served.tokenizer, tmp_path / folder)
        assert_close(torch.tensor(served.encode(TEXTS)), expected)
        assert_close(torch.tensor(hf.load(tmp_path / folder)[0].encode(TEXTS)), expected)
    trainer.save_model(str(tmp_path / "final"))  # its own whole model is not in the way
    with pytest.raises(SliceError, match="holds a whole model"):  # it would be left stale
        hf.save(trainer.model, None, tmp_path / "final")
